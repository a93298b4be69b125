"""Did the call connect, and to someone the policy accepts?"""

from typing import NamedTuple

from ..events import TERMINAL, AnsweredBy, CallStatus, Event
from ..policy import Policy
from ..receipt import GateResult


class Reach(NamedTuple):
    findings: list[GateResult]
    connected_at: float | None
    terminal_status: CallStatus | None
    answered_by: AnsweredBy | None


def judge(events: list[Event], transferred: bool, policy: Policy) -> Reach:
    """`events` are the call's `call.status` and `call.answered`."""
    connected_at = ended_at = answered_at = None
    terminal: CallStatus | None = None
    answered_by: AnsweredBy | None = None
    waiting = False
    for event in events:
        status, who = event.get("status"), event.get("answered_by")
        if who and (who != "unknown" or answered_by is None):
            answered_by, answered_at = who, event["t_ms"]
        if status in TERMINAL:
            if terminal is None:
                terminal, ended_at = status, event["t_ms"]
        elif status == "in-progress":
            if connected_at is None:
                connected_at = event["t_ms"]
        elif status:
            waiting = True

    findings = []
    if terminal and terminal != "completed" and (terminal != "failed" or connected_at is None):
        findings.append(GateResult("fail", terminal.replace("-", "_"), ended_at))
    if answered_by and answered_by not in policy.accept_answered_by:
        findings.append(GateResult("fail", answered_by, answered_at))
    if connected_at is None:
        stuck = waiting and not terminal and not transferred
        findings.append(GateResult("fail", "not_connected") if stuck else GateResult("unknown", "no_connect_event"))
    elif answered_by is None and "unknown" not in policy.accept_answered_by:
        findings.append(GateResult("unknown", "no_answered_by"))
    return Reach(findings, connected_at, terminal, answered_by)
