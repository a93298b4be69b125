"""What a request asks for: its names in the ledger, and what the ledger says of it."""

from typing import NamedTuple

from .declaration import Declaration, Operation, Use
from .entry import Entry
from .ledger import Ledger
from .witness import Witness


class View(NamedTuple):
    """The ledger, as one request sees it."""

    own: Entry | None
    rivals: list[Entry]
    stale: bool  # `own`, if it was applied, may since have been undone
    read_ns: int


class Intent:
    """`read` and `is_stale` are ledger jobs."""

    def __init__(self, ledger: Ledger, declaration: Declaration, use: Use, witness: Witness | None) -> None:
        self._ledger, self._declaration, self._use, self._witness = ledger, declaration, use, witness
        self.call = witness.call.id if witness else ""
        self._scope = self.call if use.scope is None else ledger.key.digest("scope", use.scope)
        self.id = ledger.key.digest("intent", self._scope, declaration.tool, use.key)
        self.arguments = ledger.key.digest("arguments", use.everything)

    def now_ns(self) -> int:
        return self._witness.call.next_ns() if self._witness else 0

    def first_entry(self) -> Entry:
        # Generations start from the current retention period, so an id is never used again after its entry expires.
        period = int(self._ledger.now() // self._ledger.retention * self._ledger.retention)
        generation, tool = period * 1_000_000, self._declaration
        identity = self.id, self._scope, tool.tool, tool.action, tool.destination
        return Entry(*identity, generation, self.operation_id(generation))

    def operation_id(self, generation: int) -> str:
        return "op_" + self._ledger.key.digest("operation", self.id, generation)

    def operation(self, entry: Entry) -> Operation:
        """What `reconcile` can be told of an entry, which may be a rival's."""
        live = self._ledger.live.get(entry.operation_id)
        if live and live.operation.arguments is not None:
            return live.operation
        arguments = None
        if entry.intent == self.id and entry.arguments == self.arguments:
            arguments = self._use.arguments
        elif entry.intent == self.id and self._declaration.key_names:
            arguments = {name: self._use.arguments.get(name) for name in self._declaration.key_names}
        return Operation(entry.operation_id, entry.action, arguments, self._use.instance)

    def read(self) -> View:
        ledger, store, read_ns = self._ledger, self._ledger.store, self.now_ns()
        expiry = ledger.now() - ledger.retention

        def kept(entry: Entry | None) -> bool:
            return entry is not None and (
                entry.unsettled or entry.ended >= expiry or not store.expire(expiry, entry.intent)
            )

        own = store.get(self.id)
        own = own if kept(own) else None
        near = store.neighbours(self._declaration.destination, self._scope, self.call, ledger.order())
        ledger.order(max((entry.touched for entry in near), default=0))  # another process's clock may be ahead
        found = (e for e in near if e.tool == self._declaration.tool and e.blocks and e.intent != self.id)
        rivals = sorted(filter(kept, found), key=lambda entry: entry.sent)
        if witness := self._witness:
            others = witness.unsettled - {self.id, *(entry.intent for entry in near)}
            for entry in filter(None, (own, *near, *map(store.get, others))):
                witness.read(entry)
        return View(own, rivals, own is not None and self.is_stale(own), read_ns)

    def is_stale(self, entry: Entry) -> bool:
        """Whether the entry, if it was applied, may since have been undone."""
        ledger, tool, elsewhere = self._ledger, self._declaration, entry.call != self.call
        if entry.state == "done":
            return entry.suspect or elsewhere or not entry.call or ledger.store.touched_since(entry)
        if not tool.dedupes:  # no answer will come from the destination's memory
            return False
        if entry.suspect or entry.sent < ledger.now() - ledger.retention or (elsewhere and tool.reconcile):
            return True
        return any(
            ledger.store.touched_since(entry.but(call=call), by_another_tool=not tool.repeatable)
            for call in {entry.call, self.call}
        )
