"""Intervals, percentiles and the two tests that compare a build with its baseline."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import ceil, exp, lgamma, sqrt
from statistics import NormalDist


def wilson(passes: int, total: int, confidence: float = 0.95) -> tuple[float, float]:
    """The two-sided Wilson score interval of a rate."""
    if not total:
        return 0.0, 1.0
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre, scale = passes + z * z / 2, total + z * z
    spread = z * sqrt(passes * (total - passes) / total + z * z / 4)
    return (centre - spread) / scale if passes else 0.0, (centre + spread) / scale if passes < total else 1.0


def passes_needed(passes: int, total: int, rate: float, confidence: float) -> int:
    """How many more calls, all passing, would lift the interval's lower bound to `rate`, which is under 1."""
    return bisect_left(
        range(1 << 60), True, key=lambda more: wilson(passes + more, total + more, confidence)[0] >= rate
    )


def rank_of(count: int, percent: float) -> int:
    return max(ceil(round(count * percent / 100, 6)), 1) - 1


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank: the least value that `percent` of them do not exceed. There must be one."""
    ranked = sorted(values)
    return ranked[rank_of(len(ranked), percent)]


def percentiles(values: Callable[[], Iterable[float]], percents: Sequence[float]) -> tuple[int, list[float]]:
    """The count and exact percentiles of more values than fit in memory, from two passes over `values()`."""
    wholes = Counter(map(int, values()))
    count, places = wholes.total(), []
    for percent in percents if count else ():
        rank = rank_of(count, percent)
        for whole in sorted(wholes):
            if rank < wholes[whole]:
                places.append((whole, rank))
                break
            rank -= wholes[whole]
    near: dict[int, list[float]] = {whole: [] for whole, _ in places}
    for value in values() if count else ():
        if int(value) in near:
            near[int(value)].append(value)
    return count, [sorted(near[whole])[rank] for whole, rank in places]


def fisher(hits: int, total: int, other_hits: int, other_total: int) -> float:
    """Fisher's exact test, one-sided: the chance of this many hits or more, if both samples had one rate."""

    def log_choose(n: int, k: int) -> float:
        return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)

    both = hits + other_hits
    ways = log_choose(total + other_total, both)
    tail = range(hits, min(both, total) + 1)
    return min(sum(exp(log_choose(total, k) + log_choose(other_total, both - k) - ways) for k in tail), 1.0)


def mann_whitney(values: Sequence[float], others: Sequence[float]) -> float:
    """The Mann-Whitney test, one-sided: the chance that `values` would rank this far above `others` by luck.

    Uses the normal approximation, corrected for ties and continuity.
    """
    ranked, n, m = sorted(others), len(values), len(others)
    wins = sum(bisect_left(ranked, value) + bisect_right(ranked, value) for value in values) / 2
    ties = sum(count**3 - count for count in (Counter(values) + Counter(others)).values())
    variance = n * m / 12 * (n + m + 1 - ties / ((n + m) * (n + m - 1)))
    return NormalDist().cdf((n * m / 2 + 0.5 - wins) / sqrt(variance)) if variance > 0 else 1.0
