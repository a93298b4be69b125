"""Fuzzes every file reader and the server's routes, with atheris, under limits of time and memory.

A command may exit with any of its codes, and a route may refuse. An exception, a hang or 1 GB of memory is a fault, and
so is evidence that the server takes and then cannot judge, export or read back. The input is kept. The server runs in
this process, and listens on nothing.
"""

import argparse
import gzip
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlencode

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.common import ROOT, environment, show

PROVIDERS = ("vapi", "twilio", "retell", "elevenlabs")
COMMANDS = {
    "events": "replay --timeline --out out.jsonl input",
    "policy": "gate --policy input spans.jsonl",
    "gate": "gate input",
    "otlp": "replay --from otlp --json input",
    "report": "report input --out out.html",
    "calibrate": "calibrate input",
    **{name: f"replay --from {name} --json input" for name in PROVIDERS},
    "recording": "replay --from audio --json input",
    "record": "replay --from audio call.wav --record input --record-from vapi --json",
    "scores": "quality report input --labels labels.csv",
    "labels": "quality report scores.csv --labels input",
}
ROUTES = [*(f"webhook-{name}" for name in PROVIDERS), "traces-json", "traces-protobuf", "post-events", "headers"]
TARGETS = [*COMMANDS, "transcripts", *ROUTES]
ODD = [None, True, 0, -1, 0.5, 1e308, 10**30, float("nan"), "", "0", "-1", "9" * 30, "\ud800", "\0", [], {}, [[]], [{}]]
SCORES = "call_id,metric,score,evaluated_at\n" + "".join(
    f"c{n},coherence,{n % 5 + 1},2027-01-0{n % 2 + 1}\n" for n in range(8)
)
LABELS = "call_id;metric;score;labeller;labelled_at\n" + "".join(f"c{n};coherence;3,5;a;2 Jan 2027\n" for n in range(6))
POLICY = "[policy]\nmax_silence_ms = 1\nadvisory = ['outcome']\n[workflow.a]\nseverity = {outcome = 'info'}\n[release]\nmin_calls = 2\nmin_pass_rate = {turn_timing = 0.9}\nconfidence = 0.9\n"  # noqa: E501


def seeds(target):
    """Valid inputs to start from. Also writes the files that the commands name."""
    from tests.providers import payloads
    from tests.release import test_sources

    cases = (ROOT / "tests/cases/verdicts.jsonl").read_bytes().splitlines()
    Path("cases.jsonl").write_bytes(b"\n".join(cases[:3]))
    subprocess.run([sys.executable, "-m", "otel_callreceipt", "replay", "cases.jsonl", "--out=spans.jsonl"], check=True)
    Path("scores.csv").write_text(SCORES)
    Path("labels.csv").write_text(LABELS)
    records = {
        "vapi": [payloads.vapi_report(), payloads.vapi_request("book"), payloads.vapi("status-update", status="ended")],
        "twilio": [payloads.twilio("completed", AnsweredBy="human"), payloads.twilio(DialCallStatus="completed")],
        "retell": [payloads.retell()],
        "elevenlabs": [payloads.elevenlabs()],
    }
    outcome = {"call_id": "call-1", "events": [{"type": "outcome.verified", "name": "booked"}]}
    timed = [event | {"t_ms": payloads.START + event["t_ms"]} for event in json.loads(cases[0])["events"]]
    asked = {"role": "assistant", "content": [{"text": "Yes"}], "tool_calls": [payloads.vapi_request("book")]}
    headers = dict.fromkeys(("authorization", "content-encoding", "content-length", "content-type", "host"), "1")
    headers |= dict.fromkeys(("x-signature", "x-timestamp", "x-retell-signature", "elevenlabs-signature"), "v=1,t=1")
    headers |= dict.fromkeys(("x-twilio-signature", "x-forwarded-host", "x-forwarded-proto", "x-call-id"), "a:1")
    records |= {
        "record": [payloads.vapi_report()],
        "transcripts": [payloads.vapi_report(), {"id": 1, "called_at": "2027-01-02", "messages": [asked]}],
        "post-events": [outcome, outcome | {"events": timed}],
        "headers": [{"headers": headers, "query": "since=2027-01-02T03:04:05Z&bodySHA256=a&callreceipt_tag_a=b"}],
    }
    if target == "webhook-twilio":
        return [urlencode(record).encode() for record in records["twilio"]]
    if target in ("recording", "record"):
        Path("call.wav").write_bytes(recording("WAV"))
    if target == "recording":
        return [recording(*form) for form in (["WAV"], ["WAV", "ULAW"], ["WAV", "FLOAT"], ["FLAC"], ["MP3"])]
    if form := {"traces-json": "one request", "traces-protobuf": "protobuf"}.get(target):
        return [test_sources.encoded(form, live_spans())]
    if given := records.get(target.removeprefix("webhook-")):
        return [json.dumps(record).encode() for record in given]
    texts = {"events": cases, "policy": [POLICY.encode()], "scores": [SCORES.encode()], "labels": [LABELS.encode()]}
    return texts.get(target) or [test_sources.encoded(form, Path("spans.jsonl")) for form in test_sources.FORMS]


def recording(form, subtype=None):
    import numpy as np
    import soundfile

    from tests.audio.voices import say, track

    lines = [track(1.5, 8000, [(start, say("Yeah"))], 20, seed=seed) for seed, start in enumerate((0.1, 0.9))]
    soundfile.write(file := io.BytesIO(), np.stack(lines, axis=1) / 32768, 8000, subtype, format=form)
    return file.getvalue()


def live_spans():
    """The server keeps only the spans of a process that ran or joined a call."""
    import otel_callreceipt as cr

    cr.configure(file="live.jsonl", ledger=":memory:")
    with cr.call("call-1", workflow="booking") as call, call.user_speech():
        call.connected()
        cr.effect("calendar", rejects=(), receipt=str)(book)()
        call.expect("booked", later=True)
    cr.shutdown()
    return Path("live.jsonl")


def book():
    return "booking-1"


def reader(target):
    from click.testing import CliRunner

    from otel_callreceipt import InputError
    from otel_callreceipt.cli import main
    from otel_callreceipt.quality.transcripts import read_transcripts

    def run(data):
        if target in COMMANDS:
            return CliRunner().invoke(main, COMMANDS[target].split(), catch_exceptions=False)
        with suppress(InputError):  # `quality score` would go on to ask a judge
            return [transcript.digest for transcript in read_transcripts("input")]

    return run


def route(target):
    """Each input meets an empty store, signed as its sender would sign it."""
    from otel_callreceipt.server.service import COMPLETE
    from tests.providers.payloads import signature
    from tests.server.replica import BEARER, SECRETS
    from tests.server.test_service import Server

    server = Server("ledger.sqlite3", max_rate=10**6).__enter__()
    post, store = server.http.post, server.service.store

    def send(data):
        if (name := target.removeprefix("webhook-")) in PROVIDERS:
            url = f"http://testserver/webhooks/{name}"
            post(url, content=data, headers=signature(name, data, SECRETS[name], url))
        elif target == "post-events":
            post("/v1/events", content=data, headers=BEARER)
        elif target == "headers":
            with_headers(server.http, data, BEARER)
        else:
            kind = {"Content-Type": f"application/{target.replace('traces-', 'x-')}", "Content-Encoding": "gzip"}
            post("/v1/traces", content=gzip.compress(data), headers=BEARER | kind)

    def run(data):
        send(data)
        assert server.lines()[-1] == COMPLETE.strip()
        server.after(4000)
        assert not any(store.backlog().values()), "the server took what it cannot judge or export"
        server.now += 8 * 86400
        while server.service.expire():
            pass
        server.now = time.time()
        os.truncate("out.jsonl", 0)

    return run


def with_headers(http, data, token):
    """Every route, with the headers and the query in `data`, from a stranger and from a holder of the token."""
    try:
        given = json.loads(data)
        headers = {name.encode("ascii"): str(value).encode("latin-1") for name, value in given["headers"].items()}
        query = "?" + quote(given["query"], safe="%&=+:")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return
    for path in (*(f"/webhooks/{name}" for name in PROVIDERS), "/v1/traces", "/v1/events"):
        assert http.post(path + query, content=b"{}", headers=headers).status_code >= 400
    headers.pop(b"authorization", None)
    http.post("/v1/traces", content=data, headers=headers | token)
    http.get("/v1/spans" + query, headers=token)


def mutate_value(value, chance):
    """Replace, drop or repeat one node, so that the input stays JSON and reaches the code behind the parser."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.05:
        return chance.choice(ODD)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (roll := chance.random()) < 0.05:
        del value[key]
    elif roll < 0.1 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = mutate_value(value[key], chance)
    return value


def work(target, seconds):
    import atheris

    with atheris.instrument_imports(include=["otel_callreceipt"]):
        take = route(target) if target in ROUTES else reader(target)

        def run(data):
            Path("input").write_bytes(data)
            take(data)

        os.mkdir("corpus")
        for number, seed in enumerate(seeds(target)):
            Path("corpus", str(number)).write_bytes(seed)
            run(seed)  # commands import lazily

    def mutate(data, size, seed):
        chance = random.Random(seed)
        try:
            if chance.random() < 0.7:
                return json.dumps(mutate_value(json.loads(data), chance)).encode()[:size]
        except (ValueError, RecursionError):
            pass
        return atheris.Mutate(data, size)

    limits = [
        f"-max_total_time={seconds}",
        "-timeout=10",
        "-rss_limit_mb=1024",
        "-max_len=100000",
        "-print_final_stats=1",
    ]
    atheris.Setup([sys.argv[0], "corpus", *limits], run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS)
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker, options.seconds)

    rows = []
    for target in options.targets:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, Path(__file__).resolve(), "--worker", target, f"--seconds={options.seconds}"]
            variables = environment(folder, CALLRECEIPT_SECRET="fuzz")
            result = subprocess.run(
                command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace"
            )
            if result.returncode:
                kept = Path(tempfile.gettempdir(), f"callreceipt-fault-{target}")
                trace = result.stdout.partition("Uncaught")[2] or result.stderr[-2000:]
                kept.write_bytes(Path(folder, "input").read_bytes() if Path(folder, "input").exists() else b"")
                print(
                    f"{target}: the input is in {kept}\n{trace}",
                    file=sys.stderr,
                )
            runs = result.stderr.partition("number_of_executed_units:")[2].split()[:1]
            rows.append({"target": target, "inputs": int(runs[0]) if runs else 0, "fault": bool(result.returncode)})
    show(rows, options.json)
    return int(any(row["fault"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
