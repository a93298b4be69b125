"""Each call's score beside people's label of it, on the five-point scale, for one judge a metric."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from ..core.errors import InputError
from .dates import months_before
from .deviation import Deviation, deviation
from .metrics import DERIVED, SATISFACTION, feeds, on_five, with_derived
from .records import Label, Score
from .settings import QualitySettings

WINDOW_MONTHS = 6
Judge = tuple[str, int]  # its name, which stands for the model and the prompt; and the scale


class Human(NamedTuple):
    score: float
    drawn: date | None  # see Label
    partly: bool = False  # of a derived metric: the judge's scores stood in for some labels


class Rated(NamedTuple):
    call_id: str
    score: float | None
    human: Human | None
    evaluated: date
    called: date | None
    lacks: Sequence[str]  # of user_satisfaction: the parts that were not scored


@dataclass
class Paired:
    as_of: date
    settings: QualitySettings
    calls: dict[str, list[Rated]] = field(default_factory=lambda: defaultdict(list))  # by metric
    judges: dict[str, Judge] = field(default_factory=dict)
    # By metric, a judge for each call that is left out because only other judges scored it.
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def window_start(self) -> date:
        return months_before(self.as_of, WINDOW_MONTHS)

    def labelled(self, metric: str) -> list[tuple[float, float]]:
        """People's score and the judge's, for each call in the window that has both."""
        start = self.window_start
        calls = (call for call in self.calls.get(metric, ()) if call.evaluated >= start)
        return [(call.human.score, call.score) for call in calls if call.human and call.score]

    def deviation(self, metric: str) -> Deviation:
        return deviation((human - judge for human, judge in self.labelled(metric)), self.settings.min_gaps)


def pair(scores: Iterable[Score], labels: Iterable[Label], settings: QualitySettings, as_of: date) -> Paired:
    """Only the judge that gave a metric's latest score counts. Of equal times, the later row wins."""
    scores = sorted((s for s in scores if s.evaluated_at.date() <= as_of), key=attrgetter("evaluated_at"))
    transcripts = {score.call_id: score.transcript for score in scores if score.transcript}
    scores = [s for s in scores if not s.transcript or s.transcript == transcripts[s.call_id]]  # the rest are stale
    paired = Paired(as_of, settings)
    for score in scores:
        if score.score is not None or score.metric not in paired.judges:  # a judge that only failed displaces none
            paired.judges[score.metric] = score.judge, score.scale
    calls: dict[str, dict[str, Score]] = defaultdict(dict)
    others: dict[tuple[str, str], list[Score]] = defaultdict(list)
    for score in scores:
        if paired.judges[score.metric] == (score.judge, score.scale):
            calls[score.call_id][score.metric] = score
        else:
            others[score.call_id, score.metric].append(score)
    for (call_id, metric), earlier in others.items():
        if metric not in calls.get(call_id, ()):
            paired.left_out[metric].append(earlier[-1].judge)

    given: dict[str, dict[str, dict[str, Label]]] = defaultdict(lambda: defaultdict(dict))
    for label in sorted(labels, key=attrgetter("labelled_at")):
        judge = paired.judges.get(label.metric)
        if label.score is not None and (not label.judge or not judge or label.judge == judge[0]):
            given[label.call_id][label.metric][label.labeller] = label

    parts = [
        name
        for name in dict.fromkeys([*settings.judged, *paired.judges])
        if name not in DERIVED and settings.enabled(name) and feeds(name, SATISFACTION, settings.weight)
    ]
    for call_id, rows in calls.items():
        human = {}
        for metric, latest in given.get(call_id, {}).items():
            if metric in rows or metric in DERIVED:
                scale = rows[metric].scale if metric in rows else settings.scale_of(metric)
                scales = {scale, *(other.scale for other in others.get((call_id, metric), ()))}
                human[metric] = _average(list(latest.values()), scales)
        _add(paired, call_id, rows, human, parts)
    return paired


def _average(labels: Sequence[Label], scales: set[int]) -> Human:
    values = []
    for label in labels:
        assert label.score
        if label.scale is None and len(scales) > 1:
            raise InputError(f"{label.where}: this call was scored on both scales; give the label's in a scale column")
        scale = label.scale or min(scales)
        if label.score > scale:
            raise InputError(f"{label.where}: {label.metric} is scored from 1 to {scale}, not {label.score:g}")
        values.append(on_five(label.score, scale))
    return Human(fmean(values), max((label.drawn for label in labels if label.drawn), default=None))


def _add(paired: Paired, call_id: str, rows: dict[str, Score], human: dict[str, Human], needed: list[str]) -> None:
    weight = paired.settings.weight
    judged = {metric: on_five(row.score, row.scale) for metric, row in rows.items() if row.score}
    automatic = with_derived(judged, weight)
    human = {metric: label for metric, label in human.items() if metric in automatic}
    if human:
        blend = with_derived(judged | {metric: label.score for metric, label in human.items()}, weight)
        for metric in DERIVED:
            parts = [name for name in judged if feeds(name, metric, weight)]
            labelled = [label for name, label in human.items() if feeds(name, metric, weight)]
            if labelled and metric in automatic and metric not in judged and metric not in human:
                human[metric] = Human(blend[metric], labelled[0].drawn, not human.keys() >= set(parts))
    last = max(rows.values(), key=attrgetter("evaluated_at"))
    for metric in with_derived(dict.fromkeys(rows, 1), weight):  # a derived score is missing where its parts are
        row = rows.get(metric, last)
        called = row.called_at and row.called_at.date()
        lacks = (
            [name for name in needed if name not in judged] if metric == SATISFACTION and metric not in judged else ()
        )
        paired.calls[metric].append(
            Rated(call_id, automatic.get(metric), human.get(metric), row.evaluated_at.date(), called, lacks)
        )
