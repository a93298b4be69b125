"""Keeps a call's evidence in step with the ledger, whichever process wrote there."""

from typing import Any

from ..tracing import attributes as attr
from ..tracing.call import Call, active_turn
from ..tracing.trace import Draft
from .entry import Entry, Note


class Witness:
    """One to a call. The ledger keeps each event with its time, so copies made by several processes are exact
    duplicates and count once. Use it only inside the ledger's jobs, except where said."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.unsettled: set[str] = set()  # intents that this call's evidence shows as running or unknown
        self.requests: set[object] = set()  # under way in this process; safe to change from any thread
        self.inherited: set[str] = set()  # other calls' unknown intents that held up a request; also any thread
        self._seen: set[tuple[int, str, str]] = set()
        self._latest_ns = 0

    @staticmethod
    def of(call: Call) -> "Witness":
        witness: Witness = call.effects or call.attach_effects(Witness(call))
        return witness

    def note(self, fields: dict[str, Any], entry: Entry, ns: int = 0) -> Note:
        """An event at `ns` or now, moved after all that this call and the entry know, whatever other clocks say."""
        after = max([self._latest_ns, *(note[1] for note in entry.notes)])
        return self.call.id, max(ns, after + 1000) if ns else self.call.next_ns(after), fields

    def _is_new(self, note: Note) -> bool:
        call, ns, fields = note
        mark = ns, fields["type"], fields["operation_id"]
        if call != self.call.id or mark in self._seen:
            return False
        self._seen.add(mark)
        self._latest_ns = max(self._latest_ns, ns)
        return True

    def read(self, entry: Entry) -> None:
        """Copy what the entry says of this call."""
        mine = False
        for note in entry.notes:
            mine = mine or note[0] == self.call.id
            if self._is_new(note):
                self.call.trace.mark(note[2]["type"], note[1], note[2], extra=describe(entry, note[2]["operation_id"]))
        if mine and entry.unsettled:
            self.unsettled.add(entry.intent)
        else:
            self.unsettled.discard(entry.intent)

    def begin(self, note: Note, entry: Entry, turn: Draft | None) -> Draft:
        self._is_new(note)
        self.read(entry)
        draft = self.call.trace.begin(f"execute_tool {entry.action}", note[1], note[2], turn)
        if not self.call.owner:
            self.call.trace.announce(draft)
        return draft

    def end(self, draft: Draft, note: Note, error_type: str | None) -> None:
        self._is_new(note)
        self.call.trace.end(draft, note[1], note[2], error_type)

    def replayed(self, entry: Entry) -> None:
        """Safe from any thread."""
        event = {"type": "tool.replayed", "operation_id": entry.operation_id}
        extra = describe(entry, entry.operation_id) | {attr.FIELDS["response"]: "ok"}
        self.call.trace.mark("tool.replayed", self.call.next_ns(), event, active_turn.get(), extra)


def describe(entry: Entry, operation_id: str) -> dict[str, Any]:
    """Span attributes that name an operation."""
    values: dict[str, Any] = {"operation_id": operation_id, "action": entry.action, "destination": entry.destination}
    if operation_id == entry.operation_id:
        values["attempt"] = entry.attempt
    return {attr.FIELDS[name]: value for name, value in values.items()}
