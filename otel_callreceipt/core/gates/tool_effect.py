"""Did each side effect reach a known result, without being sent blindly or twice?"""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from ..events import Event
from ..receipt import GateResult, Operations


@dataclass(slots=True)
class _Operation:
    action: str | None = None  # None until an attempt is seen
    dedupes: bool = False
    unreturned: int = 0  # attempts with no return yet
    running: int = 0  # those of them that no reconciliation has overtaken
    unknown: bool = False
    said_ok: bool = False
    confirmed: bool = False


def judge(events: list[Event]) -> tuple[list[GateResult], Operations]:
    """`events` are the call's `tool.*` events."""
    findings = []
    operations: dict[str, _Operation] = {}
    read_only: set[str] = set()
    unknown: defaultdict[str | None, set[str]] = defaultdict(set)  # operation ids by action
    replayed = 0
    for event in events:
        kind, key, time = event["type"], event["operation_id"], event["t_ms"]
        if kind == "tool.replayed":
            replayed += 1
            continue
        if event.get("read_only"):
            read_only.add(key)
            continue
        operation = operations.get(key)
        if operation is None:
            if key in read_only and kind != "tool.attempted":
                continue
            operation = operations[key] = _Operation()

        if kind == "tool.attempted":
            problem = _attempted(operation, event, bool(unknown[event["action"]]))
        elif kind == "tool.returned":
            problem = _returned(operation, event)
        else:
            problem = _reconciled(operation, event["applied"])
        if problem:
            status = "unknown" if problem == "missing_attempt" else "fail"
            findings.append(GateResult(status, problem, time, subject=operation.action))  # type: ignore[arg-type]
        if operation.unknown:
            unknown[operation.action].add(key)
        else:
            unknown[operation.action].discard(key)

    confirmed = unresolved = 0
    for operation in operations.values():
        if operation.confirmed:
            confirmed += 1
        elif operation.running or operation.unknown:
            unresolved += 1
            if operation.action:  # with no attempt, it may have been a read
                findings.append(GateResult("fail", "unreconciled", subject=operation.action))
        elif operation.said_ok:
            unresolved += 1
            findings.append(GateResult("unknown", "no_destination_receipt", subject=operation.action))
    return findings, Operations(len(operations), confirmed, unresolved, replayed)


def _attempted(operation: _Operation, event: Event, another_is_unknown: bool) -> str | None:
    problem = None
    operation.dedupes = event.get("dedupes", False)
    if operation.action is None:
        operation.action = event["action"]
        problem = "blind_retry" if another_is_unknown else None
    elif not operation.dedupes:
        if operation.unknown or (operation.running and not operation.confirmed):
            problem = "blind_retry"
        elif operation.confirmed or operation.said_ok:
            problem = "duplicate"
    operation.unreturned += 1
    operation.running += 1
    return problem


def _returned(operation: _Operation, event: Event) -> str | None:
    problem = None
    if operation.unreturned:
        operation.unreturned -= 1
        operation.running = max(operation.running - 1, 0)
    else:
        problem = "missing_attempt"
    if event["response"] == "ok":
        if operation.said_ok and not operation.dedupes:  # an attempt that was proved absent landed after all
            problem = problem or "duplicate"
        operation.said_ok, operation.unknown = True, False
        operation.confirmed = operation.confirmed or event.get("receipt", False)
    elif event["response"] != "rejected":
        operation.unknown = not operation.confirmed
    return problem


def _reconciled(operation: _Operation, applied: bool) -> str | None:
    contradicted = operation.said_ok and not applied
    operation.running, operation.unknown, operation.confirmed = 0, False, applied
    operation.said_ok = operation.said_ok and applied
    if contradicted:
        return "contradicted"
    return None if operation.action else "missing_attempt"


def runs(events: list[Event]) -> list[tuple[float, float]]:
    """When each attempt, read-only or not, was running: (start, stop) in order of start."""
    result: list[tuple[float, float]] = []
    running: dict[str, list[int]] = {}
    for event in events:
        kind, key = event["type"], event["operation_id"]
        if kind == "tool.attempted":
            running.setdefault(key, []).append(len(result))
            result.append((event["t_ms"], inf))
        elif kind != "tool.replayed":
            for index in running.pop(key, ()):
                result[index] = (result[index][0], event["t_ms"])
    return result
