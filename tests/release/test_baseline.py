import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.baseline_power import alarms
from otel_callreceipt.release import stats
from tests.release.spans import Agent, gate, receipt, receipts, rule, write

LENIENT = "min_pass_rate = { outcome = 0 }"


def against(before, now, *options, release=LENIENT):
    return gate(write("now.jsonl", now), "--baseline", write("before.jsonl", before), *options, release=release)


def paced(count, ms, **options):
    return [receipt(f"call-{n}", response=[ms + n % 7, ms + 20], **options) for n in range(count)]


@pytest.mark.parametrize(("calls", "failures", "blocks"), [(40, 12, True), (40, 3, False), (900, 27, False)])
def test_a_fall_in_a_rate_must_be_clear_and_large(calls, failures, blocks):
    decision = against(receipts(calls), receipts(calls - failures) + receipts(failures, "f", outcome="fail"))
    assert decision["problems"] == ({"baseline.outcome": "broken"} if blocks else {})


@pytest.mark.parametrize(("calls", "ms", "code"), [(20, 900, 1), (2, 900, 0), (200, 630, 0), (20, 300, 0)])
def test_a_slowdown_must_be_clear_and_large(calls, ms, code):
    assert against(paced(calls, 600), paced(calls, ms))["exit_code"] == code


def test_one_slow_turn_a_call_is_found():
    now = receipts(20, response=[500] * 5 + [1100])
    assert against(receipts(20, response=[500] * 6), now)["problems"] == {"baseline.response_ms.p95": "broken"}


@pytest.mark.parametrize(("had", "of"), [(2, 2), (12, 20), (1, 20)])
def test_a_measurement_that_has_vanished_is_a_regression(had, of):
    decision = against(receipts(had, "i", stops=[200]) + receipts(of - had), receipts(of))
    assert decision["problems"] == {"baseline.interruption": "broken", "baseline.stop_ms": "broken"}


def test_a_group_that_has_vanished_is_a_regression():
    before = receipts(3, extra={"workflow": "book"}) + receipts(1, "c", extra={"workflow": "cancel"})
    decision = against(before, receipts(3, extra={"workflow": "book"}), "--by", "workflow")
    assert decision["problems"] == {"baseline.calls workflow=cancel": "broken"}
    assert rule(decision, "baseline.calls")["message"].startswith("25% of the baseline's calls were in this group")


@pytest.mark.parametrize(("unknown", "failed", "state"), [(15, 0, "open"), (15, 1, "open"), (3, 12, "broken")])
def test_a_fall_that_only_unknowns_explain_is_open(unknown, failed, state):
    now = receipts(25) + receipts(unknown, "u", outcome="unknown") + receipts(failed, "f", outcome="fail")
    assert against(receipts(40), now)["problems"] == {"baseline.outcome": state}


@pytest.mark.parametrize(("final", "code"), [(False, 3), (True, 1)])
def test_an_outcome_that_is_pending_has_not_vanished(final, code):
    assert against(receipts(5), receipts(5, outcome="unknown", extra={"final": final}))["exit_code"] == code


def test_a_build_is_never_its_own_baseline(monkeypatch):
    for run_id, reply in (("1", 0.5), ("2", 0.9)):
        monkeypatch.setenv("CALLRECEIPT_RUN_ID", run_id)
        with Agent("calls.jsonl") as agent:
            for number in range(6 * int(run_id) ** 2):
                agent.call(f"{run_id}-{number}", reply=reply)
    assert gate("calls.jsonl", "--baseline", "calls.jsonl")["problems"] == {"baseline": "open"}
    decision = gate("calls.jsonl", "--run", 2, "--baseline", "calls.jsonl")
    assert (decision["exit_code"], decision["baseline"]["calls"]) == (1, 6)


def test_lost_times_are_not_compared_as_if_they_were_all():
    now = receipts(2) + receipts(18, "cut", response=[], extra={"response.count": 3})
    assert against(receipts(20), now)["problems"] == {"baseline": "open"}


def test_a_regression_in_one_group_is_found():
    def calls(small):
        return paced(60, 600, extra={"workflow": "big"}) + receipts(
            8, "s", response=[small], extra={"workflow": "small"}
        )

    assert against(calls(600), calls(1100))["exit_code"] == 0
    assert against(calls(600), calls(1100), "--by", "workflow")["exit_code"] == 1


def test_different_policies_are_named():
    (note,) = against(receipts(5, extra={"policy.hash": "bbbb"}), receipts(5))["notes"]
    assert "bbbb" in note and "aaaa" in note


def test_an_empty_or_torn_baseline_never_ships(healthy):
    assert against([], receipts(5))["exit_code"] == 3
    healthy.write_bytes(healthy.read_bytes()[:-9])
    assert gate("now.jsonl", "--baseline", healthy)["problems"] == {"baseline": "open"}


def test_two_runs_in_one_source():
    path = write("calls.jsonl", paced(20, 600, extra={"run.id": "1"}) + paced(20, 900, extra={"run.id": "2"}))
    assert gate(path, "--run", 2, "--baseline-run", 1)["exit_code"] == 1
    assert gate(path, "--run", 1, "--baseline-run", 2)["exit_code"] == 0


def test_false_alarms_stay_under_five_percent_and_real_regressions_are_found():
    assert alarms("no change", 20, 600) <= 0.05
    assert alarms("no change", 100, 200) <= 0.05
    assert alarms("outcome 95% to 65%", 50, 100) >= 0.8
    assert alarms("replies 50% slower", 20, 100) >= 0.9


TIMES = st.lists(st.integers(0, 40).map(lambda n: n / 4), min_size=1, max_size=60)


@given(st.integers(0, 300), st.integers(1, 300), st.integers(0, 300), st.integers(1, 300))
def test_rates_agree_with_scipy(a, b, c, d):
    scipy = pytest.importorskip("scipy.stats")
    assert stats.wilson(a, a + b, 0.9) == pytest.approx(scipy.binomtest(a, a + b).proportion_ci(0.9, "wilson"))
    assert stats.fisher(a, a + b, c, c + d) == pytest.approx(scipy.fisher_exact([[a, b], [c, d]], "greater").pvalue)


@given(TIMES, TIMES)
def test_times_agree_with_scipy(values, others):
    scipy = pytest.importorskip("scipy.stats")
    expected = scipy.mannwhitneyu(values, others, alternative="greater", method="asymptotic").pvalue
    assert stats.mann_whitney(values, others) == pytest.approx(1 if math.isnan(expected) else expected, abs=1e-9)


@given(TIMES, st.integers(1, 100))
def test_a_percentile_is_the_least_value_that_covers_its_share(values, percent):
    expected = min(v for v in values if 100 * sum(each <= v for each in values) >= percent * len(values))
    assert stats.percentile(values, percent) == expected
    assert stats.percentiles(lambda: iter(values), [percent]) == (len(values), [expected])
