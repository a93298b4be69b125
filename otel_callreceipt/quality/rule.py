"""The optional release rule on quality scores. It can only add reasons not to ship."""

import math
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple

from ..core.errors import InputError
from ..runtime import read_key
from .deviation import NOISE
from .estimate import gap_margin
from .metrics import clamp
from .pairing import WINDOW_MONTHS, Rated, pair
from .records import Names, read_labels, read_scores
from .settings import AnySettings, quality_settings
from .tables import Paths, as_paths

_FEWEST_LABELS = 2


class Finding(NamedTuple):
    metric: str
    status: Literal["met", "broken", "open"]  # open: not enough evidence
    mean: float | None  # of the calls that have a score, as people would give it if there are labels
    unscored: list[str]  # pseudonyms
    below: list[tuple[str, float]]  # pseudonyms and scores under the minimum, lowest first
    message: str


class QualityRule:
    """`minimums` gives each metric's least mean, on the five-point scale. The files are read once, here."""

    def __init__(
        self, minimums: Mapping[str, float], scores: Paths = (), labels: Paths = (), *, settings: AnySettings = None
    ) -> None:
        chosen = quality_settings(settings)
        rows = read_scores(scores, chosen)
        scored = {row.metric for row in rows}
        names = Names([*scored, *chosen.names])
        try:
            self._minimums = [(names.known(name), minimum) for name, minimum in minimums.items()]
        except ValueError as error:
            raise InputError(f"min_quality: {error}") from None
        self._ids, self._has_labels = {row.call_id for row in rows}, bool(as_paths(labels))
        # A clock that runs ahead on the scoring machine must not hide the newest scores behind older ones.
        as_of = max([datetime.now(UTC), *(row.evaluated_at for row in rows)]).date()
        self._paired = pair(rows, read_labels(labels, chosen, scored), chosen, as_of)

    @cached_property
    def _pseudonyms(self) -> dict[str, str]:
        key = read_key()
        return {call_id: key.pseudonym(call_id) for call_id in self._ids}

    def check(self, calls: Collection[str]) -> list[Finding]:
        """One finding a metric, over the calls with these pseudonyms. Score files may hold raw ids or pseudonyms.

        A rule is met if every call is scored and all of the mean's interval reaches the minimum. It is broken if
        none of it would, even with a 5 for every unscored call. Without labels, the interval is the judge's mean.
        """
        wanted = set(calls)
        known = self._pseudonyms if self._ids and not wanted <= self._ids else {}
        return [self._check(metric, minimum, wanted, known) for metric, minimum in self._minimums]

    def _check(self, metric: str, minimum: float, calls: set[str], pseudonyms: dict[str, str]) -> Finding:
        found: dict[str, Rated] = {}
        for call in self._paired.calls.get(metric, ()):
            if (name := call.call_id if call.call_id in calls else pseudonyms.get(call.call_id, "")) in calls:
                found[name] = call
        labelled = self._paired.labelled(metric)
        scores, margin = _as_people_would({name: call for name, call in found.items() if not call.lacks}, labelled)
        if margin is None:
            margin = math.inf if self._has_labels else 0
        total, unscored, least = math.fsum(scores.values()), sorted(calls - set(scores)), minimum - NOISE
        status: Literal["met", "broken", "open"] = "open"
        mean, message = None, f"{metric} has no score"
        if scores:
            mean = clamp(total / len(scores))
            low, high = (clamp(total / len(scores) + side * margin) for side in (-1, 1))
            if (high * len(scores) + 5 * len(unscored)) / len(calls) < least:
                status = "broken"
            elif not unscored and low >= least:
                status = "met"
            message = f"{metric} averages {mean:.3f}"
            if margin == math.inf:
                message += f" by the judge, which {_FEWEST_LABELS} or more labels must correct"
                message += f" (--labels has {len(labelled)} for it in the last {WINDOW_MONTHS} months)"
            elif margin:
                message += f" going by {len(labelled):,} labelled calls (95% interval {low:.3f} to {high:.3f})"
            elif self._has_labels:
                message += " by people's labels"
        message += f", minimum {minimum:g}; {len(scores)} of {len(calls)} calls are scored"
        if not self._ids:
            message += " (give their scores with --scores)"
        elif lacks := {part for call in found.values() for part in call.lacks}:
            message += f" (it also needs {', '.join(sorted(lacks))}: score them, or set enabled = false)"
        elif calls and not found and self._paired.calls.get(metric):
            message += " (is the key the one that the agent used?)"
        elif status == "open" and scores and not unscored:
            message += "; labelling more of them would settle it"
        below = sorted((clamp(score), name) for name, score in scores.items() if clamp(score) < least)
        return Finding(metric, status, mean, unscored, [(name, score) for score, name in below], message)


def _as_people_would(
    calls: Mapping[str, Rated], labelled: Sequence[tuple[float, float]]
) -> tuple[dict[str, float], float | None]:
    """Each scored call's label, or else its score plus the mean gap; and the margin of their mean, if it is known.

    This is the report's estimate with the judge's weight held at 1. A fitted weight would let the labels of earlier
    builds stand in for this one, and hide a fall that the judge saw.
    """
    known = {name: call.human.score for name, call in calls.items() if call.score and call.human}
    rest = {name: call.score for name, call in calls.items() if call.score and not call.human}
    if not rest:
        return known, 0
    if len(labelled) < _FEWEST_LABELS:
        return known | rest, None
    human, judge = zip(*labelled, strict=True)
    gap, share = fmean(human) - fmean(judge), len(rest) / (len(known) + len(rest))
    return known | {name: score + gap for name, score in rest.items()}, share * gap_margin(human, judge, len(rest))
