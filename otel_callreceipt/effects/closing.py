"""When a call closes: wait for its running attempts, and reconcile the unresolved ones."""

import asyncio
import logging
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ..tracing.call import Call
from ..tracing.processor import SCOPE
from .declaration import Operation
from .decorator import declared
from .drivers import Awaiting
from .entry import Entry
from .errors import LedgerError
from .ledger import Ledger
from .lookup import Lookup
from .witness import Witness

log = logging.getLogger(SCOPE)


async def settle_call(ledger: Ledger, call: Call, seconds: float) -> None:
    """Covers what any process did in this call, so the receipt cannot pass over another's unknown effect."""
    if call.effects is None and not ledger.shared and not declared:
        return
    closing = _Closing(ledger, call, seconds)
    try:
        async with asyncio.timeout(seconds):
            await closing.run()
    except TimeoutError:
        log.error("Call %s closed before all its side effects were settled", call.id)
    except LedgerError as error:
        log.error("Call %s closed without the ledger: %s", call.id, error)
    finally:
        if closing.incomplete:
            call.missing("tool_effect")


async def _one_turn_of(loop: asyncio.AbstractEventLoop) -> None:
    turned: Future[None] = Future()
    with suppress(RuntimeError):  # it has just closed
        loop.call_soon_threadsafe(turned.set_result, None)
        await asyncio.wait([asyncio.wrap_future(turned)], timeout=0.25)


class _Closing:
    def __init__(self, ledger: Ledger, call: Call, seconds: float) -> None:
        self._ledger, self._call, self._deadline = ledger, call, time.monotonic() + seconds
        self._witness = Witness.of(call)
        self._driver = Awaiting(ledger, call.home)
        self._lookup = Lookup(ledger, self._driver, self._witness)
        self._has_read = False
        self._held_up = bool(self._witness.inherited)  # by an effect of another call that is still unknown

    @property
    def incomplete(self) -> bool:
        """Whether the call may have an effect that its evidence does not show, such as one that is yet to be sent."""
        return bool(self._witness.requests) or self._held_up or (self._ledger.shared and not self._has_read)

    async def run(self) -> None:
        asked: dict[tuple[str, int], asyncio.Task[None]] = {}
        pause = 0.005
        if (home := self._call.home) and home.is_running():  # a tool's task may have been made and not yet begun
            await _one_turn_of(home)
        try:
            while True:
                busy = bool(self._witness.requests) or not all(task.done() for task in asked.values())
                for entry in await self._driver.ledger(self._read):
                    if self._ledger.is_running(entry):
                        busy = True
                    elif (
                        entry.state != "rejected"
                        and not entry.confirmed
                        and (entry.operation_id, entry.attempt) not in asked
                    ):
                        asked[entry.operation_id, entry.attempt] = asyncio.create_task(self._reconcile(entry))
                        busy = True
                if not busy:
                    return
                await asyncio.sleep(pause)
                pause = min(pause * 2, 0.1)
        finally:
            for task in asked.values():
                task.cancel()
            await asyncio.gather(*asked.values(), return_exceptions=True)

    def _read(self) -> list[Entry]:
        store = self._ledger.store
        entries = store.of_call(self._call.id)
        taken_over = self._witness.unsettled - {entry.intent for entry in entries}
        for entry in filter(None, (*entries, *map(store.get, taken_over))):
            self._witness.read(entry)
        self._has_read = True
        inherited = filter(None, map(store.get, list(self._witness.inherited)))
        self._held_up = any(entry.unsettled and entry.call != self._call.id for entry in inherited)
        return entries

    async def _reconcile(self, entry: Entry) -> None:
        live = self._ledger.live.get(entry.operation_id)
        declaration = live.declaration if live else declared.get(entry.tool)
        if declaration is None:
            return
        operation = live.operation if live else Operation(entry.operation_id, entry.action)
        answer = await self._lookup.ask(entry, declaration, operation)
        wait = self._lookup.seconds_until_proof(entry, declaration)
        if answer.finding == "too_early" and wait < self._deadline - time.monotonic():
            await self._ledger.clock.sleep(max(wait, 0) + 0.01)
            answer = await self._lookup.ask(entry, declaration, operation)
        if answer.finding == "absent" and entry.state == "done":
            if await self._driver.ledger(partial(self._ledger.store.touched_since, entry)):
                return  # it may have been undone on purpose
        elif answer.finding not in ("in_place", "absent"):
            return
        await self._lookup.record(entry, answer, declaration, operation)
