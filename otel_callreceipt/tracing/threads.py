"""Running work off the caller's thread. All threads are daemons, so user code that hangs cannot block exit."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def fulfil(future: Future[T], function: Callable[[], T]) -> None:
    """Run `function` and put its result or exception in `future`, unless that was cancelled first."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def in_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    future: Future[T] = Future()
    context = contextvars.copy_context()
    work = (future, lambda: context.run(function, *args))
    threading.Thread(target=fulfil, args=work, name="callreceipt-work", daemon=True).start()
    return future


def elsewhere(awaitable: Awaitable[T], home: asyncio.AbstractEventLoop | None) -> Future[T]:
    """Await on the application's loop `home`, where its clients live, or on a new loop if that is not free."""

    async def wait() -> T:
        return await awaitable

    if home and home.is_running() and home is not running_loop():
        return asyncio.run_coroutine_threadsafe(wait(), home)
    return in_thread(asyncio.run, wait())


async def ask(function: Callable[..., Any], *args: Any, home: asyncio.AbstractEventLoop | None) -> Any:
    """Call a user's function, sync or async, without blocking this loop, and await whatever it returns."""
    if inspect.iscoroutinefunction(function):
        result = function(*args)
    else:
        result = await _answer_of(in_thread(function, *args))
    while inspect.isawaitable(result):
        result = await (result if home is running_loop() else _answer_of(elsewhere(result, home)))
    return result


async def _answer_of(work: Future[T]) -> T:
    """Await a user's function that runs on another thread. Whatever it raises arrives as an ordinary exception.

    As they are, `SystemExit` would end this loop, `StopIteration` would never arrive, and a cancellation would
    pass for this task's own. Each is replaced by an exception of the same name, since only names are recorded.
    """

    def answer() -> T:
        try:
            return work.result()
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
                raise
            raise type(type(error).__name__, (Exception,), {})() from None

    relay: Future[T] = Future()
    work.add_done_callback(lambda _: fulfil(relay, answer))
    try:
        return await asyncio.wrap_future(relay)
    finally:
        relay.cancel()
        work.cancel()


class BackgroundLoop:
    """The library's own event loop. Calls close on it, so closing outlives the application's tasks and loops."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="callreceipt-closing", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        self._loop.run_forever()
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self._loop.close()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Raises RuntimeError once stopped."""
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            raise

    def stop(self) -> None:
        """Cancel what is still running, and let it clean up."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(2)
