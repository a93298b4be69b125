"""The deviation rule: how far people's labels lie from the judge's scores, and the offset that follows."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from .metrics import clamp

NOISE = 1e-9  # a smaller difference comes from floating point, and is a tie


class Deviation(NamedTuple):
    upper: float | None
    lower: float | None
    band: float | None
    mean_gap: float | None
    above: int  # calls that people scored higher than the judge did
    below: int
    reason: str | None  # why there is no band

    def adjust(self, score: float) -> float:
        return clamp(score + (self.band or 0))


def deviation(gaps: Iterable[float], min_gaps: int = 30) -> Deviation:
    """A gap is the human score less the judge's. A deviation needs more than `min_gaps`; the band, that many."""
    gaps = [0.0 if abs(gap) < NOISE else gap for gap in gaps]
    above, below = [gap for gap in gaps if gap > 0], [gap for gap in gaps if gap < 0]
    mean_gap = fmean(gaps) if gaps else None
    enough = min(len(above), len(below)) >= min_gaps
    reason = f"Not adjusted: that takes {min_gaps} labelled calls above the judge's score and {min_gaps} below it."
    upper, lower = (_largest_nine_tenths(side) if len(side) > min_gaps else None for side in (above, below))
    return Deviation(
        upper, lower, mean_gap if enough else None, mean_gap, len(above), len(below), None if enough else reason
    )


def _largest_nine_tenths(gaps: list[float]) -> float:
    return fmean(sorted(gaps, key=abs, reverse=True)[: (9 * len(gaps) + 9) // 10])
