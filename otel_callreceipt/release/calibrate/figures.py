"""Percentiles by group, what each candidate limit would fail, and what the suggested policy does."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from ...core.errors import InputError
from ...core.events import GATES, Gate
from ...core.settings import Settings
from ..calls import Calls
from ..decision import percent, plural
from ..stats import wilson
from .measured import FIRST, STOP, TOOL, Measured, Result, measure, slowest, starting_point
from .proposal import CONFIDENCE, at_percent, by_workflow, calls_needed, propose, round_limit, to_toml

PERCENTS = (50, 90, 95)
MAX_GROUPS = 12  # for the workflow and for each tag
_CANDIDATE_RATES = (0.5, 0.75, 0.9, 0.95, 0.99)
_Times = Callable[[Measured], Sequence[float]]


@dataclass
class Percentile:
    percent: int
    ms: float
    low: float | None  # None: too few calls to bound it on this side
    high: float | None


@dataclass
class Row:
    group: str
    calls: int
    times: int
    percentiles: list[Percentile]
    over: int | None  # calls that miss the suggested limit


@dataclass
class Candidate:
    limit_ms: float
    over: int
    calls: int  # that have such a time
    interval: tuple[float, float]
    roles: list[str]  # `now`, `suggested`


@dataclass
class GateForecast:
    judged: int  # calls for which the gate is not skipped
    failed: int
    unknown: int
    reasons: dict[str, int]  # of the failures


@dataclass
class Calibration:
    calls: int
    pass_rate: float
    calls_needed: int
    enough_calls: bool
    times: dict[str, list[Row]]  # `response_ms` and `stop_ms`
    candidates: dict[str, list[Candidate]]  # by the policy's key
    gates: dict[Gate, GateForecast]
    not_healthy: int
    notes: list[str]
    based_on: str
    policy: str
    version: int = 1


def calibrate(calls: Calls, settings: Settings, pass_rate: float = 0.95) -> Calibration:
    """`pass_rate`: the share of calls that should meet the response limits, and the share for the stop limit."""
    if not calls.summaries:
        why = f"{plural(calls.left_out)} did not match the selection" if calls.left_out else "no receipts were found"
        raise InputError("; ".join([f"there are no calls to calibrate from: {why}", *calls.gaps[:1]]))
    base = starting_point(calls.summaries, settings)
    measured = measure(calls, base)
    if not any(call.responses or call.stops for call in measured):
        raise InputError(f"none of {plural(len(measured))} has a response or stop time; `callreceipt report` shows why")
    new = propose(measured, base, pass_rate)

    results = Counter(call.under(new.policy_for(call.summary.workflow)) for call in measured)
    split = new.policy.max_tool_response_ms is not None
    kinds: dict[str, _Times] = {
        FIRST: (lambda call: call.plain) if split else (lambda call: call.responses),
        TOOL: lambda call: call.tool if split else (),
        STOP: lambda call: call.stops,
    }
    worst = {key: found for key, times in kinds.items() if (found := slowest(map(times, measured)))}
    needed = calls_needed(pass_rate)
    groups, omitted = _groups(measured)
    gates = {gate: _forecast(results, index) for index, gate in enumerate(GATES)}
    return Calibration(
        calls=len(measured),
        pass_rate=pass_rate,
        calls_needed=needed,
        enough_calls=all(len(each) >= needed for each in worst.values()),
        times=_times(measured, groups, new),
        candidates={key: _candidates(key, each, base, new) for key, each in worst.items()},
        gates=gates,
        not_healthy=sum(count for result, count in results.items() if not result.healthy),
        notes=[*_shortages(measured, worst, pass_rate), *_silences(gates), *_caveats(calls, measured), *omitted],
        based_on=base.path,
        policy=to_toml(new),
    )


def estimate(calls: Sequence[Sequence[float]], ranked: Sequence[float], percent: int) -> Percentile:
    """A percentile of all the calls' times, with Woodruff's interval. `ranked` has them all, and each list is in order.

    A call's turns are slow or fast together, so they count for only as many independent ones as their spread
    between calls shows.
    """
    value, share = at_percent(ranked, percent), percent / 100
    # Few times lie in the tail, so the figure from there is noisy. The one from the upper quartile steadies it.
    worth = min(_worth(calls, ranked, each) for each in {percent, min(percent, 75)})
    least, most = wilson(round(share * worth), worth, CONFIDENCE)
    low = at_percent(ranked, least * 100) if min(worth, len(calls)) >= calls_needed(1 - share) else None
    high = at_percent(ranked, most * 100) if min(worth, len(calls)) >= calls_needed(share) else None
    return Percentile(percent, value, low and min(low, value), high and max(high, value))


def _worth(calls: Sequence[Sequence[float]], ranked: Sequence[float], percent: int) -> int:
    """How many independent times would place this percentile as well."""
    value = at_percent(ranked, percent)
    below = bisect_right(ranked, value) / len(ranked)
    spread = sum((bisect_right(times, value) - below * len(times)) ** 2 for times in calls)
    few = len(calls) / max(len(calls) - 4, 1)  # widens the interval about as Student's t would
    variance = spread / len(ranked) ** 2 * few
    return max(int(min(below * (1 - below) / variance, len(ranked))), 1) if variance > 1e-12 else len(calls)


def _groups(calls: Sequence[Measured]) -> tuple[dict[str, list[Measured]], list[str]]:
    labels: dict[str, dict[str, list[Measured]]] = defaultdict(lambda: defaultdict(list))
    for call in calls:
        for name, value in call.summary.profile.labels.tags:
            labels[name][value].append(call)
    groups: dict[str, list[Measured]] = {}
    notes = []
    for name, values in [("workflow", by_workflow(calls)), *sorted(labels.items())]:
        shared = [value for value in values if len(values[value]) > 1]
        largest = sorted(shared, key=lambda value: (-len(values[value]), value))[:MAX_GROUPS]
        groups |= {f"{name}={value}": values[value] for value in sorted(largest)}
        if rare := len(values) - len(largest):
            notes.append(f"The tables leave out {plural(rare, 'rare value')} of {name}.")
    return groups, notes


def _times(calls: list[Measured], groups: dict[str, list[Measured]], new: Settings) -> dict[str, list[Row]]:
    misses = {call.summary.id: call.misses(new.policy_for(call.summary.workflow)) for call in calls}

    def rows(times: _Times, limit: int) -> Iterator[Row | None]:
        for name, members in {"all": calls, **groups}.items():
            yield _row(name, list(map(times, members)), sum(misses[call.summary.id][limit] for call in members))

    responses, stops = list(rows(lambda call: call.responses, 0)), rows(lambda call: call.stops, 1)
    if any(call.tool for call in calls):
        responses[1:1] = [
            _row("turns with a tool", [call.tool for call in calls], None),
            _row("turns without", [call.plain for call in calls if call.events], None),
        ]
    return {"response_ms": [*filter(None, responses)], "stop_ms": [*filter(None, stops)]}


def _row(name: str, calls: list[Sequence[float]], over: int | None) -> Row | None:
    calls = [times for times in calls if times]
    if not (ranked := sorted(chain.from_iterable(calls))):
        return None
    return Row(name, len(calls), len(ranked), [estimate(calls, ranked, each) for each in PERCENTS], over)


def _candidates(key: str, worst: list[float], old: Settings, new: Settings) -> list[Candidate]:
    now = getattr(old.policy, key)
    named = {"now": old.policy.max_first_response_ms if now is None else now, "suggested": getattr(new.policy, key)}
    found = []
    for limit in sorted({*named.values(), *(round_limit(key, worst, rate) for rate in _CANDIDATE_RATES)}):
        over = len(worst) - bisect_right(worst, limit)
        roles = [role for role, value in named.items() if value == limit]
        found.append(Candidate(limit, over, len(worst), wilson(over, len(worst), CONFIDENCE), roles))
    return found


def _forecast(results: Counter[Result], gate: int) -> GateForecast:
    statuses, reasons = Counter[str](), Counter[str]()
    for result, count in results.items():
        status, reason = result.gates[gate]
        statuses[status] += count
        if status == "fail":
            reasons[reason or status] += count
    judged = statuses.total() - statuses["skipped"]
    return GateForecast(judged, statuses["fail"], statuses["unknown"], dict(reasons.most_common()))


def _shortages(calls: Sequence[Measured], worst: dict[str, list[float]], pass_rate: float) -> Iterator[str]:
    needed = calls_needed(pass_rate)
    for key in (FIRST, TOOL, STOP):
        if key not in worst and key != TOOL:
            yield f"No call has a time for {key}, so it is left as it was."
        elif key in worst and len(worst[key]) < needed:
            yield (
                f"Too few calls for {key}: {len(worst[key]):,} of the {needed:,} that it takes to show "
                f"{percent(pass_rate)}. Treat it as a first guess."
            )
    groups = by_workflow(calls)
    for noun, has in (("response", lambda call: call.responses), ("stop", lambda call: call.stops)):
        few = [name for name, members in sorted(groups.items()) if 0 < len(slowest(map(has, members))) < needed]
        if few and len(groups) > 1:
            names = ", ".join(few[:MAX_GROUPS]) + ", ..." * (len(few) > MAX_GROUPS)
            yield f"Too few calls (under {needed:,}) for a new {noun} limit of their own: {names}."


def _silences(gates: dict[Gate, GateForecast]) -> Iterator[str]:
    if count := sum(gates["turn_timing"].reasons.get(reason, 0) for reason in ("dead_air", "no_response")):
        yield (
            f"No response limit helps the {plural(count)} with dead_air or no_response. Those go by max_silence_ms, "
            "which is left as it was."
        )


def _caveats(calls: Calls, measured: Sequence[Measured]) -> Iterator[str]:
    yield from (f"The evidence is incomplete: {gap}." for gap in calls.gaps[:MAX_GROUPS])
    if calls.unfinished:
        yield f"Left out: {plural(len(calls.unfinished))} that started and left no receipt."
    if bare := sum(call.events is None for call in measured):
        yield (
            f"The source has only the receipt of {plural(bare)}. Their turns all count as turns without a tool, and a "
            "receipt names only a gate's first failure, so more of them may fail than is predicted here."
        )
    if cut := sum(call.events is None and not call.summary.details.whole for call in measured):
        yield f"The list of times is cut short in {plural(cut, 'receipt')}, so the limits may be too low."
