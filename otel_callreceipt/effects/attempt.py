"""One send: its durable claim, its lease, and its result."""

import logging
from asyncio import AbstractEventLoop
from collections.abc import Callable
from functools import partial
from typing import Any

from ..tracing.processor import SCOPE
from ..tracing.trace import Draft
from .entry import Entry, Note, Outcome
from .errors import LedgerError
from .ledger import NO_RESULT, Ledger, Live
from .witness import Witness

log = logging.getLogger(SCOPE)


class Attempt:
    """Its methods are ledger jobs."""

    def __init__(self, ledger: Ledger, witness: Witness | None, entry: Entry, live: Live, draft: Draft | None) -> None:
        self.entry = entry
        self._ledger, self._witness, self._live, self._draft = ledger, witness, live, draft

    @classmethod
    def claim(
        cls,
        ledger: Ledger,
        witness: Witness | None,
        before: Entry,
        live: Live,
        arguments: str,
        read_ns: int,
        turn: Draft | None,
        loop: AbstractEventLoop | None,
        *,
        unrivalled: bool = False,
    ) -> "Attempt | None":
        """None if another request changed the entry first. `read_ns` is when this one began to read the ledger:
        stamped there, the attempt precedes any timeout that it could not have known of."""
        entry = before.claimed(
            witness.call.id if witness else "", arguments, ledger.order(), ledger.now() + ledger.lease
        )
        event = {
            "type": "tool.attempted", "operation_id": entry.operation_id, "action": entry.action,
            "destination": entry.destination, "attempt": entry.attempt, "dedupes": live.declaration.dedupes,
        }  # fmt: skip
        note = witness.note(event, entry, read_ns) if witness else None
        written = ledger.write(entry.noted(note), unrivalled=unrivalled)
        if written is None:
            return None
        ledger.hold(written, loop)
        ledger.remember(live)
        return cls(ledger, witness, written, live, witness.begin(note, written, turn) if witness and note else None)

    def end(self, outcome: Outcome, result: Any = NO_RESULT, error_type: str | None = None) -> None:
        """Record, once, how it ended. If the store fails, the write is tried again, and until then the claim stands."""
        if self._live.ended is not None:
            return
        ledger, claim = self._ledger, self.entry
        self._live.ended = ledger.clock.monotonic()
        ledger.leases.pop((claim.operation_id, claim.attempt), None)
        if outcome.replayable:
            self._live.result = result
        stored = self._live.declaration.dump(self._live.result)
        now, order = ledger.now(), ledger.order()

        def ended(note: Note | None, entry: Entry) -> Entry:
            if entry.operation_id != claim.operation_id:
                return entry
            return entry.returned(claim.attempt, outcome, stored, now, order).noted(note)

        if outcome.replayable or outcome.response == "rejected":
            self._write(partial(ended, self._tell(outcome, error_type)))
        else:  # stamped after the write, so that whoever sent without seeing it is stamped before it
            self._write(partial(ended, None))
            if note := self._tell(outcome, error_type):
                self._write(lambda entry: entry.noted(note))

    def _tell(self, outcome: Outcome, error_type: str | None) -> Note | None:
        if not (self._witness and self._draft):
            return None
        claim, response = self.entry, outcome.response
        mine = [n for n in claim.notes if n[0] == claim.call and n[2]["operation_id"] == claim.operation_id]
        if response == "rejected" and claim.doubt and len(mine) == 1:
            response = "error"  # an attempt from an earlier call is still unknown, which this call's events cannot show
        event = {"type": "tool.returned", "operation_id": claim.operation_id, "response": response}
        note = self._witness.note({**event, "receipt": outcome.receipt}, claim)
        self._witness.end(self._draft, note, error_type)
        return note

    def _write(self, change: Callable[[Entry], Entry]) -> None:
        def write() -> None:
            # Lazily: if a power cut loses this, the durable claim remains and becomes unknown, which is safe.
            if entry := self._ledger.update(self.entry, change, lazily=True):
                if entry.operation_id == self.entry.operation_id:
                    self.entry = entry
                if self._witness:
                    self._witness.read(entry)

        try:
            write()
        except LedgerError as error:
            log.error("The result of %s is not in the ledger yet: %s", self.entry.action, error)
            self._ledger.unwritten.append(write)
