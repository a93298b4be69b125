"""What calibration needs to know of each call, and the policy that it starts from."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

import msgspec

from ...core.evaluate import judge
from ...core.events import Gate
from ...core.policy import Policy
from ...core.receipt import GateResult, GateStatus
from ...core.settings import Settings
from ...core.stream import Stream
from ..calls import Calls
from ..summary import CallSummary

FIRST, TOOL, STOP = "max_first_response_ms", "max_tool_response_ms", "max_interrupt_stop_ms"
_OVER_A_LIMIT = ("slow", "slow_stop", "cut_in")
_PLAIN_TURN, _TOOL_TURN = inf, sys.float_info.max  # limits that nothing misses, and that tell the two apart


class Result(NamedTuple):
    """What a forecast counts of a receipt."""

    gates: tuple[tuple[GateStatus, str | None], ...]  # status and reason, in the order of GATES
    healthy: bool


_shared = cache(Result)  # there are few, and calls share them


class Measured(msgspec.Struct, gc=False):
    """Times are in rising order."""

    summary: CallSummary
    responses: Sequence[float]
    plain: Sequence[float]  # of turns without a tool; all of them, if `events` is None
    tool: Sequence[float]
    stops: Sequence[float]
    events: bytes | None = None  # packed. None: the source has only the receipt
    in_time: Result | None = None  # under any limits that it meets, with a stop limit of at least `least_stop`
    least_stop: float = 0

    def late(self, first: float, tool: float | None) -> bool:
        return _over(self.plain, first) or _over(self.tool, first if tool is None else tool)

    def misses(self, policy: Policy) -> tuple[bool, bool]:
        """Whether it misses a response limit, and the stop limit."""
        late = self.late(policy.max_first_response_ms, policy.max_tool_response_ms)
        return late, _over(self.stops, policy.max_interrupt_stop_ms)

    def under(self, policy: Policy) -> Result:
        """`policy` may differ only in its limits from the one that the call was measured by."""
        late, talks_on = self.misses(policy)
        if self.in_time and not late and policy.max_interrupt_stop_ms >= self.least_stop:
            return self.in_time
        if self.events is not None:
            receipt = judge(msgspec.msgpack.decode(self.events), policy)
            return _result(receipt.gates, receipt.healthy)
        gates = self.summary.gates
        gates["turn_timing"] = _again(gates["turn_timing"], "slow", self.plain, late)
        gates["interruption"] = _again(gates["interruption"], "slow_stop", self.stops, talks_on)
        counted = [result.status for gate, result in gates.items() if gate not in policy.advisory]
        return _result(gates, {*counted, self.summary.profile.statuses[-1]} <= {"pass", "skipped"})


def _over(times: Sequence[float], limit: float) -> bool:
    return bool(times) and times[-1] > limit


def _result(gates: Mapping[Gate, GateResult], healthy: bool) -> Result:
    return _shared(tuple([result[:2] for result in gates.values()]), healthy)


def _again(recorded: GateResult, reason: str, times: Sequence[float], over: bool) -> GateResult:
    if over:
        return GateResult("fail", reason)
    return GateResult("pass") if times and recorded.reason in _OVER_A_LIMIT else recorded


def starting_point(summaries: Sequence[CallSummary], settings: Settings) -> Settings:
    """The settings' policy if they have one, and otherwise what most calls of each workflow were recorded with."""
    if settings.sections.keys() & {"policy", "workflow"}:
        return settings
    recorded: dict[str, Counter[Policy]] = defaultdict(Counter)
    for profile, count in Counter(call.profile for call in summaries).items():
        recorded[(profile.labels.workflow or "").lower()][profile.policy] += count
    general = recorded.pop("", None) or sum(recorded.values(), Counter[Policy]())
    workflows = {name: policies.most_common(1)[0][0] for name, policies in recorded.items()}
    return Settings(general.most_common(1)[0][0], workflows, path="the policy that the calls were recorded with")


def measure(calls: Calls, base: Settings) -> list[Measured]:
    """Times are taken from the events where there are any, since `base` may pair or accept them differently."""
    found = {
        call.id: _from_events(call, stream, base.policy_for(call.workflow))
        for call, stream in calls.streams(calls.summaries)
    }
    return [found.get(call.id) or _from_receipt(call) for call in calls.summaries]


def _from_receipt(call: CallSummary) -> Measured:
    responses = _rising(call.response_ms)
    return Measured(call, responses, responses, (), _rising(call.stop_ms))


def _from_events(call: CallSummary, stream: Stream, policy: Policy) -> Measured:
    """Judged once, at the lowest stop limit that its receipt meets: the gate also passes at any higher one."""
    stop = max(call.stop_ms, default=0)
    receipt = judge(stream.events, policy.model_copy(update={FIRST: _PLAIN_TURN, TOOL: _TOOL_TURN, STOP: stop}))
    plain, tool = (
        _rising([each.value_ms for each in receipt.responses if each.limit_ms == kind])
        for kind in (_PLAIN_TURN, _TOOL_TURN)
    )
    in_time = None if receipt.gates["interruption"].reason else _result(receipt.gates, receipt.healthy)
    responses, stops = _rising(plain + tool) if tool else plain, _rising(receipt.interrupt_stop_ms)
    return Measured(call, responses, plain, tool, stops, msgspec.msgpack.encode(stream.events), in_time, stop)


def _rising(times: Iterable[float]) -> tuple[float, ...]:
    return tuple(sorted(times))


def slowest(times: Iterable[Sequence[float]]) -> list[float]:
    """Each call's longest time, in rising order. A limit fails a call by this alone."""
    return sorted(each[-1] for each in times if each)
