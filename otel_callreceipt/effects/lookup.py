"""Asking the destination whether an operation is in place."""

import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from ..tracing import attributes as attr
from ..tracing.call import active_turn, assigned
from ..tracing.processor import SCOPE
from .declaration import Declaration, Operation
from .drivers import Driver
from .entry import Entry
from .ledger import NO_RESULT, Ledger, Live
from .witness import Witness, describe

Finding = Literal["in_place", "absent", "too_early", "cannot_tell"]
log = logging.getLogger(SCOPE)
active_operation: ContextVar[str | None] = ContextVar("callreceipt_operation", default=None)


class Answer(NamedTuple):
    finding: Finding
    result: Any = NO_RESULT


class Lookup:
    def __init__(self, ledger: Ledger, driver: Driver, witness: Witness | None) -> None:
        self._ledger, self._driver, self._witness = ledger, driver, witness

    def seconds_until_proof(self, entry: Entry, declaration: Declaration) -> float:
        """How long until "absent" would prove anything."""
        if declaration.settle is None:
            return float("inf")
        age = self._ledger.now() - entry.ended
        live = self._ledger.live.get(entry.operation_id)
        if live and live.ended is not None:  # a step in the wall clock must not shorten the wait
            age = min(age, self._ledger.clock.monotonic() - live.ended)
        return declaration.settle - age

    async def ask(self, entry: Entry, declaration: Declaration, operation: Operation) -> Answer:
        if declaration.reconcile is None:
            return Answer("cannot_tell")
        provable = self.seconds_until_proof(entry, declaration) <= 0  # judged as the lookup starts
        call = self._witness.call if self._witness else None
        draft = call and call.trace.begin(f"reconcile {entry.action}", call.now_ns(), parent=active_turn.get())
        answer, error_type = Answer("cannot_tell"), None
        try:
            with assigned(active_operation, entry.operation_id):
                found = await self._driver.ask(declaration.reconcile, operation)
            answer = _interpret(found, declaration, provable)
        except BaseException as error:
            error_type = type(error).__qualname__
            if not isinstance(error, Exception):
                raise
            log.warning("reconcile= of %s raised %s, so it cannot tell", entry.action, error_type)
        finally:
            if call and draft:
                draft.extra = describe(entry, entry.operation_id) | {attr.FINDING: answer.finding}
                call.trace.end(draft, call.now_ns(), error_type=error_type)
        return answer

    async def record(
        self, entry: Entry, answer: Answer, declaration: Declaration, operation: Operation
    ) -> Entry | None:
        """Write a conclusive answer. None if the entry changed while the destination was being asked."""

        def job() -> Entry | None:
            applied = answer.finding == "in_place"
            witness = self._witness if self._witness and self._witness.call.id == entry.call else None
            ns = witness.note({}, entry)[1] if witness else None
            settled = self._ledger.conclude(entry, applied, declaration.dump(answer.result), ns)
            if settled and applied:
                earlier = self._ledger.live.get(entry.operation_id)
                self._ledger.remember(Live(declaration, operation, answer.result, earlier.ended if earlier else None))
            if settled and self._witness:
                self._witness.read(settled)
            return settled

        return await self._driver.ledger(job)


def _interpret(found: Any, declaration: Declaration, provable: bool) -> Answer:
    if found is None or found is False:
        return Answer("absent" if provable else "too_early")
    if found is True:  # in place, with no more to say
        returns = declaration.returns
        return Answer("in_place", None if returns is type(None) else True if returns in (bool, Any) else NO_RESULT)
    unfit = not found or isinstance(found, BaseException | Iterator) or declaration.is_rejection(found)
    if unfit or not declaration.has_reference(found):
        raise ValueError("neither a result nor None")
    return Answer("in_place", found)
