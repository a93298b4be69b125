"""Readings that the worked cases do not pin down."""

import pytest

import otel_callreceipt as cr
from tests.core.calls import agent, at, caller, tool, whole

FIRST_TURN = caller(1000, 3000) + agent(3600, 5000)


def result(events, gate, **policy):
    return cr.evaluate(events, cr.Policy(**policy)).gates[gate][:2]


def test_a_failure_says_where_and_by_how_much():
    receipt = cr.evaluate(whole(FIRST_TURN, caller(6000, 7000), agent(9100, 9500), end=10_000))
    assert receipt.failures == ["turn_timing: the reply came late: 2100 ms, limit 1200 ms (turn 2)"]


def test_float_noise_does_not_turn_a_tie_into_a_failure():
    receipt = cr.evaluate(whole(caller(1000.1, 3000.1), agent(4200.1, 5000), end=6000))
    assert (receipt.verdict, receipt.response_ms) == ("healthy", [1200])


def test_a_source_that_marks_no_stops_still_has_every_turn_timed():
    events = whole(caller(None, 1000), agent(1500, None), caller(None, 8000), agent(9900, None), end=12_000)
    assert cr.evaluate(events).response_ms == [500, 1900]


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([caller(1000, 2000), agent(2500, None), caller(4000, 5000)], "missing_playback_stop"),
        ([caller(None, 1000), caller(None, 9000), agent(9500, 10_000)], "missing_speech_start"),
        ([FIRST_TURN, caller(6000, 7000), agent(None, 11_500)], "missing_playback_start"),
        ([FIRST_TURN, caller(5500, 6000), tool(6100, 11_000), agent(6500, None)], "missing_playback_stop"),
    ],
)
def test_silence_that_a_missing_edge_could_explain_is_unknown(parts, reason):
    assert result(whole(*parts, end=12_000), "turn_timing") == ("unknown", reason)


def test_a_source_without_audio_is_not_accused_of_dead_air():
    events = whole([at(500, "turn.reported", latency_ms=900)], tool(1000, 9000), end=12_000)
    assert result(events, "turn_timing") == ("pass", None)


def test_the_receipt_carries_the_weakest_basis_that_it_used():
    edges = [{**event, "basis": "audio"} for event in FIRST_TURN]
    assert cr.evaluate(whole(edges, end=6000)).basis == "audio"
    edges[2]["basis"] = "acknowledged"
    assert cr.evaluate(whole(edges, end=6000)).basis == "acknowledged"


def test_a_policy_that_needs_a_person_does_not_pass_on_no_evidence():
    events = whole(FIRST_TURN, end=6000)
    assert result(events, "reachability", accept_answered_by=["human"]) == ("unknown", "no_answered_by")


def test_an_advisory_reachability_failure_does_not_excuse_the_other_gates():
    receipt = cr.evaluate([at(0, "call.status", status="busy")], cr.Policy(advisory=["reachability"]))
    assert receipt.verdict == "insufficient_evidence"


def test_a_reconciliation_with_no_attempt_is_incomplete_evidence():
    events = whole(FIRST_TURN, [at(4000, "tool.reconciled", operation_id="x", applied=True)], end=6000)
    assert result(events, "tool_effect") == ("unknown", "missing_attempt")


def test_an_attempt_whose_owner_died_can_be_proved_absent_and_resent():
    died = [tool(3700, 0)[0], at(3800, "tool.reconciled", operation_id="op-1", applied=False), *tool(3900, 4000)]
    assert result(whole(FIRST_TURN, died, end=6000), "tool_effect") == ("pass", None)
    landed_after_all = [tool(0, 4100)[1]]
    assert result(whole(FIRST_TURN, died, landed_after_all, end=6000), "tool_effect") == ("fail", "duplicate")


def test_an_inconclusive_check_never_replaces_a_conclusive_one():
    later = [at(7000, "outcome.refuted", name="booked"), at(8000, "outcome.pending", name="booked")]
    receipt = cr.evaluate(whole(FIRST_TURN, end=6000) + later)
    assert (receipt.verdict, receipt.final) == ("false_complete", True)


def test_severity_is_the_highest_among_failed_gates_whatever_the_verdict():
    events = [*whole(caller(1000, 2000), agent(4000, 5000), end=6000), at(7000, "outcome.refuted", name="booked")]
    receipt = cr.evaluate(events, cr.Policy(severity={"turn_timing": "info", "outcome": "critical"}))
    assert (receipt.verdict, receipt.severity) == ("slow_response", "critical")


def test_turn_ids_nulls_and_letter_case_mean_nothing():
    events = whole(FIRST_TURN, end=6000)
    untidy = [{"T_MS": e["t_ms"], **{k: v for k, v in e.items() if k != "t_ms"}, "turn_id": 7} for e in events]
    untidy[0] |= {"status": "In-Progress", "answered_by": None}
    assert cr.evaluate(untidy) == cr.evaluate(events)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (at(1, "user.speach.started"), r"events\[0\]: unknown event type .* did you mean 'user.speech.started'"),
        (at(1, "user.interrupted", text="my card is 4242"), r"events\[0\].text: user.interrupted has no such field"),
        (at(float("nan"), "user.interrupted"), r"events\[0\].t_ms: Input should be a number"),
        (at(True, "user.interrupted"), "t_ms"),
        (at(1, "turn.reported", latency_ms=-163), "latency_ms"),
        (at(1, "tool.reconciled", operation_id="a", applied="false"), "applied"),
        (at(1, "call.status"), r"events\[0\].status: Field required"),
        ("ringing", "an event is an object"),
    ],
)
def test_a_bad_event_is_named(event, message):
    with pytest.raises(cr.InputError, match=message) as caught:
        cr.evaluate([event])
    assert "4242" not in str(caught.value)
