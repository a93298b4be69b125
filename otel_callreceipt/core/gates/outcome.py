"""Does the outcome exist outside the conversation? A tool's receipt never proves that it does."""

from typing import NamedTuple

from ..events import Event
from ..policy import Policy
from ..receipt import GateResult

_CONCLUSIVE = ("outcome.verified", "outcome.refuted")
_INCONCLUSIVE = {"outcome.pending": "pending", "outcome.unchecked": "check_failed"}


class Outcomes(NamedTuple):
    findings: list[GateResult]
    judged: bool
    pending: bool


def judge(events: list[Event], acted: bool, ended: bool, policy: Policy) -> Outcomes:
    """`acted`: an operation was confirmed or the call was transferred, so `outcome.none` cannot be true."""
    latest: dict[str | None, tuple[str, float | None]] = dict.fromkeys(policy.outcomes, ("outcome.expected", None))
    nothing_promised = False
    for event in events:
        kind, name = event["type"], event.get("name")
        if kind == "outcome.none":
            nothing_promised = not acted
        elif not (kind in _INCONCLUSIVE and name in latest and latest[name][0] in _CONCLUSIVE):
            latest[name] = kind, event["t_ms"]
    if not latest and not nothing_promised:
        latest[None] = "outcome.expected", None

    findings = []
    pending = False
    for name, (kind, time) in latest.items():
        if kind == "outcome.refuted":
            findings.append(GateResult("fail", "refuted", time, subject=name))
        elif kind in _INCONCLUSIVE:
            pending = pending or kind == "outcome.pending"
            findings.append(GateResult("unknown", _INCONCLUSIVE[kind], time, subject=name))
        elif kind == "outcome.expected":
            findings.append(
                GateResult("fail", "not_verified", subject=name)
                if ended
                else GateResult("unknown", "call_not_ended", subject=name)
            )
    return Outcomes(findings, bool(latest), pending)
