from hypothesis import assume, given, settings
from hypothesis import strategies as st

import otel_callreceipt as cr
from otel_callreceipt.core.events import GATES, KINDS
from tests.core.calls import AUDIO, calls, noise


@settings(max_examples=300)
@given(calls() | noise(), st.randoms(use_true_random=False))
def test_order_of_events_with_distinct_times_does_not_matter(events, random):
    events = list({event["t_ms"]: event for event in events}.values())
    assert cr.evaluate(random.sample(events, len(events))) == cr.evaluate(events)


@settings(max_examples=500)
@given(calls() | noise())
def test_no_latency_is_negative_and_samples_are_in_time_order(events):
    receipt = cr.evaluate(events)
    for samples in (receipt.responses, receipt.interruptions):
        assert all(sample.value_ms >= 0 for sample in samples)
    assert [s.start_ms for s in receipt.interruptions] == sorted(s.start_ms for s in receipt.interruptions)


@settings(max_examples=1500)
@given(calls())
def test_dropping_one_audio_edge_never_makes_a_failing_call_healthy(events):
    assume(cr.evaluate(events).failures)
    for index, event in enumerate(events):
        if event["type"] in AUDIO:
            assert not cr.evaluate(events[:index] + events[index + 1 :]).healthy, event


@given(calls() | noise())
def test_delivering_everything_twice_changes_nothing(events):
    assert cr.evaluate(events + events) == cr.evaluate(events)


@given(calls(), st.sampled_from([-1e6, 0.1, 1_798_000_000_000.123]))
def test_the_clocks_origin_does_not_matter(events, origin):
    moved = [{**event, "t_ms": event["t_ms"] + origin} for event in events]
    assert cr.evaluate(moved).to_dict() == cr.evaluate(events).to_dict()


@given(calls(), st.sampled_from(GATES))
def test_missing_evidence_is_never_healthy(events, gate):
    assert not cr.evaluate([*events, {"t_ms": 5, "type": "evidence.missing", "gate": gate}]).healthy


def test_the_generators_reach_every_event_type_and_both_kinds_of_call():
    types, verdicts = set(), set()

    @settings(max_examples=300)
    @given(calls(), noise())
    def collect(call, events):
        types.update(event["type"] for event in events)
        verdicts.add(cr.evaluate(call).verdict)

    collect()
    assert types == set(KINDS)
    assert verdicts >= {"healthy", "slow_response", "barge_in_failed"}
