import random
from datetime import UTC, datetime
from pathlib import Path

import pytest

from otel_callreceipt.core.errors import InputError
from otel_callreceipt.quality.metrics import JUDGED
from otel_callreceipt.quality.rule import QualityRule
from otel_callreceipt.runtime import read_key
from tests.quality.support import labelled, scored, with_gaps, write


def check(scores, calls, minimums=None, labels=None):
    rule = QualityRule(
        minimums or {"coherence": 4}, write("s.jsonl", scores), () if labels is None else write("l.jsonl", labels)
    )
    (finding,) = rule.check([read_key().pseudonym(call) for call in calls])
    return finding


@pytest.mark.parametrize(
    ("scores", "calls", "status"),
    [
        ({"a": 5, "b": 3}, "ab", "met"),
        ({"a": 5, "b": 3, "c": 1}, "ab", "met"),
        ({"a": 4, "b": 3, "c": 5}, "ab", "broken"),
        ({"a": 5}, "ab", "open"),
        ({"a": 5, "b": None}, "ab", "open"),
        ({"a": 3}, "ab", "open"),
        ({"a": 2}, "ab", "broken"),
        ({"c": 5}, "ab", "open"),
        ({}, "ab", "open"),
        ({"a": 5}, "", "open"),
    ],
)
def test_missing_scores_never_meet_the_rule(scores, calls, status):
    assert check([scored(call, score) for call, score in scores.items()], calls).status == status


@pytest.mark.parametrize("failed", [[], [scored("a", None, "truthfulness")]])
@pytest.mark.parametrize("waiver", ["enabled = false", "weight = 0"])
def test_satisfaction_with_a_part_missing_or_never_asked_for_is_no_evidence(failed, waiver):
    scores = [scored("a", 5, metric) for metric in JUDGED if metric != "truthfulness"] + failed
    minimum = {"user_satisfaction": 4}
    finding = check(scores, "a", minimum)
    assert (finding.status, "also needs truthfulness:" in finding.message) == ("open", True)
    assert check([*scores, scored("a", 4, "truthfulness")], "a", minimum).status == "met"
    assert check([scored("a", 4, "user_satisfaction")], "a", minimum).status == "met"
    Path("callreceipt.toml").write_text(f"[quality.metrics.truthfulness]\n{waiver}")
    assert check(scores, "a", minimum).status == "met"


def test_an_open_rule_blames_the_key_only_when_no_call_matches():
    assert "--scores" in check([], "a").message
    assert "the key" in check([scored("b", 5)], "a").message
    assert "the key" not in check([scored("a", None)], "a").message
    assert "the key" not in check([scored("a", 5, "truthfulness")], "a").message


def test_scores_of_an_earlier_judge_or_transcript_are_no_evidence():
    earlier = scored("a", 5, at="2026-01-01", judge="old", transcript="1")
    assert check([earlier, scored("b", 5, judge="new")], "ab").status == "open"
    assert check([earlier, scored("a", None, judge="new", transcript="2")], "a").status == "open"


NOW = datetime.now(UTC).isoformat()
BUILD = [f"new{number}" for number in range(50)]


def build(score):
    return [scored(call, score, at=NOW) for call in BUILD]


@pytest.mark.parametrize(("minimum", "status"), [(3, "met"), (3.2, "open"), (3.4, "open"), (3.8, "broken")])
def test_labels_correct_a_judge_that_errs_one_way_only(minimum, status):
    scores, labels = with_gaps({-1: 75, 0: 25}, judge=4, at=NOW)
    finding = check(scores + build(4), BUILD, {"coherence": minimum}, labels)
    assert (finding.status, finding.mean) == (status, 3.25)
    assert "100 labelled calls (95% interval 3.073 to 3.427)" in finding.message
    assert {score for _, score in finding.below} <= {3.25}
    assert check(scores + build(4), BUILD, {"coherence": minimum}).status == "met"


def test_good_labels_of_earlier_builds_do_not_hide_a_fall():
    scores, labels = with_gaps({0: 100}, judge=5, at=NOW)
    finding = check(scores + build(2), BUILD, labels=labels)
    assert (finding.status, finding.mean) == ("broken", 2)


@pytest.mark.parametrize(("label", "status"), [(4, "met"), (3, "broken")])
def test_a_build_that_is_labelled_in_full_goes_by_its_labels_alone(label, status):
    scores, labels = with_gaps({-2: 100}, at=NOW)
    finding = check(scores + build(5), BUILD, labels=labels + [labelled(call, label) for call in BUILD])
    assert (finding.status, finding.mean) == (status, label)


@pytest.mark.parametrize(("gaps", "at"), [({}, NOW), ({0: 1}, NOW), ({2: 2}, NOW), ({0: 100}, "2020-01-01")])
@pytest.mark.parametrize("score", [3, 5])
def test_too_few_labels_in_the_window_leave_the_rule_open(gaps, at, score):
    scores, labels = with_gaps(gaps, at=at)
    assert check(scores + build(score), BUILD, labels=labels).status == "open"


@pytest.mark.parametrize("own_labels", [0, 20])
def test_the_interval_covers_peoples_mean_of_the_build(own_labels):
    rng, wrong = random.Random(1), 0
    for _ in range(400):
        people = {call: rng.randint(2, 4) for call in BUILD + [f"old{number}" for number in range(40 - own_labels)]}
        scores = [scored(call, score + rng.choice([-1, 0, 1, 1]), at=NOW) for call, score in people.items()]
        labels = [labelled(call, people[call]) for call in list(people)[len(BUILD) - own_labels :]]
        truth = sum(people[call] for call in BUILD) / len(BUILD)
        wrong += check(scores, BUILD, {"coherence": truth}, labels).status != "open"
    assert wrong <= 0.07 * 400  # the same 93% that the report's interval must cover


def test_scores_may_name_calls_by_pseudonym():
    assert check([scored(read_key().pseudonym("a"), 5)], "a").status == "met"


def test_a_misspelt_metric_is_refused():
    with pytest.raises(InputError, match="did you mean"):
        QualityRule({"coherense": 4})
