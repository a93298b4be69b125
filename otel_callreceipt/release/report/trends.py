"""Transcript scores over time. Only averages reach the page, since score files hold raw call ids."""

from collections.abc import Sequence
from typing import Any

from ...core.settings import Settings
from ...quality import report

_FIGURES = ("calls", "labelled", "auto_mean", "adjusted_mean", "error_band", "unadjusted_because", "notes", "trend")
_DAILY_UP_TO = 28  # days


def trends(scores: Sequence[str], labels: Sequence[str], settings: Settings, as_of: str | None) -> dict[str, Any]:
    found = report(scores, labels, settings=settings, as_of=as_of, worst=0)
    weeks = [point.start for figures in found.metrics.values() for point in figures.trend]
    if weeks and (max(weeks) - min(weeks)).days < _DAILY_UP_TO:
        found = report(scores, labels, settings=settings, as_of=as_of, worst=0, by="day")
    metrics = [
        {"name": name, "estimate": figures.estimate and [getattr(figures.estimate, k) for k in ("mean", "low", "high")]}
        | {key: getattr(figures, key) for key in _FIGURES}
        for name, figures in found.metrics.items()
        if figures.trend
    ]
    return {"since": found.since, "until": found.as_of, "by": found.by, "notes": found.notes, "metrics": metrics}
