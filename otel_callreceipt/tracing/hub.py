"""What the calls of one configuration share, and the register that keeps their number bounded."""

import asyncio
import logging
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from typing import TYPE_CHECKING

from .clock import Clock
from .destinations import Destinations
from .keys import Key
from .metrics import Metrics
from .processor import SCOPE
from .recorder import Recorder
from .threads import BackgroundLoop

if TYPE_CHECKING:
    from .call import Call

MAX_OPEN_CALLS = 10_000
MAX_CALL_SECONDS = 24 * 3600
REMEMBERED_CALLS = 10_000
log = logging.getLogger(SCOPE)


class Hub:
    """`settle` brings a closing call's side effects to a known result, given the seconds that it may take."""

    def __init__(
        self,
        key: Key,
        destinations: Destinations,
        clock: Clock,
        close_timeout: float,
        settle: Callable[["Call", float], Awaitable[None]],
        metrics: Metrics | None,
    ) -> None:
        self.key, self.clock, self.close_timeout, self.settle = key, clock, close_timeout, settle
        self.disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        self.on_first_call: Callable[[], None] = lambda: None
        self.on_open: Callable[[Call], None] = lambda call: None
        self._metrics = metrics
        self._destinations = destinations
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()  # every one that might still record
        self._owned: OrderedDict[str, Call | None] = OrderedDict()  # by pseudonym; None once closed
        self._reset()
        self._start()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # guards the register and starting
        self._open: dict[Call, None] = {}  # oldest first
        self._closing: set[Call] = set()
        self._used = False
        self._started: tuple[Recorder, BackgroundLoop] | None = None

    def _start(self) -> tuple[Recorder, BackgroundLoop]:
        with self._lock:
            if self._started is None:
                self._started = Recorder(self._destinations), BackgroundLoop()
                if self._metrics:
                    self._started[0].listeners.append(self._metrics.record)
                self._started[1].submit(self._sweep())
            return self._started

    @property
    def recorder(self) -> Recorder:
        return (self._started or self._start())[0]

    @property
    def loop(self) -> BackgroundLoop:
        return (self._started or self._start())[1]

    def find(self, pseudonym: str) -> tuple[bool, "Call | None"]:
        """Whether this process has lately owned the call, and the call if it has no receipt yet."""
        with self._lock:
            return pseudonym in self._owned, self._owned.get(pseudonym)

    def opened(self, call: "Call") -> None:
        with self._lock:
            if not self._used:
                self._used = True
                self.on_first_call()
            self._calls.add(call)
            self._open[call] = None
            if call.owner:
                self._owned[call.id] = call
                self._owned.move_to_end(call.id)
            self.on_open(call)
            crowded = len(self._open) > MAX_OPEN_CALLS
            oldest = next(iter(self._open))
        if crowded:
            log.error("More than %d calls are open, so the oldest is closed unfinished", MAX_OPEN_CALLS)
            oldest.abandon()

    def closing(self, call: "Call") -> None:
        with self._lock:
            self._open.pop(call, None)
            self._closing.add(call)

    def closed(self, call: "Call") -> None:
        with self._lock:
            self._closing.discard(call)
            if self._owned.get(call.id) is call:
                self._owned[call.id] = None
                self._owned.move_to_end(call.id)
            while len(self._owned) > len(self._open) + len(self._closing) + REMEMBERED_CALLS:
                pseudonym, oldest = self._owned.popitem(last=False)
                if oldest:
                    self._owned[pseudonym] = oldest

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(60)
            self.close_stale_calls()

    def close_stale_calls(self) -> None:
        with self._lock:
            stale = [call for call in self._open if self.clock.monotonic() - call.began > MAX_CALL_SECONDS]
        for call in stale:
            log.error("Call %s has been open for a day, so it is closed unfinished", call.id)
            call.abandon()

    def after_fork(self) -> None:
        """In the child: threads are gone and locks may be held. The parent keeps its calls and its queues."""
        self._reset()
        self._owned = OrderedDict()
        for call in list(self._calls):
            call.after_fork()

    def shutdown(self, timeout: float) -> None:
        """Close every call. Checks get up to two seconds of `timeout`, and exporting gets the rest."""
        if self._started is None:
            return
        recorder, loop = self._started
        deadline = time.monotonic() + timeout
        with self._lock:
            calls = [*self._open, *self._closing]
        for call in calls:
            call.abandon()
        wait([call.finished for call in calls], min(timeout / 2, 2))
        loop.stop()
        for call in calls:
            call.finish()
        recorder.close(max(deadline - time.monotonic(), timeout / 2))
        if self._metrics:
            self._metrics.close(max(deadline - time.monotonic(), 1))
