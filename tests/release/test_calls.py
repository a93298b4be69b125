"""Which receipt stands for a call, and when the call is judged again."""

import json
import random
from pathlib import Path

import pytest

from otel_callreceipt.release import calls as module
from otel_callreceipt.release import sources
from otel_callreceipt.release.calls import read_calls
from tests.release.spans import Agent, figures, gate, load, receipt, rule, write


def value(span, name):
    return next((next(iter(pair["value"].values())) for pair in span["attributes"] if pair["key"] == name), None)


def unsampled(spans):
    """What the shipped Collector configurations never sample."""
    names = ("call_receipt", "call.started")
    return [span for span in spans if span["name"] in names or value(span, "callreceipt.source").startswith("join")]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("revision", "code"), [(9, 0), (8, 1), (7, 1)])
def test_the_highest_revision_stands_and_on_a_tie_the_worse(order, revision, code):
    spans = [receipt("a", outcome="fail"), receipt("a", extra={"revision": revision})]
    decision = gate(write("calls.jsonl", spans[::order]))
    assert (decision["exit_code"], decision["calls"]) == (code, 1)


@pytest.mark.parametrize(("event", "code"), [(None, 3), ("outcome.verified", 0), ("outcome.refuted", 1)])
def test_a_later_outcome_settles_a_pending_one(cli, event, code):
    with Agent("calls.jsonl") as agent:
        agent.call("a", booked=None)
        if event:
            agent.settle("a", event)
    decision = gate("calls.jsonl")
    assert (decision["exit_code"], decision["calls"], decision["response_ms"]["max"]) == (code, 1, 500)
    assert cli("gate", "-", input=Path("calls.jsonl").read_text()).returncode == code


def test_later_evidence_overturns_a_healthy_receipt():
    with Agent("calls.jsonl") as agent:
        agent.call("a")
        agent.settle("a", "outcome.refuted")
    assert gate("calls.jsonl")["verdicts"] == {"false_complete": 1}


def test_sampled_details_leave_a_receipt_standing(mixed):
    assert figures(gate(write("sampled.jsonl", unsampled(load(mixed))))) == figures(gate(mixed))


@pytest.mark.parametrize(
    ("reply", "event", "broken"),
    [
        (0.5, "outcome.verified", []),
        (0.5, "outcome.refuted", ["outcome"]),
        (2, "outcome.refuted", ["turn_timing", "outcome"]),
    ],
)
def test_new_evidence_without_the_details_keeps_every_failure_and_passes_nothing(reply, event, broken):
    with Agent("calls.jsonl") as agent:
        agent.call("a", reply=reply, booked=None)
        agent.settle("a", event)
    decision = gate(write("sampled.jsonl", unsampled(load("calls.jsonl"))))
    assert [name for name, counts in decision["gates"].items() if counts["fail"]] == broken
    assert decision["exit_code"] == (1 if broken else 3)


def test_an_id_used_for_two_calls_counts_once_and_hides_neither_failure():
    with Agent("calls.jsonl") as agent:
        agent.call("a", reply=2)
        agent.call("a", booked=False)
        agent.call("a")
    decision = gate("calls.jsonl")
    assert decision["calls"] == 1
    assert list(decision["problems"]) == ["min_pass_rate.turn_timing", "min_pass_rate.outcome"]
    assert rule(decision, "min_pass_rate.turn_timing")["calls"][0]["measured_ms"] == 2000


def test_runs_that_reuse_an_id_stay_apart(monkeypatch):
    for number, event in enumerate(["outcome.refuted", None, "outcome.verified"]):
        monkeypatch.setenv("CALLRECEIPT_RUN_ID", f"run-{number}")
        with Agent("calls.jsonl") as agent:
            agent.clock.advance(100 * number)
            agent.call("a", booked=None)
            if event:
                agent.settle("a", event)
    assert [gate("calls.jsonl", "--run", f"run-{number}")["exit_code"] for number in range(3)] == [1, 3, 0]


@pytest.mark.parametrize("lost", [["call_receipt"], ["call_receipt", "call", "call.started"]])
@pytest.mark.parametrize("call_id", ["one", "another"])
def test_a_call_without_its_receipt_is_missed_even_if_its_id_has_another(healthy, lost, call_id):
    with Agent("late.jsonl") as agent:
        agent.call(call_id, workflow="other")
    write("late.jsonl", [span for span in load("late.jsonl") if span["name"] not in lost])
    assert gate(healthy, "late.jsonl")["problems"] == {"receipts": "open"}


def test_another_workflows_unfinished_call_does_not_count(mixed):
    with Agent("late.jsonl") as agent:
        agent.call("x", workflow="other")
    write("late.jsonl", [span for span in load("late.jsonl") if span["name"] == "call.started"])
    assert "receipts" not in gate(mixed, "late.jsonl", "--workflow", "support")["problems"]
    assert "receipts" in gate(mixed, "late.jsonl", "--workflow", "other")["problems"]


def test_receipts_trimmed_to_the_documented_attributes_still_stand(healthy):
    spans, trimmed = load(healthy), {"callreceipt.source", "callreceipt.evidence", "callreceipt.policy"}
    for names in (["call_receipt"], ["call_receipt", "call", "call.started"]):
        for span in spans:
            if span["name"] in names:
                span["attributes"] = [pair for pair in span["attributes"] if pair["key"] not in trimmed]
        assert figures(gate(write("trimmed.jsonl", spans))) == figures(gate(healthy))


def test_a_fuller_replay_replaces_an_earlier_one(cli):
    events = [
        {"t_ms": 0, "type": "call.status", "status": "in-progress"},
        {"t_ms": 500, "type": "turn.reported", "latency_ms": 400},
        {"t_ms": 600, "type": "outcome.pending"},
        {"t_ms": 900, "type": "call.status", "status": "completed"},
    ]
    for name, more in (("early", []), ("late", [{"t_ms": 5000, "type": "outcome.verified"}])):
        cli("replay", "-", "--out", name, input=json.dumps({"call_id": "a", "events": events + more}))
    assert not gate("early")["gates"]["outcome"]["pass"]
    assert figures(gate("early", "late")) == figures(gate("late", "early")) == figures(gate("late"))


@pytest.mark.parametrize(("covered", "code"), [(8, 0), (5, 1), (None, 1)])
def test_a_retelling_replaces_a_live_receipt_only_if_it_saw_all_its_events(covered, code):
    evidence = "replay-1:12" + (f",live-1:{covered}" if covered else "")
    live = receipt("a", outcome="fail", extra={"source": "live-1", "evidence": "live-1:8"})
    retold = receipt("a", extra={"source": "replay-1", "evidence": evidence, "revision": 12})
    assert gate(write("calls.jsonl", [live, retold]))["exit_code"] == code


@pytest.mark.parametrize("sweep", [0, 20_000])
def test_order_and_repeats_never_change_the_decision(monkeypatch, sweep):
    monkeypatch.setattr(module, "_SWEEP_EVERY", sweep)
    monkeypatch.setattr(sources, "_BATCH", 2)
    with Agent("calls.jsonl") as agent:
        agent.mixed()
        agent.call("one", reply=0.9)
        agent.call("later", booked=None)
        agent.settle("later", "outcome.verified")
        agent.settle("two", "outcome.refuted")
    expected, spans, rng = figures(gate("calls.jsonl")), load("calls.jsonl"), random.Random(1)
    assert expected["verdicts"] == {"healthy": 3, "false_complete": 2, "slow_response": 1}
    for _ in range(20):
        shuffled = rng.sample(spans, len(spans)) + rng.sample(spans, 30)
        assert figures(gate(write("shuffled.jsonl", shuffled))) == expected


def test_losing_any_span_of_a_failed_call_never_ships():
    with Agent("calls.jsonl") as agent:
        agent.call("good")
        agent.call("bad", reply=2, booked=None)
        agent.settle("bad", "outcome.verified")
    spans = load("calls.jsonl")
    for index in range(len(spans)):
        assert gate(write("less.jsonl", spans[:index] + spans[index + 1 :]))["exit_code"] in (1, 3)


def test_events_are_given_only_for_calls_that_have_them_all(mixed):
    spans = load(mixed)
    gone = next(span for span in spans if span["name"] == "playback")
    calls = read_calls([write("less.jsonl", [span for span in spans if span is not gone])])
    found = list(calls.streams(calls.summaries))
    assert len(found) == 4 and gone["traceId"] not in {call.trace_id for call, _ in found}
    assert all(len(stream.events) == call.details.revision for call, stream in found)


def cuts(spans):
    for index in range(len(spans)):
        yield from (spans[:index], spans[index:], spans[:index] + spans[index + 1 :])


@pytest.mark.parametrize("sweep", [0, 20_000])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_file_cut_at_any_line_ships_only_if_nothing_shows_the_loss(monkeypatch, healthy, sweep, sampled):
    monkeypatch.setattr(module, "_SWEEP_EVERY", sweep)
    monkeypatch.setattr(sources, "_BATCH", 2)
    spans = [span for span in load(healthy) if span["name"] != "response"]  # which only repeats the receipt
    spans = unsampled(spans) if sampled else spans
    for kept in cuts(spans):
        calls = {span["traceId"]: [] for span in kept}
        for span in kept:
            calls[span["traceId"]].append(span)
        bare = all(span["name"] == "call_receipt" for span in kept)
        whole = {trace: [span for span in spans if span["traceId"] == trace] for trace in calls}
        unseen = bare or all(left in (whole[trace], unsampled(whole[trace])) for trace, left in calls.items())
        assert gate(write("cut.jsonl", kept))["exit_code"] == (0 if kept and unseen else 3)


def test_a_receipt_with_only_its_call_span_was_cut(healthy):
    kept = [span for span in load(healthy) if span["name"] in ("call_receipt", "call")]
    assert gate(write("cut.jsonl", kept))["problems"] == {"sources": "open"}


def test_a_cut_names_its_call_and_counts_only_if_that_is_selected(mixed):
    spans = load(mixed)
    gone = next(span for span in spans if span["name"] == "user_speech")
    path = write("cut.jsonl", [span for span in spans if span is not gone])
    assert [call["trace_id"] for call in rule(gate(path), "sources")["calls"]] == [gone["traceId"]]
    assert "sources" not in gate(path, "--workflow", "support")["problems"]


def test_a_call_may_be_spread_over_files_and_stand_beside_a_file_of_receipts(healthy):
    spans = load(healthy)
    bare = write("bare.jsonl", [receipt("a", extra={"source": "live-1", "evidence": "live-1:8"})])
    assert gate(write("one.jsonl", spans[::2]), write("two.jsonl", spans[1::2]), bare)["exit_code"] == 0


@pytest.mark.parametrize("selection", [["--run", "7"], ["--workflow", "booking"]])
def test_a_join_whose_call_was_cut_from_the_file_is_missed_under_any_selection(monkeypatch, selection):
    monkeypatch.setenv("CALLRECEIPT_RUN_ID", "7")
    with Agent("calls.jsonl") as agent:
        agent.call("lost", workflow="booking")
        agent.call("kept", workflow="booking")
        agent.settle("lost", "outcome.refuted")
    first, *_ = spans = load("calls.jsonl")
    kept = [s for s in spans if value(s, "callreceipt.source") != value(first, "callreceipt.source")]
    assert gate(write("cut.jsonl", kept), *selection)["problems"] == {"receipts": "open"}
