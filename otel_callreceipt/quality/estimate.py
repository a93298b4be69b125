"""What people would have said of every call (PPI++, arXiv 2311.01453), and how well the judge agrees with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import covariance, fmean

from ..core.errors import needs_extra
from .deviation import NOISE
from .metrics import clamp


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float
    judge_weight: float  # λ: 0 uses the labels alone
    worth_labels: float  # how many labels alone would give an interval as narrow


@dataclass(frozen=True)
class Agreement:
    kappa: float | None  # Cohen's, with quadratic weights
    correlation: float | None  # Pearson's
    bias: float  # the judge less people


def estimate(human: Sequence[float], judge: Sequence[float], unlabelled: Sequence[float]) -> Estimate | None:
    """`human` and `judge` are of the labelled calls, and `unlabelled` is the judge's scores of the rest."""
    count, rest = len(human), len(unlabelled)
    if count < 2:
        return None
    weight, everyone = 0.0, [*judge, *unlabelled]
    spread = covariance(everyone, everyone)
    if rest and spread > NOISE:
        weight = min(max(covariance(human, judge) / ((1 + count / rest) * spread), 0.0), 1.0)

    def variance(weight: float) -> float:
        return _error_variance(human, judge, weight) / count + (weight**2 * spread / rest if weight else 0)

    mean = fmean(human) + (weight * (fmean(unlabelled) - fmean(judge)) if weight else 0)
    fitted = variance(weight)
    margin = _margin(fitted, count)
    return Estimate(clamp(mean), clamp(mean - margin), clamp(mean + margin), weight, count * variance(0) / fitted)


def gap_margin(human: Sequence[float], judge: Sequence[float], unlabelled: int) -> float:
    """How far, at 95%, the mean gap of some `unlabelled` calls may lie from that of two or more labelled ones."""
    return _margin(_error_variance(human, judge, 1) * (1 / len(human) + 1 / unlabelled), len(human))


def _error_variance(human: Sequence[float], judge: Sequence[float], weight: float) -> float:
    """Imagined labels of 1 and 5 keep an interval open when nearly all the real ones are alike."""
    typical = weight * fmean(judge)
    errors = [*(h - weight * j for h, j in zip(human, judge, strict=True)), 1 - typical, 5 - typical]
    return covariance(errors, errors)


def _margin(variance: float, labels: int) -> float:
    with needs_extra("quality", "Transcript quality"):
        from scipy.special import stdtrit

    return float(stdtrit(labels - 1, 0.975)) * math.sqrt(variance)


def agreement(human: Sequence[float], judge: Sequence[float]) -> Agreement | None:
    count = len(human)
    if count < 2:
        return None
    both, people, model = covariance(human, judge), covariance(human, human), covariance(judge, judge)
    bias = fmean(judge) - fmean(human)
    # Quadratic kappa in its moment form, which also takes the fractions that averaged labels give.
    by_chance = people + model + bias**2 * count / (count - 1)
    return Agreement(
        2 * both / by_chance if by_chance > NOISE else None,
        both / math.sqrt(people * model) if min(people, model) > NOISE else None,
        bias,
    )
