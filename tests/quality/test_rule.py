from datetime import UTC, datetime
from pathlib import Path

import pytest

from otel_callreceipt.core.errors import InputError
from otel_callreceipt.quality.metrics import JUDGED
from otel_callreceipt.quality.rule import QualityRule
from otel_callreceipt.runtime import read_key
from tests.quality.support import scored, with_gaps, write


def check(scores, calls, minimums=None, labels=()):
    rule = QualityRule(minimums or {"coherence": 4}, write("s.jsonl", scores), write("l.jsonl", labels))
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


def test_labels_adjust_the_mean():
    now = datetime.now(UTC).isoformat()
    scores, labels = with_gaps({1: 30, -2: 30}, at=now)
    scores.append(scored("a", 4, at=now))
    finding = check(scores, "a", labels=labels)
    assert (finding.status, finding.mean, finding.below) == ("broken", 3.5, [(read_key().pseudonym("a"), 3.5)])
    assert check(scores, "a").status == "met"


def test_scores_may_name_calls_by_pseudonym():
    assert check([scored(read_key().pseudonym("a"), 5)], "a").status == "met"


def test_a_misspelt_metric_is_refused():
    with pytest.raises(InputError, match="did you mean"):
        QualityRule({"coherense": 4})
