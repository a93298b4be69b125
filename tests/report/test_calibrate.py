import json
import random
import re
from collections import Counter
from pathlib import Path
from statistics import NormalDist

import pytest

from otel_callreceipt.core.evaluate import judge
from otel_callreceipt.core.policy import Policy
from otel_callreceipt.core.settings import Settings, load_settings
from otel_callreceipt.core.stream import read_streams
from otel_callreceipt.release.calibrate import measured
from otel_callreceipt.release.calibrate.figures import calibrate, estimate
from otel_callreceipt.release.calibrate.text import to_text
from otel_callreceipt.release.calls import read_calls
from tests.report.calls import event, export, fleet, is_receipt, keep_spans, simple
from tests.support import ROOT

POLICY = """
[policy]
max_silence_ms = 7000
severity = { outcome = "critical" }
[workflow.Reminder]
accept_answered_by = ["human", "voicemail"]
max_first_response_ms = 700
severity = { outcome = "error" }
[workflow.billing]
advisory = ["tool_effect"]
outcomes = ["booked"]
[workflow.unused]
max_interrupt_stop_ms = 123.5
"""


def printed(source, settings=None, pass_rate=0.95):
    """A calibration, and the settings that its whole text loads as."""
    settings = settings or Settings()
    found = calibrate(read_calls([source], settings=settings), settings, pass_rate)
    Path("printed.toml").write_text(to_text(found), encoding="utf-8")
    return found, load_settings("printed.toml")


def assert_predicted(found, settings, streams):
    receipts = [judge(stream.events, settings.policy_for(stream.workflow)) for stream in streams]
    assert found.not_healthy == sum(not receipt.healthy for receipt in receipts)
    for gate, forecast in found.gates.items():
        statuses = Counter(receipt.gates[gate].status for receipt in receipts)
        assert (forecast.failed, forecast.unknown) == (statuses["fail"], statuses["unknown"])
        assert forecast.judged == len(receipts) - statuses["skipped"]
    for measure, samples in (("response_ms", "responses"), ("stop_ms", "interruptions")):
        over = sum(any(s.value_ms > s.limit_ms for s in getattr(receipt, samples)) for receipt in receipts)
        assert [row.over for row in found.times[measure][:1]] in ([over], [])


def test_the_printed_policy_fails_what_it_predicts_when_the_calls_are_replayed(cli):
    source = export(fleet(400), "calls.jsonl")
    Path("callreceipt.toml").write_text(POLICY)
    text = cli("calibrate", source).stdout
    assert Path("callreceipt.toml").read_text() == POLICY
    Path("new.toml").write_text(text)
    replayed = cli("replay", "--from", "otlp", source, "--policy", "new.toml", "--json").stdout
    receipts = list(map(json.loads, replayed.splitlines()))

    unhealthy = sum(receipt["verdict"] != "healthy" for receipt in receipts)
    assert f"In all, {unhealthy} of 400 calls" in text and 20 < unhealthy < 100
    for gate in receipts[0]["gates"]:
        statuses = Counter(receipt["gates"][gate]["status"] for receipt in receipts)
        assert re.search(rf"# {gate} +{400 - statuses['skipped']} +{statuses['fail']} ", text)
    old, new = load_settings(), load_settings("new.toml")
    assert new.policy_for("reminder").max_first_response_ms == 700  # too few calls to replace it
    assert new.policy_for("unused").max_interrupt_stop_ms == 123.5
    assert new.policy_for("billing").max_first_response_ms > new.policy_for("booking").max_first_response_ms
    for name in (None, "reminder", "billing", "booking"):
        for key in ("max_silence_ms", "severity", "accept_answered_by", "advisory", "outcomes"):
            assert getattr(new.policy_for(name), key) == getattr(old.policy_for(name), key)


@pytest.mark.parametrize("seed", range(8))
def test_the_prediction_is_exact_for_any_size_rate_and_starting_policy(seed):
    rng = random.Random(seed)
    streams = list(fleet(rng.choice([5, 40, 250]), seed, slower=rng.uniform(0.5, 3)))
    for stream in streams:
        stream.workflow = rng.choice([stream.workflow] * 4 + [None, "BILLING", 'new "one" é.\U0001f600'])
    Path("old.toml").write_text(rng.choice([POLICY, "[policy]\nmax_tool_response_ms = 900", "[release]"]))
    found, settings = printed(export(streams, "calls.jsonl"), load_settings("old.toml"), rng.choice([0.5, 0.8, 0.95]))
    assert_predicted(found, settings, streams)


def worked_cases():
    streams = [s for path in (ROOT / "tests/cases").glob("*.jsonl") for s in read_streams(str(path), Settings())]
    for number, stream in enumerate(streams):
        stream.call_id = f"case-{number}"
    return streams


def test_the_prediction_is_exact_on_the_worked_cases():
    streams = worked_cases()
    assert_predicted(*printed(export(streams, "calls.jsonl"), pass_rate=0.6), streams)


@pytest.mark.parametrize("pass_rate", [0.5, 0.9, 0.97])
def test_both_response_limits_together_miss_close_to_the_wanted_share(pass_rate):
    streams = list(fleet(300))
    for stream in streams:
        stream.workflow = None
    found, settings = printed(export(streams, "calls.jsonl"), pass_rate=pass_rate)
    assert settings.policy.max_tool_response_ms is not None and "can miss either response limit" in to_text(found)
    for everything, *_ in found.times.values():
        assert (1 - pass_rate) / 2 < everything.over / everything.calls <= 1 - pass_rate


def test_only_calls_that_a_limit_may_fail_are_judged_twice(monkeypatch):
    judged = []
    monkeypatch.setattr(measured, "judge", lambda *arguments: judged.append(1) or judge(*arguments))
    printed(export(fleet(200), "calls.jsonl"))
    assert 200 < len(judged) < 230


@pytest.mark.parametrize("stop_limit", [10, 100, 300, 520, 10_000])
@pytest.mark.parametrize("join_gap", [400, 2500])
def test_a_measured_call_gives_what_judging_it_gives_at_any_limits(stop_limit, join_gap):
    streams, base = worked_cases(), Policy(join_gap_ms=join_gap)
    calls = measured.measure(read_calls([export(streams, "calls.jsonl")]), Settings(base))
    limits = {"max_first_response_ms": 3 * stop_limit, "max_tool_response_ms": 2200}
    policy = base.model_copy(update=limits | {"max_interrupt_stop_ms": stop_limit})
    for stream, call in zip(streams, calls, strict=True):
        receipt = judge(stream.events, policy)
        assert call.under(policy) == (tuple(gate[:2] for gate in receipt.gates.values()), receipt.healthy)


def test_candidates_and_percentiles_on_known_times():
    found, settings = printed(export([simple(f"c{n}", 20 * n) for n in range(1, 101)], "calls.jsonl"))
    assert (settings.policy.max_first_response_ms, settings.policy.max_interrupt_stop_ms) == (1900, 300)
    assert [(each.limit_ms, each.over, each.roles) for each in found.candidates["max_first_response_ms"]] == [
        (1000, 50, []), (1200, 40, ["now"]), (1500, 25, []), (1800, 10, []), (1900, 5, ["suggested"]), (2000, 0, []),
    ]  # fmt: skip
    median = found.times["response_ms"][0].percentiles[0]
    assert median.ms == 1000
    assert (median.low, median.high) == pytest.approx((800, 1220), abs=20)  # the exact interval: ranks 40 and 61
    assert found.enough_calls and found.notes == [
        "No call has a time for max_interrupt_stop_ms, so it is left as it was."
    ]


def test_too_few_calls_is_said_and_bounds_nothing(cli):
    source = export([simple(f"c{n}", 100 * n) for n in range(1, 9)], "calls.jsonl")
    assert "Too few calls for max_first_response_ms: 8 of the 73" in cli("calibrate", source).stdout
    found = json.loads(cli("calibrate", source, "--json", "--pass-rate", "95%").stdout)
    assert not found["enough_calls"] and found["times"]["response_ms"][0]["percentiles"][-1]["high"] is None


def test_without_a_policy_file_the_recorded_expectations_are_kept():
    recorded = Settings(workflows={"booking": Policy(outcomes=["booked", "tab\tand\x7f"])})
    streams = [simple("a", workflow="booking"), simple("b", workflow="booking"), simple("c", workflow="survey")]
    found, settings = printed(export(streams, "calls.jsonl", recorded))
    assert settings.policy_for("booking").outcomes == ("booked", "tab\tand\x7f")
    assert settings.policy_for("survey").outcomes == () and found.not_healthy == 2


def test_receipts_alone_give_one_response_limit_and_say_what_they_hide():
    streams = list(fleet(200, faults=[None] * 190 + ["no_answer", "refuted"] * 5))
    source = export(streams, "calls.jsonl", Settings(Policy(max_tool_response_ms=3000)))
    found, settings = printed(keep_spans(source, is_receipt, "receipts.jsonl"))
    assert settings.policy.max_tool_response_ms is None and "only the receipt of 200 calls" in found.notes[-1]
    assert_predicted(found, settings, streams)


@pytest.mark.parametrize("percent", [50, 95])
@pytest.mark.parametrize("between_calls", [0, 0.9])
def test_intervals_cover_the_truth_even_when_a_calls_turns_go_together(percent, between_calls):
    rng, covered = random.Random(1), 0
    truth = NormalDist(1000, 100).inv_cdf(percent / 100)
    for _ in range(400):
        shifts = (rng.gauss(1000, 100 * between_calls) for _ in range(150))
        within = 100 * (1 - between_calls**2) ** 0.5
        calls = [sorted(rng.gauss(shift, within) for _ in range(rng.randint(1, 9))) for shift in shifts]
        found = estimate(calls, sorted(time for times in calls for time in times), percent)
        covered += found.low <= truth <= (found.high or truth)
    assert 0.92 <= covered / 400 <= 0.985


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["calls.jsonl", "--workflow", "other"], "1 call did not match the selection"),
        (["silent.jsonl"], "has a response or stop time"),
        (["calls.jsonl", "--pass-rate", "1"], "from 0.5 to 0.999"),
        (["calls.jsonl", "--pass-rate", "nan"], "from 0.5 to 0.999"),
    ],
)
def test_nothing_to_go_by_prints_no_policy(cli, arguments, message):
    export([simple()], "calls.jsonl")
    export([simple(extra=[event(0, "call.answered", answered_by="voicemail")])], "silent.jsonl")
    result = cli("calibrate", *arguments)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize(("faults", "said"), [(["dead_air", "no_response", None], True), ([None] * 3, False)])
def test_failures_that_no_suggested_limit_mends_are_pointed_out(faults, said):
    found, _ = printed(export(fleet(3, faults=faults), "calls.jsonl"))
    assert any("2 calls" in note and "max_silence_ms" in note for note in found.notes) == said
