"""Histograms of response and stop times against their limits, for all calls and by workflow and tag."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import ceil
from operator import gt
from typing import Any, NamedTuple

from ...core.receipt import Receipt
from ..stats import percentile
from ..summary import CallSummary
from .chart import round_step

MAX_GROUPINGS = 12
MAX_GROUPS = 6
_BINS = 40
_MEASURES = (
    ("Response time", "From the end of the caller's speech to the reply", "turn"),
    ("Stop time", "From the start of an interruption until the assistant stops", "interruption"),
)


class Timed(NamedTuple):
    """One call's times of one measure."""

    values: Sequence[float]
    limits: Sequence[float]  # one for each value


def limit_is_unclear(call: CallSummary) -> bool:
    """A receipt does not say which turns had a tool, and here that decides whether some time is over its limit."""
    policy = call.policy
    if policy.max_tool_response_ms is None or call.gates["turn_timing"].status != "fail":
        return False
    low, high = sorted((policy.max_first_response_ms, policy.max_tool_response_ms))
    return any(low < value <= high for value in call.response_ms)


def timed(call: CallSummary, receipt: Receipt | None = None) -> tuple[Timed, Timed]:
    """Response times and stop times. Without a `receipt` made from the events, an unclear limit is the higher one."""
    details, policy = call.details, call.policy
    stops = Timed(details.stop_ms, [policy.max_interrupt_stop_ms] * len(details.stop_ms))
    if receipt:
        return Timed(receipt.response_ms, [sample.limit_ms for sample in receipt.responses]), stops
    plain, tool = policy.max_first_response_ms, policy.max_tool_response_ms
    if tool is None:
        return Timed(details.response_ms, [plain] * len(details.response_ms)), stops
    found, (low, high) = call.gates["turn_timing"], sorted((plain, tool))
    known = {found.measured_ms: found.limit_ms} if found.reason == "slow" else {}
    limits = [known.get(value) or (low if value <= low else high) for value in details.response_ms]
    return Timed(details.response_ms, limits), stops


def distributions(calls: Sequence[CallSummary], times: Mapping[str, tuple[Timed, Timed]]) -> dict[str, Any]:
    """`times` is by call id."""
    groupings: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for call in calls:
        for name, value in call.profile.labels.tags:
            groupings[f"{name} (tag)"][value].append(call.id)
        groupings["workflow"][call.workflow or "(none)"].append(call.id)
    # The first is shown at once. A label that every call shares would only repeat the whole.
    names = sorted(groupings, key=lambda n: (not 1 < len(groupings[n]) <= MAX_GROUPS, n != "workflow", n))
    names = [name for name in names if len(next(iter(groupings[name].values()))) < len(calls)]
    shown = [groupings[name] for name in names[:MAX_GROUPINGS]]
    return {
        "groupings": names[:MAX_GROUPINGS],
        "omittedGroupings": len(names[MAX_GROUPINGS:]),
        "times": [
            {"title": title, "meaning": meaning, "noun": noun}
            | _measure({call_id: both[index] for call_id, both in times.items() if both[index].values}, shown)
            for index, (title, meaning, noun) in enumerate(_MEASURES)
        ],
    }


def _measure(times: Mapping[str, Timed], groupings: Sequence[Mapping[str, list[str]]]) -> dict[str, Any]:
    if not times:
        return {"all": None}
    values = [value for call in times.values() for value in call.values]
    # Room for nearly every value, and for the usual limit unless that would squeeze them all into one bar.
    usual = Counter(call.limits[0] for call in times.values()).most_common(1)[0][0]
    high = percentile(values, 99)
    reach = max(high * 1.1, min(usual * 1.3, high * 8), 100)
    step = round_step(reach / _BINS)
    bins = ceil(reach / step) + 1
    over = {call_id: sum(map(gt, call.values, call.limits)) for call_id, call in times.items()}

    def worst(groups: Mapping[str, list[str]]) -> dict[str, Any]:
        measured = {name: found for name, ids in groups.items() if (found := [i for i in ids if i in times])}
        ranked = sorted(measured, key=lambda name: (-sum(map(over.__getitem__, measured[name])), name))
        shown = [_histogram(name, map(times.__getitem__, measured[name]), step, bins) for name in ranked[:MAX_GROUPS]]
        return {"groups": sorted(shown, key=lambda group: group["name"]), "omitted": len(ranked[MAX_GROUPS:])}

    everything = _histogram("all calls", times.values(), step, bins)
    return {"step": step, "all": everything, "groupings": [worst(groups) for groups in groupings]}


def _histogram(name: str, calls: Iterable[Timed], step: int, bins: int) -> dict[str, Any]:
    """A bin includes its upper edge, as a limit does. The last one holds everything beyond the others."""
    within, beyond = [0] * bins, [0] * bins
    values: list[float] = []
    limits: set[float] = set()
    for call in calls:
        values += call.values
        limits.update(call.limits)
        for value, limit in zip(*call, strict=True):
            (beyond if value > limit else within)[min(max(ceil(value / step), 1), bins) - 1] += 1
    values.sort()
    return {
        "name": name,
        "count": len(values),
        "over": sum(beyond),
        "p50": percentile(values, 50),
        "p95": percentile(values, 95),
        "limits": sorted(limits) if len(limits) <= 4 else [min(limits), max(limits)],
        "within": within,
        "beyond": beyond,
    }
