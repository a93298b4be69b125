"""What the ledger knows of one intent, and every way in which that can change. Pure: no clock, no store."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..core.events import Response

State = Literal["running", "unknown", "done", "rejected"]
Note = tuple[str, int, dict[str, Any]]  # an event: the pseudonym of its call, its time in ns, and its fields
MAX_NOTES = 64


class Outcome(NamedTuple):
    """How an attempt ended."""

    response: Response
    receipt: bool = False
    replayable: bool = False  # an "ok" that is not is treated as unknown


@dataclass(frozen=True)
class Entry:
    """Times are seconds on the ledger's clock. Identifying fields are keyed hashes."""

    intent: str  # the scope, the tool and the key arguments
    scope: str
    tool: str
    action: str
    destination: str
    generation: int
    operation_id: str
    call: str = ""  # that made the latest attempt; empty outside a call
    arguments: str = ""  # all of them, not only the key; empty if attempts with different ones may have landed
    state: State = "rejected"
    attempt: int = 0
    doubt: bool = False  # while running: an earlier attempt is unknown
    suspect: bool = False  # resent when it may have been undone, so the destination may answer from memory
    confirmed: bool = False  # the destination gave a reference, or `reconcile` found it
    unreferenced: bool = False  # the latest attempt said that it worked, and gave no reference
    result: str | None = None  # JSON
    delivered: bool = False  # the result reached a caller, or one is still waiting for it
    sent: float = 0  # the earliest attempt that may have been applied
    ended: float = 0  # of the latest attempt; while running, of its lease
    touched: float = 0  # when an unrejected attempt last may have changed the destination
    touched_before: float = 0  # the same, before this operation
    notes: tuple[Note, ...] = ()  # evidence, which any process in the same call can copy
    version: int = 0

    def but(self, **changes: Any) -> "Entry":
        """`dataclasses.replace`, ten times faster. Each request makes six of these while its caller waits."""
        copy = object.__new__(Entry)
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    @property
    def unsettled(self) -> bool:
        return self.state in ("running", "unknown")

    @property
    def blocks(self) -> bool:
        """Whether a reworded request has to look at this one first."""
        return self.unsettled or (self.state == "done" and not self.delivered)

    def noted(self, note: Note | None) -> "Entry":
        if note is None or note in self.notes:
            return self
        return self.but(notes=(*self.notes, note)[-MAX_NOTES:])

    def renewed_as(self, operation_id: str) -> "Entry":
        """The next generation of a done operation: the same intent, meant again."""
        notes = tuple(note for note in self.notes if note[2]["operation_id"] == self.operation_id)
        return self.but(
            generation=self.generation + 1, operation_id=operation_id, state="rejected", attempt=0,
            confirmed=False, result=None, touched_before=self.touched, notes=notes,
        )  # fmt: skip

    def claimed(self, call: str, arguments: str, now: float, lease_end: float) -> "Entry":
        doubt = self.unsettled
        return self.but(
            call=call, arguments="" if doubt and arguments != self.arguments else arguments, state="running",
            attempt=self.attempt + 1, doubt=doubt, suspect=doubt and self.suspect, unreferenced=False, delivered=True,
            sent=self.sent if doubt else now, touched=now, ended=lease_end,
        )  # fmt: skip

    def returned(self, attempt: int, outcome: Outcome, result: str | None, now: float, order: float) -> "Entry":
        """An attempt of this operation has ended, perhaps after its lease ran out and others acted."""
        latest = attempt == self.attempt and self.state == "running"
        if outcome.replayable:
            if self.state == "done":
                return self
            delivered = self.delivered if self.state == "running" else True
            return self.but(
                state="done", confirmed=outcome.receipt, result=result, delivered=delivered, ended=now, touched=order
            )
        if outcome.response == "rejected":  # settles only its own attempt
            if not latest:
                return self
            if self.doubt:
                return self.but(state="unknown", delivered=False, ended=now)
            return self.but(state="rejected", ended=now, touched=self.touched_before)
        if self.state == "done":
            return self
        if self.state == "running" and not latest:
            return self.but(doubt=True)
        unreferenced = outcome.response == "ok"
        return self.but(state="unknown", unreferenced=unreferenced, delivered=False, ended=now, touched=order)

    def found(self, result: str | None) -> "Entry":
        """The destination has it."""
        delivered = self.delivered and self.state == "done"
        return self.but(state="done", confirmed=True, result=result, delivered=delivered)

    def proved_absent(self) -> "Entry":
        return self.but(state="rejected", confirmed=False, result=None, touched=self.touched_before)
