"""What `evaluate` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from .events import AnsweredBy, Basis, CallStatus, Gate
from .policy import Policy, Severity

GateStatus = Literal["pass", "fail", "unknown", "skipped"]


class Verdict(StrEnum):
    """The first step that did not hold, or `healthy`."""

    HEALTHY = "healthy"
    UNREACHABLE = "unreachable"
    SLOW_RESPONSE = "slow_response"
    BARGE_IN_FAILED = "barge_in_failed"
    UNCERTAIN_TOOL_EFFECT = "uncertain_tool_effect"
    CALL_FAILED = "call_failed"
    FALSE_COMPLETE = "false_complete"
    INSUFFICIENT_EVIDENCE = "insufficient_evidence"


REASONS: Mapping[str, str] = {
    "busy": "the line was busy",
    "no_answer": "nobody answered",
    "canceled": "the call was canceled before it connected",
    "failed": "the call failed before it connected",
    "not_connected": "the call never got past ringing",
    "human": "a person answered, which the policy does not accept",
    "voicemail": "voicemail answered",
    "ivr": "a phone menu answered",
    "fax": "a fax machine answered",
    "unknown": "nobody could tell who answered, which the policy does not accept",
    "no_answered_by": "the policy needs to know who answered, and nothing says",
    "no_connect_event": "nothing shows that the call connected",
    "slow": "the reply came late",
    "no_response": "the caller's unanswered waits add up",
    "dead_air": "the line was silent while a tool ran",
    "no_caller_speech": "no caller speech was recorded",
    "no_playback": "no agent audio was recorded",
    "missing_speech_start": "a start of caller speech was not recorded",
    "missing_speech_stop": "an end of caller speech was not recorded",
    "missing_playback_start": "a start of agent audio was not recorded",
    "missing_playback_stop": "an end of agent audio was not recorded",
    "slow_stop": "the agent kept talking after an interruption",
    "cut_in": "the agent began talking over the caller",
    "blind_retry": "a side effect was sent while an earlier attempt was unresolved",
    "duplicate": "a side effect was sent again after it had succeeded",
    "contradicted": "the tool reported success but the destination has no record",
    "unreconciled": "a side effect never reached a known result",
    "no_destination_receipt": "the tool reported success without a reference from the destination",
    "missing_attempt": "a tool's result was recorded without its attempt",
    "refuted": "the outcome does not exist outside the conversation",
    "not_verified": "nobody checked the outcome",
    "call_not_ended": "the call has not ended, and its outcome is not checked",
    "check_failed": "the outcome check itself broke",
    "pending": "the outcome will be checked later",
    "not_observed": "the source cannot see this gate, or its evidence was lost",
}
_DROPPED = "the call ended as failed"


class GateResult(NamedTuple):
    """One gate's answer. All but `status` describe the finding behind a `fail` or an `unknown`."""

    status: GateStatus
    reason: str | None = None
    at_ms: float | None = None  # on the events' clock; None when it is about the whole call
    measured_ms: float | None = None
    limit_ms: float | None = None
    turn: int | None = None  # the caller's utterances, counted from 1
    subject: str | None = None  # the action or outcome

    def describe(self) -> str:
        """For example "the reply came late: 2100 ms, limit 1200 ms (turn 3)"."""
        text = REASONS.get(self.reason, self.reason) if self.reason else self.status
        if self[:2] == ("fail", "missing_playback_stop"):
            text = "nothing shows that the agent stopped after an interruption"
        if self.measured_ms is not None and self.limit_ms is not None:
            digits = 0 if self.measured_ms - self.limit_ms >= 1 else 3
            text += f": {self.measured_ms:.{digits}f} ms, limit {self.limit_ms:.10g} ms"
        about = f"turn {self.turn}" if self.turn else self.subject
        return f"{text} ({about})" if about else text


class Sample(NamedTuple):
    """One response time (t1 to t2) or stop time (t3 to t4)."""

    start_ms: float
    value_ms: float
    limit_ms: float
    turn: int | None
    basis: Basis


class Operations(NamedTuple):
    """Counts of side effects. Read-only tools are not among them."""

    total: int = 0
    confirmed: int = 0
    unresolved: int = 0
    replayed: int = 0


@dataclass(frozen=True, slots=True, repr=False)
class Receipt:
    """Five gates and the verdict that follows from them. There is no blended score."""

    verdict: Verdict
    severity: Severity
    gates: Mapping[Gate, GateResult]
    terminal_status: CallStatus | None
    answered_by: AnsweredBy | None
    responses: Sequence[Sample]
    interruptions: Sequence[Sample]
    basis: Basis | None  # the weakest among the samples
    operations: Operations
    revision: int  # the number of events judged
    final: bool  # False while an outcome is pending
    policy: Policy

    @property
    def healthy(self) -> bool:
        return self.verdict is Verdict.HEALTHY

    @property
    def response_ms(self) -> list[float]:
        return [sample.value_ms for sample in self.responses]

    @property
    def interrupt_stop_ms(self) -> list[float]:
        return [sample.value_ms for sample in self.interruptions]

    @property
    def dropped(self) -> bool:
        """Whether the call ended as `failed` after it had connected."""
        return self.terminal_status == "failed" and self.verdict is not Verdict.UNREACHABLE

    @property
    def failures(self) -> list[str]:
        """A sentence for each failure that counts: gates that are not advisory, and the call itself."""
        found = [
            f"{gate}: {result.describe()}"
            for gate, result in self.gates.items()
            if result.status == "fail" and gate not in self.policy.advisory
        ]
        if self.dropped:
            found.append(_DROPPED)
        return found

    @property
    def problems(self) -> list[str]:
        """A sentence for everything that did not hold, advisory and unknown gates included."""
        found = [
            f"{gate}{' (advisory)' * (gate in self.policy.advisory)}: {result.describe()}"
            for gate, result in self.gates.items()
            if result.reason
        ]
        if self.terminal_status is None:
            found.append("the call has no terminal status")
        return [*found, _DROPPED] if self.dropped else found

    def __repr__(self) -> str:  # what a failed `assert receipt.healthy` shows
        return f"<Receipt {'; '.join([self.verdict.value, *self.problems])}>"

    def to_dict(self) -> dict[str, Any]:
        """The form that `callreceipt replay --json` prints."""
        return {
            "verdict": self.verdict.value,
            "severity": self.severity,
            "gates": {gate: {"status": result[0], "reason": result[1]} for gate, result in self.gates.items()},
            "response_ms": self.response_ms,
            "interrupt_stop_ms": self.interrupt_stop_ms,
            "terminal_status": self.terminal_status,
            "answered_by": self.answered_by,
            "basis": self.basis,
            "final": self.final,
        }
