"""Each metric's figures, trend and worst calls. Every score here is on the five-point scale."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from statistics import fmean
from typing import Any, Literal

import msgspec

from ..core.errors import InputError, suggest
from .dates import parse_moment
from .deviation import Deviation
from .estimate import Agreement, Estimate, agreement, estimate
from .metrics import clamp
from .pairing import Paired, Rated, pair
from .records import VERSION, Label, Names, Score, read_labels, read_scores
from .settings import AnySettings, QualitySettings, quality_settings
from .tables import Paths, as_paths


@dataclass(frozen=True)
class Point:
    """A day, or a week from its Monday. The lines are the judge's mean plus each deviation."""

    start: date
    calls: int
    auto_mean: float
    adjusted_mean: float
    upper_line: float | None
    lower_line: float | None
    labelled: int
    human_mean: float | None


@dataclass(frozen=True)
class WorstCall:
    call_id: str
    score: float
    adjusted: float
    human: float | None


@dataclass(frozen=True)
class Figures:
    """The deviations, band and mean gap come from the six-month window; the rest, from the report's range."""

    judge: str | None
    calls: int
    missing: int
    labelled: int
    auto_mean: float | None
    human_mean: float | None
    mean_gap: float | None
    gaps_above: int
    gaps_below: int
    upper_deviation: float | None
    lower_deviation: float | None
    error_band: float | None
    unadjusted_because: str | None
    adjusted_mean: float | None
    estimate: Estimate | None
    agreement: Agreement | None
    trend: list[Point]
    worst: list[WorstCall]
    notes: list[str]


@dataclass(frozen=True)
class Report:
    as_of: date
    since: date
    window_start: date
    by: str
    metrics: dict[str, Figures]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": VERSION, **msgspec.to_builtins(self)}


def report(
    scores: Paths,
    labels: Paths = (),
    *,
    settings: AnySettings = None,
    as_of: date | str | None = None,
    since: date | str | None = None,
    metrics: Sequence[str] = (),
    by: Literal["day", "week"] = "week",
    call_dates: bool = False,
    judge: str | None = None,
    worst: int = 5,
) -> Report:
    """Figures from score and label files, for the days from `since` to `as_of`, both included.

    `as_of` is today in UTC, and `since` is six months before it, unless given. `call_dates` places a call on its
    own date, not on the day that it was scored. `judge` picks an earlier judge, with or without its `#hash`.
    """
    if by not in ("day", "week"):
        raise InputError("by: choose day or week")
    chosen = quality_settings(settings)
    rows = scores_of(scores, chosen, judge)
    people = read_labels(labels, chosen, {row.metric for row in rows})
    paired = pair(rows, people, chosen, as_day(as_of, "as_of") or datetime.now(UTC).date())
    first = as_day(since, "since") or paired.window_start
    if first > paired.as_of:
        raise InputError(f"since ({first}) is after as_of ({paired.as_of})")
    present = {row.metric for row in rows} | paired.calls.keys()
    figures = {
        name: figures_of(paired, name, first, call_dates, by, worst)
        for name in choose_metrics(metrics, present, chosen)
    }
    notes = list(_label_notes(rows, people)) if as_paths(labels) else []
    if not any(each.calls or each.missing for each in figures.values()):
        days = [row.evaluated_at.date() for row in rows]
        notes.append(f"No score falls from {first} to {paired.as_of}; they were given from {min(days)} to {max(days)}.")
    return Report(paired.as_of, first, paired.window_start, by, figures, notes)


def scores_of(paths: Paths, settings: QualitySettings, judge: str | None = None) -> list[Score]:
    rows = read_scores(paths, settings)
    if not rows:
        raise InputError(f"{', '.join(map(str, as_paths(paths)))}: holds no scores")
    chosen = [row for row in rows if not judge or judge in (row.judge, _model(row.judge))]
    if judge and not chosen:
        raise InputError(f"no score is from the judge {judge!r}; {suggest(judge, {row.judge for row in rows})}")
    return chosen


def _model(judge: str) -> str:
    return judge.rpartition("#")[0] or judge


def as_day(value: date | str | None, name: str) -> date | None:
    try:
        return None if value is None else parse_moment(value).date()
    except ValueError as error:
        raise InputError(f"{name}: {str(error).partition(', or set')[0]}") from None


def choose_metrics(wanted: Sequence[str], present: Iterable[str], settings: QualitySettings) -> list[str]:
    """Those of `present` that are wanted, or all of them, in the settings' order."""
    present, wanted = set(present), [wanted] if isinstance(wanted, str) else wanted
    try:
        present = {Names(present).known(name) for name in wanted} or present
    except ValueError as error:
        raise InputError(str(error)) from None
    *known, last = settings.names
    return [name for name in (*known, *sorted(present - {*known, last}), last) if name in present]


def in_range(paired: Paired, metric: str, since: date, call_dates: bool = False) -> list[tuple[date, Rated]]:
    dated = []
    for call in paired.calls.get(metric, ()):
        if (day := call.called if call_dates else call.evaluated) is None:
            raise InputError(f"the scores of call {call.call_id!r} have no called_at, so it has no date of its own")
        if since <= day <= paired.as_of:
            dated.append((day, call))
    return dated


def figures_of(
    paired: Paired, metric: str, since: date, call_dates: bool = False, by: str = "week", worst: int = 5
) -> Figures:
    dated, rule = in_range(paired, metric, since, call_dates), paired.deviation(metric)
    scored = [(call.score, call.call_id, call.human) for _, call in dated if call.score]
    judge = [score for score, _, label in scored if label]
    human = [label.score for _, _, label in scored if label]
    mean = fmean(score for score, _, _ in scored) if scored else None
    fleet = estimate(human, judge, [score for score, _, label in scored if not label])
    # Where the judge's scores stand in for labels, it would be agreeing with itself.
    whole = [(label.score, score) for score, _, label in scored if label and not label.partly]
    current = paired.judges.get(metric, ("",))[0]
    others = [name if _model(name) == _model(current) else _model(name) for name in paired.left_out[metric]]
    return Figures(
        judge=current or None,
        calls=len(scored),
        missing=len(dated) - len(scored),
        labelled=len(human),
        auto_mean=mean,
        human_mean=fmean(human) if human else None,
        mean_gap=rule.mean_gap,
        gaps_above=rule.above,
        gaps_below=rule.below,
        upper_deviation=rule.upper,
        lower_deviation=rule.lower,
        error_band=rule.band,
        unadjusted_because=rule.reason,
        adjusted_mean=mean and rule.adjust(mean),
        estimate=fleet,
        agreement=agreement([label for label, _ in whole], [score for _, score in whole]),
        trend=list(_trend(dated, rule, by)),
        worst=[
            WorstCall(call_id, score, rule.adjust(score), label.score if label else None)
            for score, call_id, label in heapq.nsmallest(worst, scored)
        ],
        notes=list(_notes([call for _, call in dated if call.score], fleet, others)),
    )


def _trend(dated: list[tuple[date, Rated]], rule: Deviation, by: str) -> Iterator[Point]:
    periods: dict[date, list[Rated]] = defaultdict(list)
    for day, call in dated:
        if call.score:
            periods[day if by == "day" else day - timedelta(day.weekday())].append(call)
    for start, calls in sorted(periods.items()):
        mean = fmean(call.score for call in calls if call.score)
        upper, lower = (side and clamp(mean + side) for side in (rule.upper, rule.lower))
        human = [call.human.score for call in calls if call.human]
        yield Point(
            start, len(calls), mean, rule.adjust(mean), upper, lower, len(human), fmean(human) if human else None
        )


def _notes(calls: list[Rated], fleet: Estimate | None, others: list[str]) -> Iterator[str]:
    if others:
        names = ", ".join(sorted({name or "unnamed" for name in others})[:5])
        yield f"Calls left out because only another judge ({names}) scored them: {len(others)}. See --judge."
    if fleet is None:
        return
    labels = [call.human for call in calls if call.human]
    draws = [label.drawn for label in labels if label.drawn]
    last_draw = max(draws, default=date.max)
    if len(draws) < len(labels):
        yield (
            f"{len(labels) - len(draws)} of {len(labels)} labelled calls were not drawn by `quality sample`. "
            "The interval holds only if they were chosen at random."
        )
    elif later := sum(call.evaluated > last_draw for call in calls):
        yield f"Calls scored since the last sample was drawn, for which the interval cannot vouch: {later}."
    if partly := sum(label.partly for label in labels):
        yield (
            f"In {partly} of {len(labels)} labelled calls, the judge's scores stand in for some labels. "
            "That pulls people's mean and the estimate towards the judge."
        )
    if len(labels) < len(calls) and fleet.worth_labels < 1.1 * len(labels):
        yield "The judge adds almost nothing to the estimate: the labels alone are about as precise."


def _label_notes(scores: list[Score], labels: list[Label]) -> Iterator[str]:
    scored = {score.call_id for score in scores}
    filled = {label.call_id for label in labels if label.score}
    if not filled:
        yield "The label files hold no labels."
    elif skipped := {label.call_id for label in labels if label.drawn} - filled:
        yield f"Sampled calls with no label: {len(skipped)}. Skipping the hard ones biases the estimate."
    if strays := [label for label in labels if label.score and label.call_id not in scored]:
        count = len({label.call_id for label in strays})
        yield f"Labelled calls left out because they have no scores: {count}. The first is at {strays[0].where}."
