import json
import random
import subprocess
import sys
from statistics import fmean

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from otel_callreceipt.quality.estimate import agreement, estimate
from tests.quality.support import figures, labelled, scored, write
from tests.support import ROOT

SCORE = st.integers(1, 5)


def population(chance, shares, follows):
    """People's scores, and a judge that gives one more than they do, or else guesses."""
    people = chance.choices(range(1, 6), shares, k=400)
    return people, [min(each + 1, 5) if chance.random() < follows else chance.randint(3, 5) for each in people]


def test_the_formula():
    human, judge, rest = numpy.array([1, 2, 4, 4, 5, 3]), numpy.array([2, 3, 4, 5, 5, 3]), numpy.array([5, 4, 5, 2])
    weight = numpy.cov(human, judge)[0, 1] / ((1 + 6 / 4) * numpy.var([*judge, *rest], ddof=1))
    errors = [*(human - weight * judge), 1 - weight * judge.mean(), 5 - weight * judge.mean()]
    variance = numpy.var(errors, ddof=1) / 6 + weight**2 * numpy.var([*judge, *rest], ddof=1) / 4
    mean = weight * rest.mean() + (human - weight * judge).mean()
    got = estimate(human.tolist(), judge.tolist(), rest.tolist())
    assert (got.mean, got.low, got.high) == pytest.approx((mean, *stats.t.interval(0.95, 5, mean, variance**0.5)))


@pytest.mark.parametrize(
    ("shares", "follows", "labels"),
    [((1, 2, 3, 3, 1), 0.9, 60), ((1, 2, 3, 3, 1), 0, 60), ((1, 0, 0, 1, 98), 0.9, 60), ((1, 2, 3, 3, 1), 0.7, 10)],
    ids=["good judge", "useless judge", "nearly all fives", "ten labels"],
)
def test_the_interval_covers_the_mean(shares, follows, labels):
    chance, truth, covered = random.Random(1), fmean(range(1, 6), shares), 0
    for _ in range(1000):
        people, judge = population(chance, shares, follows)
        got = estimate(people[:labels], judge[:labels], judge[labels:])
        covered += got.low <= truth <= got.high
    assert covered >= 930


@pytest.mark.parametrize(("follows", "adds_nothing"), [(1, False), (0, True)])
def test_the_report_says_when_the_judge_adds_nothing_and_when_labels_were_not_drawn(follows, adds_nothing):
    people, judge = population(random.Random(2), (1, 2, 3, 3, 1), follows)
    scores = [scored(f"c{n}", score) for n, score in enumerate(judge)]
    notes = " ".join(figures(scores, [labelled(f"c{n}", people[n]) for n in range(80)])["coherence"].notes)
    assert ("adds almost nothing" in notes) == adds_nothing
    assert "80 of 80 labelled calls were not drawn" in notes


@given(st.lists(st.tuples(SCORE, SCORE), min_size=2, max_size=30), st.lists(SCORE, max_size=30))
def test_any_scores_give_an_open_interval_and_the_textbook_kappa(pairs, rest):
    human, judge = zip(*pairs, strict=True)
    got = estimate(human, judge, rest)
    assert 1 <= got.low <= got.mean <= got.high <= 5
    assert got.low < got.high and 0 <= got.judge_weight <= 1
    observed, by_chance = fmean((h - j) ** 2 for h, j in pairs), fmean((h - j) ** 2 for h in human for j in judge)
    agreed = agreement(human, judge)
    assert agreed.kappa == (pytest.approx(1 - observed / by_chance) if by_chance else None)
    if len(set(human)) > 1 < len(set(judge)):
        assert agreed.correlation == pytest.approx(numpy.corrcoef(human, judge)[0, 1])


def test_the_benchmark_runs():
    rows = [{"judge": {"Q0": {"sample": 4}}, "human": [{"Q0": 1 + n % 2 * 3}]} for n in range(60)]
    command = [sys.executable, ROOT / "benchmarks/quality.py", write("data.jsonl", rows), "--json"]
    output = subprocess.check_output([*command, "--labels", "30", "--resamples", "20"])
    errors = json.loads(output)["questions"]["Q0"]["mean_absolute_error"]
    assert errors["raw_scores"] == errors["deviation_rule"] == 2
    assert errors["estimate"] == errors["labels_alone"] < 0.5
