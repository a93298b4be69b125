"""The one pure function from a call's events and a policy to its receipt."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

from . import timeline as timelines
from .errors import InputError
from .events import BASES, TERMINAL, Event, Gate, in_order, parse_events
from .gates import interruption, outcome, reachability, tool_effect, turn_timing
from .policy import SEVERITIES, Policy, Severity
from .receipt import GateResult, Operations, Receipt, Verdict

_PASS, _SKIPPED = GateResult("pass"), GateResult("skipped")
_STEPS: tuple[tuple[Gate | None, Verdict], ...] = (
    ("reachability", Verdict.UNREACHABLE),
    ("turn_timing", Verdict.SLOW_RESPONSE),
    ("interruption", Verdict.BARGE_IN_FAILED),
    ("tool_effect", Verdict.UNCERTAIN_TOOL_EFFECT),
    (None, Verdict.CALL_FAILED),  # the terminal status
    ("outcome", Verdict.FALSE_COMPLETE),
)


def evaluate(events: Iterable[Mapping[str, Any]], policy: Policy | None = None) -> Receipt:
    """Judge one call's events, given in any order. Raises InputError for an event that is not valid."""
    if not isinstance(policy, Policy | None):
        raise InputError(f"policy must be a Policy, not {type(policy).__name__}")
    return judge(parse_events(list(events)), policy or Policy())


class Lanes:
    """Valid events in time order, split by who reads them. Audio after the end is left out."""

    __slots__ = ("count", "missing", "outcomes", "reported", "statuses", "timeline", "tools", "transferred")

    def __init__(self, events: Iterable[Event], policy: Policy) -> None:
        ordered = in_order(events)
        self.count = len(ordered)
        self.statuses: list[Event] = []
        self.reported: list[Event] = []
        self.tools: list[Event] = []
        self.outcomes: list[Event] = []
        self.missing: list[Event] = []
        self.transferred = False
        speech: list[Event] = []
        audio: list[Event] = []
        declarations: list[float] = []
        end = inf
        for event in ordered:
            kind = event["type"]
            if kind == "user.speech.started" or kind == "user.speech.stopped":
                if event["t_ms"] <= end:
                    speech.append(event)
            elif kind == "assistant.audio.started" or kind == "assistant.audio.stopped":
                if event["t_ms"] <= end:
                    audio.append(event)
            elif kind == "call.status" or kind == "call.answered":
                self.statuses.append(event)
                if end == inf and event.get("status") in TERMINAL:
                    end = event["t_ms"]
            elif "operation_id" in event:
                self.tools.append(event)
            elif kind == "user.interrupted":
                if event["t_ms"] <= end:
                    declarations.append(event["t_ms"])
            elif kind == "call.transferred":
                self.transferred, end = True, min(end, event["t_ms"])
            elif kind == "turn.reported":
                self.reported.append(event)
            elif kind == "evidence.missing":
                self.missing.append(event)
            else:
                self.outcomes.append(event)
        ended = end != inf
        if not ended:
            end = ordered[-1]["t_ms"] if ordered else 0
        self.timeline = timelines.build(speech, audio, declarations, end, ended, policy)


def judge(events: Iterable[Event], policy: Policy) -> Receipt:
    """`evaluate` for events that are known to be valid."""
    lanes = Lanes(events, policy)
    reach = reachability.judge(lanes.statuses, lanes.transferred, policy)
    runs = tool_effect.runs(lanes.tools) if lanes.tools else []
    timing, responses = turn_timing.judge(lanes.timeline, lanes.reported, runs, reach.connected_at, policy)
    stopping, interruptions = interruption.judge(lanes.timeline, policy)
    effects, operations = tool_effect.judge(lanes.tools) if lanes.tools else ([], Operations())
    acted = lanes.transferred or operations.confirmed > 0
    outcomes = outcome.judge(lanes.outcomes, acted, reach.terminal_status is not None, policy)

    findings: dict[Gate, tuple[list[GateResult], bool]] = {
        "reachability": (reach.findings, True),
        "turn_timing": (timing, bool(responses)),
        "interruption": (stopping, bool(interruptions)),
        "tool_effect": (effects, operations.total > 0),
        "outcome": (outcomes.findings, outcomes.judged),
    }
    for event in lanes.missing:
        findings[event["gate"]][0].append(GateResult("unknown", "not_observed", event["t_ms"]))
    gates = {
        gate: min(found, key=_rank) if found else _PASS if judged else _SKIPPED
        for gate, (found, judged) in findings.items()
    }
    pending = outcomes.pending
    if gates["reachability"].status == "fail" and "reachability" not in policy.advisory:
        gates["turn_timing"] = gates["interruption"] = gates["outcome"] = _SKIPPED
        responses, interruptions, pending = [], [], False

    verdict, severity = _decide(gates, reach.terminal_status, policy)
    bases = {sample.basis for sample in responses + interruptions}
    basis = max(bases, key=BASES.index) if bases else None
    return Receipt(
        verdict, severity, gates, reach.terminal_status, reach.answered_by,
        responses, interruptions, basis, operations, lanes.count, not pending, policy,
    )  # fmt: skip


def _rank(finding: GateResult) -> tuple[bool, float]:
    """A failure outranks an unknown, and then the earliest wins."""
    return finding.status != "fail", inf if finding.at_ms is None else finding.at_ms


def _decide(gates: Mapping[Gate, GateResult], terminal: str | None, policy: Policy) -> tuple[Verdict, Severity]:
    verdict: Verdict | None = None
    severities: list[Severity] = []
    for gate, on_failure in _STEPS:
        if gate is None:
            counted = gates["reachability"].reason == "failed" and "reachability" not in policy.advisory
            status = "fail" if terminal == "failed" and not counted else "pass" if terminal else "unknown"
        else:
            status = "skipped" if gate in policy.advisory else gates[gate].status
        if status == "fail":
            verdict = verdict or on_failure
            severities.append(policy.severity.get(gate, "error") if gate else "error")
        elif status == "unknown":
            verdict = verdict or Verdict.INSUFFICIENT_EVIDENCE
    if verdict is None:
        return Verdict.HEALTHY, "info"
    return verdict, max(severities, key=SEVERITIES.index, default="warning")
