"""What calibration needs to know of each call, and the policy that it starts from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from ...core.evaluate import judge
from ...core.events import Gate
from ...core.policy import Policy
from ...core.receipt import GateResult
from ...core.settings import Settings
from ..calls import Calls
from ..summary import CallSummary

FIRST, TOOL, STOP = "max_first_response_ms", "max_tool_response_ms", "max_interrupt_stop_ms"
OVER_A_LIMIT = ("slow", "slow_stop", "cut_in")


@dataclass(slots=True)
class Measured:
    summary: CallSummary
    plain: Sequence[float]  # response times; all of them, if `events` is None
    stops: Sequence[float]
    tool: Sequence[float] = field(default_factory=tuple)  # response times of turns in which a tool started
    events: bytes | None = None  # packed. None: the source has only the receipt

    @property
    def responses(self) -> list[float]:
        return [*self.plain, *self.tool]

    def under(self, policy: Policy) -> tuple[dict[Gate, GateResult], bool]:
        """The call's gates under `policy`, and whether it is healthy."""
        if self.events is not None:
            receipt = judge(msgspec.msgpack.decode(self.events), policy)
            return dict(receipt.gates), receipt.healthy
        gates = self.summary.gates
        gates["turn_timing"] = _again(gates["turn_timing"], "slow", self.plain, policy.max_first_response_ms)
        gates["interruption"] = _again(gates["interruption"], "slow_stop", self.stops, policy.max_interrupt_stop_ms)
        counted = [result.status for gate, result in gates.items() if gate not in policy.advisory]
        return gates, {*counted, self.summary.profile.statuses[-1]} <= {"pass", "skipped"}


def _again(recorded: GateResult, reason: str, times: Sequence[float], limit: float) -> GateResult:
    if max(times, default=0) > limit:
        return GateResult("fail", reason)
    return GateResult("pass") if times and recorded.reason in OVER_A_LIMIT else recorded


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
    found = {call.id: Measured(call, call.response_ms, call.stop_ms) for call in calls.summaries}
    probes: dict[str | None, Policy] = {}
    for call, stream in calls.streams(calls.summaries):
        if call.workflow not in probes:  # each sample carries its limit, so a limit of 1 marks a tool turn
            probes[call.workflow] = base.policy_for(call.workflow).model_copy(update={FIRST: 0, TOOL: 1})
        receipt = judge(stream.events, probes[call.workflow])
        plain, tool = ([each.value_ms for each in receipt.responses if each.limit_ms == mark] for mark in (0, 1))
        found[call.id] = Measured(call, plain, receipt.interrupt_stop_ms, tool, msgspec.msgpack.encode(stream.events))
    return list(found.values())


def slowest(times: Iterable[Sequence[float]]) -> list[float]:
    """Each call's longest time, in rising order. A limit fails a call by this alone."""
    return sorted(max(each) for each in times if each)
