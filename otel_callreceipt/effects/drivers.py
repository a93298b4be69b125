"""The two ways to wait. The state machine is one coroutine; under `Blocking` it never suspends."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from ..tracing.threads import ask, elsewhere, running_loop
from .database import TIMEOUT
from .errors import LedgerError
from .ledger import Ledger

T = TypeVar("T")
PATIENCE = TIMEOUT + 1  # seconds; longer than the store waits, so that its own error comes first


class Driver(Protocol):
    loop: asyncio.AbstractEventLoop | None  # that runs the request

    async def ledger(self, job: Callable[[], T]) -> T:
        """Run a job that uses the store. Once asked for, it runs even if the asker is cancelled or gives up."""

    async def pause(self, seconds: float) -> None: ...

    async def ask(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call a user's function, which may be sync or async."""

    async def finish(self, result: Any) -> Any:
        """The result of the tool, given what calling it returned."""


class NeverRan(TypeError):
    """A function that is not `async def` returned a coroutine."""


class Blocking:
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, ledger: Ledger, home: asyncio.AbstractEventLoop | None) -> None:
        self._ledger, self._home = ledger, home

    async def ledger(self, job: Callable[[], T]) -> T:
        return self._ledger.run(job)

    async def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    async def ask(self, function: Callable[[Any], Any], argument: Any) -> Any:
        result = function(argument)
        while inspect.isawaitable(result):
            result = elsewhere(result, self._home).result(max(self._ledger.wait, 1))
        return result

    async def finish(self, result: Any) -> Any:
        if inspect.isawaitable(result):
            message = "@effect is on a sync function that returned an awaitable; put it directly on the `async def`"
            if inspect.iscoroutine(result):
                result.close()
                raise NeverRan(message)
            raise TypeError(message)
        return result

    @staticmethod
    def run(machine: Coroutine[Any, Any, T]) -> T:
        try:
            machine.send(None)
        except StopIteration as stop:
            result: T = stop.value
            return result
        raise AssertionError("a blocking request suspended")


class Awaiting:
    def __init__(self, ledger: Ledger, home: asyncio.AbstractEventLoop | None) -> None:
        self._ledger, self._home = ledger, home
        self.loop = running_loop()

    async def ledger(self, job: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[T] = loop.create_future()
        self._ledger.submit(job, partial(_hand_over, waiter))
        timer = loop.call_later(PATIENCE, self._give_up, waiter)
        try:
            return await waiter
        finally:
            timer.cancel()

    def _give_up(self, waiter: asyncio.Future[Any]) -> None:
        """Unless the ledger is only busy with earlier requests."""
        if (left := self._ledger.answered_at + PATIENCE - time.monotonic()) <= 0:
            _resolve(waiter, None, LedgerError(f"{self._ledger.store.database.name}: no answer in {PATIENCE} s"))
        elif not waiter.done():
            waiter.get_loop().call_later(left, self._give_up, waiter)

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def ask(self, function: Callable[[Any], Any], argument: Any) -> Any:
        async with asyncio.timeout(max(self._ledger.wait, 1)):
            return await ask(function, argument, home=self._home)

    async def finish(self, result: Any) -> Any:
        return await result


def _hand_over(waiter: asyncio.Future[T], result: T, error: BaseException | None) -> None:
    with suppress(RuntimeError):  # its loop has closed
        waiter.get_loop().call_soon_threadsafe(_resolve, waiter, result, error)


def _resolve(waiter: asyncio.Future[T], result: T, error: BaseException | None) -> None:
    if waiter.done():
        return
    if error is None:
        waiter.set_result(result)
    else:
        waiter.set_exception(error)
