import json
from datetime import date

import pytest

from otel_callreceipt.core.errors import InputError
from tests.quality.support import AS_OF, figures, labelled, scored, with_gaps, write


@pytest.mark.parametrize(
    ("gaps", "upper", "lower", "band", "raw", "adjusted"),
    [
        ({1: 30, 2: 10, -1: 30, -2: 5, 0: 25}, 23 / 18, -37 / 32, 0.1, 4.0, 4.1),
        ({2: 30, -1: 30}, None, None, 0.5, 3.0, 3.5),
        ({1: 10, -1: 90}, None, -1, None, 4.5, 4.5),
        ({0.25: 30, 0.5: 10, -0.5: 30, -1: 10, 0: 20}, 23 / 72, -23 / 36, -0.125, 4.0, 3.875),
    ],
)
def test_worked_rows(cli, gaps, upper, lower, band, raw, adjusted):
    scores, labels = with_gaps(gaps)
    files = write("s.csv", [*scores, scored("new", raw, at=AS_OF)]), "--labels", write("l.csv", labels)
    result = cli("quality", "report", *files, "--as-of", AS_OF, "--since", AS_OF, "--json")
    got = json.loads(result.stdout)["metrics"]["coherence"]
    keys = ("upper_deviation", "lower_deviation", "error_band", "auto_mean", "adjusted_mean")
    assert [got[key] for key in keys] == [upper, lower, band, raw, adjusted]
    assert (got["unadjusted_because"] is None) == (band is not None)


@pytest.mark.parametrize(
    ("above", "below", "expected"),
    [(29, 31, (None, -1, None)), (30, 30, (None, None, 0)), (31, 30, (1, None, 1 / 61)), (31, 29, (1, None, None))],
)
def test_thirty_gives_a_band_and_thirty_one_a_deviation(above, below, expected):
    got = figures(*with_gaps({1: above, -1: below}))["coherence"]
    assert (got.upper_deviation, got.lower_deviation, got.error_band) == expected


def test_the_thirty_is_one_setting():
    got = figures(*with_gaps({1: 3, -1: 2}), {"min_gaps": 2})["coherence"]
    assert (got.upper_deviation, got.lower_deviation, got.error_band) == (1, None, 0.2)


@pytest.mark.parametrize(
    ("as_of", "at", "counts"),
    [
        ("2026-06-30", "2025-12-30T00:00:00Z", True),
        ("2026-06-30", "2025-12-29T23:59:59Z", False),
        ("2026-06-30", "2025-12-30T01:00:00+02:00", False),
        ("2026-06-30", "2026-06-30T23:59:59Z", True),
        ("2026-06-30", "2026-06-30T20:00:00-05:00", False),
        ("2026-08-31", "2026-02-28T00:00:00Z", True),
        ("2026-08-31", "2026-02-27T23:59:59Z", False),
        ("2028-08-31", "2028-02-28T23:59:59Z", False),
    ],
)
def test_the_window_is_six_calendar_months_in_utc(as_of, at, counts):
    scores, labels = with_gaps({2: 30, -1: 29}, at=as_of)
    got = figures([*scores, scored("edge", 3, at=at)], [*labels, labelled("edge", 2)], as_of=as_of, since="2020-01-01")
    assert got["coherence"].error_band == (0.5 if counts else None)


def test_each_labellers_latest_label_is_averaged_first():
    labels = [
        labelled("a", 5, by="Ann", at="2026-06-22"),
        labelled("a", 1, by="ann", at="2026-06-21"),
        labelled("a", 2, by="bo"),
        labelled("b", 3),
    ]
    got = figures([scored("a", 3), scored("b", 3)], labels)["coherence"]
    assert (got.labelled, got.gaps_above, got.gaps_below, got.mean_gap) == (2, 1, 0, 0.25)


def test_a_partly_labelled_call_takes_the_judges_scores_elsewhere():
    scores = [scored("a", 4), scored("a", 2, "truthfulness"), scored("a", None, "conciseness"), scored("b", 5)]
    labels = [labelled("a", 5, "truthfulness"), labelled("a", 1, "conciseness"), labelled("b", 4)]
    got = figures(scores, labels, {"metrics": {"truthfulness": {"weight": 3}}})
    satisfaction = got["user_satisfaction"]
    assert [(call.score, call.human) for call in satisfaction.worst] == [(10 / 4, 19 / 4), (5, 4)]
    assert satisfaction.mean_gap == (2.25 - 1) / 2
    assert any("In 1 of 2 labelled calls" in note for note in satisfaction.notes)
    assert (got["conciseness"].missing, got["conciseness"].auto_mean, got["conciseness"].labelled) == (1, None, 0)


def test_request_completion_is_the_lower_of_its_two_parts():
    scores = [scored("a", 4, "intent_accuracy"), scored("a", 2, "slot_filling"), scored("b", 5, "intent_accuracy")]
    got = figures(scores, [labelled("a", 5, "slot_filling")])
    completion = got["request_completion"]
    assert (completion.calls, completion.auto_mean, completion.human_mean) == (1, 2, 4)
    assert [(c.score, c.human) for c in got["user_satisfaction"].worst] == [(8 / 3, 13 / 3), (5, None)]


def test_a_derived_metric_that_is_given_is_kept():
    got = figures([scored("a", 1), scored("a", 4, "user_satisfaction")], [labelled("a", 2, "user_satisfaction")])
    assert (got["user_satisfaction"].auto_mean, got["user_satisfaction"].mean_gap) == (4, -2)


@pytest.mark.parametrize(("settings", "column"), [({"metrics": {"coherence": {"scale": 3}}}, {}), ({}, {"scale": 3})])
def test_mixed_scales_meet_on_five_points(settings, column):
    scores = [scored("a", 2, **column), scored("a", 2, "truthfulness")]
    got = figures(scores, [labelled("a", 3), labelled("a", 3, "truthfulness")], settings)
    assert [(each.auto_mean, each.human_mean) for each in got.values()] == [(2, 3), (3, 5), (2.5, 4)]
    with pytest.raises(InputError, match=r"labels.jsonl: line 1: coherence is scored from 1 to 3, not 4"):
        figures(scores, [labelled("a", 4)], settings)


@pytest.mark.parametrize("change", [{"judge": "new"}, {"judge": "old", "scale": 3}])
def test_one_judges_labels_never_adjust_another(change):
    scores, labels = with_gaps({2: 30, -1: 30}, judge=3, at="2026-05-01")
    scores = [row | {"judge": "old"} for row in scores] + [scored("later", 3, **change)]
    for got in figures(scores, labels).values():
        assert (got.calls, got.error_band, got.adjusted_mean) == (1, None, got.auto_mean)
    assert "another judge" in figures(scores, labels)["coherence"].notes[0]
    assert figures(scores, labels, as_of="2026-05-02")["coherence"].error_band == 0.5


def test_a_rescored_call_is_compared_with_the_new_judge():
    scores = [scored("a", 2, at="2026-05-01", judge="old"), scored("a", 5, judge="new")]
    assert figures(scores, [labelled("a", 4)])["coherence"].mean_gap == -1
    assert figures(scores, [labelled("a", 4)], judge="old")["coherence"].mean_gap == 2
    assert figures(scores, [labelled("a", 4, judge="old")])["coherence"].mean_gap is None
    with pytest.raises(InputError, match="scored on both scales"):
        figures([*scores, scored("a", 3, judge="new", scale=3)], [labelled("a", 3)])


def test_an_earlier_judge_is_named_and_is_not_taken_for_one_with_a_longer_name():
    scores = [scored("a", 2, at="2026-05-01", judge="big#1"), scored("b", 5, judge="big-mini#1")]
    assert "another judge (big)" in figures(scores)["coherence"].notes[0]
    assert [figures(scores, judge=name)["coherence"].auto_mean for name in ("big", "big#1")] == [2, 2]
    assert "(big#1)" in figures([scores[0], scored("b", 5, judge="big#2")])["coherence"].notes[0]


def test_a_judge_gets_no_credit_for_agreeing_with_its_own_scores():
    scores = [scored(f"c{n}", n, metric) for n in (1, 3, 5) for metric in ("coherence", "truthfulness")]
    labels = [labelled(f"c{n}", 3) for n in (1, 3, 5)]
    assert figures(scores, labels)["user_satisfaction"].agreement is None
    labels += [labelled(f"c{n}", 6 - n, "truthfulness") for n in (1, 3, 5)]
    assert figures(scores, labels)["user_satisfaction"].agreement.correlation == pytest.approx(-1)


def test_float_noise_is_a_tie():
    weights = {
        "metrics": {"coherence": {"weight": 0.1}, "truthfulness": {"weight": 0.2}, "conciseness": {"weight": 0.3}}
    }
    scores = [scored("a", score, metric) for metric, score in zip(weights["metrics"], (1, 1, 2), strict=True)]
    labels = [labelled("a", score, metric) for metric, score in zip(weights["metrics"], (2, 2, 1), strict=True)]
    noisy = figures([*scores, scored("b", 3.3)], [*labels, labelled("b", 1.1 + 2.2)], weights)["user_satisfaction"]
    assert (noisy.labelled, noisy.gaps_above, noisy.gaps_below, noisy.mean_gap) == (2, 0, 0, 0)


def test_scores_are_clamped_after_averaging_and_gaps_never():
    scores, labels = with_gaps({2: 31, -1: 31})
    recent = [scored("x", 5, at="2026-06-29"), scored("y", 4, at="2026-06-29"), scored("z", 5, at=AS_OF)]
    got = figures(scores + recent, labels, since="2026-06-29", by="day")["coherence"]
    assert [(p.adjusted_mean, p.upper_line, p.lower_line) for p in got.trend] == [(5, 5, 3.5), (5, 5, 4)]
    assert (got.upper_deviation, got.error_band) == (2, 0.5)


def test_a_backfill_lands_on_the_day_that_it_ran_unless_call_dates_are_asked_for():
    scores = [scored("a", 2, called_at="2026-03-04"), scored("b", 4, called_at="2026-03-09")]
    assert [(p.start, p.auto_mean) for p in figures(scores, by="day")["coherence"].trend] == [(date(2026, 6, 15), 3)]
    weeks = figures(scores, call_dates=True)["coherence"].trend
    assert [(p.start, p.auto_mean) for p in weeks] == [(date(2026, 3, 2), 2), (date(2026, 3, 9), 4)]
    with pytest.raises(InputError, match="no called_at"):
        figures([scored("a", 2)], call_dates=True)


def test_the_terminal_report(cli):
    scores, labels = with_gaps({1: 40, -1: 35})
    files = write("s.csv", [*scores, scored("bad-call", 1)]), "--labels", write("l.csv", labels)
    shown = [
        line.split() for line in cli("quality", "report", *files, "--as-of", AS_OF, "--by", "day").stdout.splitlines()
    ]
    assert shown[2][:7] == ["coherence", "76", "0", "2.97", "3.04", "75", "3.07"]
    assert ["coherence", "40", "35", "+1.00", "-1.00", "+0.07", "+0.07", "0.00", "-"] in shown
    assert ["2026-06-15", "76", "2.97", "3.04", "1.97", "3.97", "3.07"] in shown
    assert ["bad-call", "1.00", "1.07", "-"] in shown
    assert "bad-call" in cli("quality", "report", "s.csv", "--as-of", AS_OF, "--worst", 1).stdout
    assert "No score falls from" in cli("quality", "report", "s.csv", "--as-of", "2030-01-01").stdout
    refused = cli("quality", "report", "s.csv", "--metric", "coherense")
    assert (refused.returncode, "did you mean 'coherence'" in refused.stderr) == (2, True)


def test_a_derived_score_is_missing_where_the_judge_gave_none_for_its_parts():
    parts = ("intent_accuracy", "slot_filling")
    given = {"a": (4, 5), "b": (4, None), "c": (None, None)}
    found = figures([scored(call, *each) for call in given for each in zip(given[call], parts, strict=True)])
    assert (found["request_completion"].calls, found["request_completion"].missing) == (1, 2)
    assert (found["user_satisfaction"].calls, found["user_satisfaction"].missing) == (2, 1)
