"""Made-up calls with long-tailed times and every kind of failure, exported as the product exports them."""

import json
import random
from datetime import date, timedelta

from otel_callreceipt.core.events import parse_events
from otel_callreceipt.core.settings import Settings
from otel_callreceipt.core.stream import Stream
from otel_callreceipt.release.replay import judge_streams, write_spans

FAULTS = {
    "no_answer": 0.02,
    "voicemail": 0.015,
    "dead_air": 0.01,
    "no_response": 0.01,
    "lost_edge": 0.005,
    "unreconciled": 0.006,
    "duplicate": 0.002,
    "refuted": 0.015,
    "pending": 0.004,
    "dropped": 0.005,
}
_MEDIAN_MS = {"booking": 720, "billing": 860, "reminder": 560}
_START_MS = 1_798_000_000_000


def event(t_ms, kind, **fields):
    return {"t_ms": t_ms, "type": kind, **fields}


def speech(start, stop):
    return [event(start, "user.speech.started"), event(stop, "user.speech.stopped")]


def audio(start, stop):
    return [event(start, "assistant.audio.started"), event(stop, "assistant.audio.stopped")]


def simple(call_id="call", reply_ms=500, extra=(), **labels):
    """One turn, which is healthy unless the arguments spoil it."""
    events = [
        event(0, "call.status", status="in-progress"),
        *speech(100, 1000),
        *audio(1000 + reply_ms, 2000 + reply_ms),
        event(2100 + reply_ms, "outcome.none"),
        event(2200 + reply_ms, "call.status", status="completed"),
        *extra,
    ]
    return Stream(call_id, parse_events(events), **labels)


def fleet(count, seed=0, slower=1.0, turns=(3, 7), faults=None):
    """`faults` gives each call's fault, or None; without it they are drawn at the rates in FAULTS."""
    rng = random.Random(seed)
    kinds, weights = [*FAULTS, None], [*FAULTS.values(), 1 - sum(FAULTS.values())]
    for number in range(count):
        workflow = rng.choices(list(_MEDIAN_MS), (6, 3, 1))[0]
        tags = {"region": rng.choice(["us-east", "us-west", "eu-west"]), "language": rng.choice(["en", "en", "es"])}
        median = _MEDIAN_MS[workflow] * slower * rng.lognormvariate(0, 0.12) * (1.1 if "eu" in tags["region"] else 1)
        fault = faults[number] if faults else rng.choices(kinds, weights)[0]
        events = _events(rng, median, rng.randint(*turns), fault)
        for each in events:
            each["t_ms"] += _START_MS + number * 20_000
        yield Stream(f"call-{seed}-{number}", parse_events(events), workflow, tags)


def _events(rng, median, turns, fault):
    events = [event(0, "call.status", status="ringing")]
    if fault == "no_answer":
        return [*events, event(20_000, "call.status", status="no-answer")]
    who = "voicemail" if fault == "voicemail" else "human"
    events += [event(1500, "call.status", status="in-progress", answered_by=who), *audio(1800, 4000)]
    now = 4600
    for turn in range(turns):
        events += speech(now, now := now + rng.randint(1200, 3000))
        last = turn == turns - 1
        if last:
            events += _booking(now + 100, took := 5000 if fault == "dead_air" else rng.randint(100, 400), fault)
            now += took
        if last and fault == "no_response":
            now += 6000
            break
        now += round(median * rng.lognormvariate(0, 0.22))
        if not last and rng.random() < 0.2:
            barge = now + rng.randint(800, 1500)
            events += [*audio(now, barge + round(rng.lognormvariate(5.2, 0.35))), event(barge + 50, "user.interrupted")]
            now = barge
        else:
            events += audio(now, now := now + rng.randint(1500, 4000))[fault == "lost_edge" and last :]
            now += rng.randint(500, 900)
    result = fault if fault in ("refuted", "pending") else "verified"
    return [
        *events,
        event(now, "call.status", status="failed" if fault == "dropped" else "completed"),
        event(now + 400, f"outcome.{result}", name="booked"),
    ]


def _booking(start, took, fault):
    def attempt(start, stop, **returned):
        return [
            event(start, "tool.attempted", operation_id="op", action="book"),
            event(stop, "tool.returned", operation_id="op", **returned),
        ]

    if fault == "unreconciled":
        return attempt(start, start + took, response="timeout")
    again = attempt(start + took + 50, start + took + 250, response="ok", receipt=True) if fault == "duplicate" else []
    return attempt(start, start + took, response="ok", receipt=True) + again


def export(streams, path, settings=None):
    write_spans(list(judge_streams(streams, settings or Settings())), str(path))
    return str(path)


def write_quality(folder, metrics=("intent_accuracy", "truthfulness", "conciseness"), count=400):
    """Twelve weeks of scores up to 2026-12-27, with labels for all metrics but the last. Gives the options."""
    rng = random.Random(0)
    scores, labels = ["call_id,metric,score,evaluated_at"], ["call_id,metric,score,labeller,labelled_at"]
    for number in range(count):
        day = date(2026, 10, 5) + timedelta(number * 84 // count)
        for metric in metrics:
            score = min(max(round(rng.gauss(3.2 + 0.8 * number / count, 0.8)), 1), 5)
            scores.append(f"raw-id-{number},{metric},{score},{day}")
            if number % 2 and metric != metrics[-1]:
                human = min(max(score + rng.choice([-1, -1, -1, 0, 0, 1, 1]), 1), 5)
                labels.append(f"raw-id-{number},{metric},{human},generated,{day}")
    for name, rows in (("scores", scores), ("labels", labels)):
        (folder / f"{name}.csv").write_text("\n".join(rows) + "\n")
    return ["--scores", folder / "scores.csv", "--labels", folder / "labels.csv", "--as-of", "2026-12-27"]


def keep_spans(path, wanted, out):
    """A copy of an export with only some of its spans, as sampling would leave it."""
    with open(path) as source, open(out, "w") as copy:
        for request in map(json.loads, source):
            for scope in (scope for group in request["resourceSpans"] for scope in group["scopeSpans"]):
                scope["spans"] = list(filter(wanted, scope["spans"]))
            print(json.dumps(request), file=copy)
    return str(out)


def is_receipt(span):
    return span["name"] == "call_receipt"
