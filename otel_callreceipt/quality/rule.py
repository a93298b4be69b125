"""The optional release rule on quality scores. It can only add reasons not to ship."""

import math
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, NamedTuple

from ..core.errors import InputError
from ..runtime import read_key
from .deviation import NOISE
from .pairing import pair
from .records import Names, read_labels, read_scores
from .settings import AnySettings, quality_settings
from .tables import Paths


class Finding(NamedTuple):
    metric: str
    status: Literal["met", "broken", "open"]  # open: not enough evidence
    mean: float | None  # of the calls that have a score, with the error band added if there is one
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
        self._ids = {row.call_id for row in rows}
        # A clock that runs ahead on the scoring machine must not hide the newest scores behind older ones.
        as_of = max([datetime.now(UTC), *(row.evaluated_at for row in rows)]).date()
        self._paired = pair(rows, read_labels(labels, chosen, scored), chosen, as_of)

    @cached_property
    def _pseudonyms(self) -> dict[str, str]:
        key = read_key()
        return {call_id: key.pseudonym(call_id) for call_id in self._ids}

    def check(self, calls: Collection[str]) -> list[Finding]:
        """One finding a metric, over the calls with these pseudonyms. Score files may hold raw ids or pseudonyms.

        A rule is broken if it would fail even with a 5 for every unscored call. Otherwise it stays open while any
        call is unscored, or there is no call.
        """
        wanted = set(calls)
        known = self._pseudonyms if self._ids and not wanted <= self._ids else {}
        return [self._check(metric, minimum, wanted, known) for metric, minimum in self._minimums]

    def _check(self, metric: str, minimum: float, calls: set[str], pseudonyms: dict[str, str]) -> Finding:
        scores, lacks, seen = {}, set[str](), False
        for call in self._paired.calls.get(metric, ()):
            name = call.call_id if call.call_id in calls else pseudonyms.get(call.call_id, "")
            if name in calls:
                seen = True
                lacks.update(call.lacks)
                if call.score and not call.lacks:
                    scores[name] = call.score
        rule, total, unscored = self._paired.deviation(metric), math.fsum(scores.values()), sorted(calls - set(scores))
        mean = rule.adjust(total / len(scores)) if scores else None
        status: Literal["met", "broken", "open"] = "open" if unscored or not calls else "met"
        if scores and rule.adjust((total + 5 * len(unscored)) / len(calls)) < minimum - NOISE:
            status = "broken"
        below = [(name, rule.adjust(score)) for name, score in scores.items() if rule.adjust(score) < minimum - NOISE]
        message = f"{metric} has no score" if mean is None else f"{metric} averages {mean:.3f}"
        message += f" with the error band of {rule.band:+.3f}" if rule.band and scores else ""
        message += f", minimum {minimum:g}; {len(scores)} of {len(calls)} calls are scored"
        if not self._ids:
            message += " (give their scores with --scores)"
        elif lacks:
            message += f" (it also needs {', '.join(sorted(lacks))}: score them, or set enabled = false)"
        elif calls and not seen and self._paired.calls.get(metric):
            message += " (is the key the one that the agent used?)"
        return Finding(metric, status, mean, unscored, sorted(below, key=lambda b: b[::-1]), message)
