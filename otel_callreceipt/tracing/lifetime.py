"""A call from its start to its receipt: its clock, and the steps of closing it."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from math import floor
from typing import TYPE_CHECKING, Any, cast

from opentelemetry import trace

from ..core.events import TERMINAL, CallStatus
from ..core.receipt import Receipt
from . import attributes as attr
from .checks import Check, poll
from .codec import Attributes, Fields
from .hub import MAX_CALL_SECONDS, Hub
from .processor import SCOPE
from .threads import running_loop
from .trace import Draft, Trace, new_source

if TYPE_CHECKING:
    from .call import Call

Blocks = dict[object, dict[str, Any]]  # open `with` blocks, each with the fields of its start
log = logging.getLogger(SCOPE)


class Lifetime:
    """The part of `Call` that starts and ends it. With no `labels` it only joins a call that another owns."""

    def __init__(self, hub: Hub, pseudonym: str, labels: Attributes | None) -> None:
        self.hub = hub
        self.id = pseudonym
        """The call's pseudonym. The raw id is not kept."""
        self.owner = labels is not None
        self.receipt: Receipt | None = None
        """Set when the call has closed. Stays None on a joined call, or under `OTEL_SDK_DISABLED`."""
        self.finished: Future[None] = Future()
        self.finished.set_running_or_notify_cancel()
        self.home = running_loop()  # where the application's awaitables run
        self.before_closing: list[Callable[[], None]] = []  # where integrations record what they still hold back
        self.effects: Any = None  # the effects layer's record of this call

        # Times come from the monotonic clock, pinned to the calendar once, so a step in the wall clock moves nothing.
        self._monotonic = hub.clock.monotonic
        self.began = self._monotonic()
        self._began_ns = round(hub.clock.time() * 1e6) * 1000
        self._last_ns = 0

        self._lock = threading.RLock()  # guards all below
        self._sounds: dict[str, tuple[Fields, Blocks]] = {}  # by party: its stop event and its open blocks
        self._checks: dict[str, Check] = {}
        self._ended = self._closing = self._settling = self._finishing = False
        self._error_type: str | None = None

        self.trace = Trace(pseudonym, new_source("live" if self.owner else "join"), self._emit)
        if labels is not None:
            current = trace.get_current_span().get_span_context()
            self.trace.start(self._began_ns, labels, current if current.is_valid else None)
            hub.recorder.hurry()
        hub.opened(cast("Call", self))

    def _emit(self, draft: Draft) -> None:
        if not self.hub.disabled:
            self.hub.recorder.emit(draft)

    def attach_effects(self, record: Any) -> Any:
        """Keep `record` as `effects`, unless another thread was first."""
        with self._lock:
            self.effects = self.effects or record
            return self.effects

    def relieve(self) -> None:
        self.hub.recorder.relieve()

    @property
    def closing(self) -> bool:
        """Whether the call has ended, though its receipt may not be ready."""
        return self._closing

    def ns_at(self, at: float) -> int:
        # Rounds between two nanoseconds, where no reading lies, so float noise cannot turn 1200 ms into 1200.001.
        return self._began_ns + floor((at - self.began) * 1e6 + 0.5005) * 1000

    def now_ns(self) -> int:
        return self.ns_at(self._monotonic())

    def next_ns(self, after: int = 0) -> int:
        """Now, but later than `after` and than the last answer, so that two events are never taken for one."""
        with self._lock:
            self._last_ns = max(self.now_ns(), self._last_ns + 1000, after + 1000)
            return self._last_ns

    def _hang_up(self, ns: int, *, terminal: bool) -> None:
        """Whatever a `with` block says is sounding stops when the call ends."""
        with self._lock:
            self._ended = self._ended or terminal
            while self._sounds:
                self.trace.add(self._sounds.popitem()[1][0], ns)

    async def closed(self) -> Receipt | None:
        """Wait until the call has closed, and give its receipt."""
        if not self.finished.done():
            await asyncio.wrap_future(self.finished)
        return self.receipt

    def abandon(self) -> None:
        """Close with no terminal status, because nobody knows how the call ended. It cannot be healthy."""
        self._begin_closing(None, None, None)

    def _wait_if_free(self) -> None:
        if running_loop() is None:
            wait([self.finished])

    def _begin_closing(self, status: CallStatus | None, at: float | None, error_type: str | None) -> None:
        for hook in iter(self._next_hook, None):
            try:
                hook()
            except Exception as error:
                log.error("Call %s: an integration broke while closing (%s)", self.id, type(error).__name__)
                cast("Call", self).missing()
        with self._lock:
            if self._closing:
                return
            self._closing, self._error_type = True, error_type
            if self.owner and status and not self._ended:
                self._stamp_end(status, at)
        self.hub.closing(cast("Call", self))
        if (not self.owner and not self._checks) or not self._in_background(self._close()):
            self.finish()

    def _next_hook(self) -> Callable[[], None] | None:
        with self._lock:
            return self.before_closing.pop() if self.before_closing else None

    def _stamp_end(self, status: CallStatus, at: float | None) -> None:
        if status not in TERMINAL:
            log.error("close() needs a terminal status, one of %s", ", ".join(sorted(TERMINAL)))
            return
        usable = isinstance(at, int | float) and abs(at - self._monotonic()) <= MAX_CALL_SECONDS
        ns = self.ns_at(at) if at is not None and usable else max(self.now_ns(), self.trace.latest_ns)
        self._hang_up(ns, terminal=True)
        self.trace.add({"type": "call.status", "status": status}, ns)

    def _in_background(self, work: Any) -> bool:
        try:
            self.hub.loop.submit(work)
        except RuntimeError:  # shut down already
            return False
        return True

    async def _close(self) -> None:
        """Settle operations, then check outcomes. One deadline: `close_timeout` plus the longest `within`."""
        began, timeout = asyncio.get_running_loop().time(), self.hub.close_timeout
        try:
            if self.owner:
                self._settling = True
                await self.hub.settle(cast("Call", self), timeout * 0.75)
            while checks := list(self._checks.items()):  # a tool that ends meanwhile may promise more
                async with asyncio.timeout_at(began + timeout + max(check.within for _, check in checks)):
                    await asyncio.gather(*(self._check(*item) for item in checks), return_exceptions=True)
        except TimeoutError:
            log.error("Call %s: an outcome check did not answer in time, so it is unchecked", self.id)
        except Exception as error:
            log.error("Call %s: closing broke (%s), so its effects are unknown", self.id, type(error).__name__)
            self.trace.add({"type": "evidence.missing", "gate": "tool_effect"}, self.next_ns())
        finally:
            self.finish()

    def _add_check(self, name: str, check: Check) -> None:
        with self._lock:
            self._checks[name] = check
            self.home = self.home or running_loop()
            if self._finishing:  # too late for the receipt, but readers judge the call again
                self._in_background(asyncio.wait_for(self._check(name, check), self.hub.close_timeout + check.within))

    async def _check(self, name: str, check: Check) -> None:
        draft = self.trace.begin(f"verify_outcome {name}", self.now_ns(), extra={attr.FIELDS["name"]: name})
        kind, error_type = "outcome.unchecked", "CancelledError"
        try:
            kind, failure = await poll(check, self.hub.clock, self.home)
            error_type = failure or ""
        finally:
            with self._lock:
                current = self._checks.get(name) is check  # else it was promised again, or cut short and recorded
                if current:
                    del self._checks[name]
                event = {"type": kind, "name": name} if current else None
                self.trace.end(draft, self.next_ns(self.trace.latest_ns), event, error_type or None)

    def finish(self) -> None:
        """Stop waiting, and yield the receipt. Checks that have not answered are unchecked."""
        with self._lock:
            if self._finishing:
                return
            self._finishing = True
            while self._checks:
                name = self._checks.popitem()[0]
                self.trace.add({"type": "outcome.unchecked", "name": name}, self.next_ns(self.trace.latest_ns))
            source = self.trace.source
            if self.owner:
                if not self._settling:  # shut down first, so nobody has looked for other processes' effects
                    self.trace.add({"type": "evidence.missing", "gate": "tool_effect"}, self.next_ns())
                self.trace.finish(self.now_ns(), self._error_type)
            else:
                self.trace.leave(self.now_ns())
        if self.owner:
            self.hub.recorder.flushed(source).add_done_callback(lambda done: self._deliver(done.result()))
        else:
            self.hub.recorder.hurry()
            self._deliver(None)

    def _deliver(self, receipt: Receipt | None) -> None:
        self.receipt = receipt
        self.hub.closed(cast("Call", self))
        self.finished.set_result(None)

    def after_fork(self) -> None:
        """In a forked child the call is joined, not owned: only the parent yields its receipt."""
        self._lock = threading.RLock()
        self.owner, self.home, self.effects = False, None, None
        self._sounds, self._checks, self.before_closing = {}, {}, []
        self.trace.after_fork()
        self.finished = Future()
        self.finished.set_running_or_notify_cancel()
        if self._closing:
            self._finishing = True
            self.finished.set_result(None)
