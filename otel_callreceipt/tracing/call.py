"""`Call`: what an application tells the library about a live call. Nothing here raises into that call."""

import asyncio
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self, get_args

from ..core.errors import InputError
from ..core.events import GATES, KINDS, TERMINAL, AnsweredBy, Basis, CallStatus, Gate, parse_events
from ..core.receipt import Receipt
from .checks import MAX_WITHIN, Check
from .codec import Fields
from .hub import MAX_CALL_SECONDS
from .lifetime import Blocks, Lifetime
from .processor import SCOPE
from .threads import running_loop
from .trace import Draft, ids

log = logging.getLogger(SCOPE)
active: ContextVar["Call | None"] = ContextVar("callreceipt_call", default=None)
active_turn: ContextVar[Draft | None] = ContextVar("callreceipt_turn", default=None)


def current_call() -> "Call | None":
    """The call in this context, if there is one."""
    return active.get()


@contextmanager
def assigned(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Set a variable for a block that may end in another context, as an abandoned generator's does."""
    previous = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        if variable.get() is value:
            variable.set(previous)


class Call(Lifetime):
    """Made by `call()` and `join()`. Safe to use from any thread or task.

    Every `at` is a `time.monotonic()` value, for an edge that was noticed late. A mark that cannot be recorded
    is logged and leaves its gate `unknown`.
    """

    _outer: "weakref.ref[Call] | None" = None  # weak, or a worker's calls would keep each other for ever
    _until_close = False  # whether `close`, rather than the end of a block, undoes `activate`

    def status(self, status: CallStatus, *, answered_by: AnsweredBy | None = None, at: float | None = None) -> None:
        """The carrier's status. The first terminal one stands, whichever way the call is later closed."""
        self.record("call.status", status=status, answered_by=answered_by, at=at)

    def connected(self, answered_by: AnsweredBy | None = None, *, at: float | None = None) -> None:
        self.status("in-progress", answered_by=answered_by, at=at)

    def interrupted(self, *, at: float | None = None) -> None:
        """The runtime decided that the caller interrupted."""
        self.record("user.interrupted", at=at)

    def transferred(self, answered_by: AnsweredBy | None = None, *, at: float | None = None) -> None:
        """Someone else now has the call. Expects the outcome `transfer`: a person verifies it, a machine refutes it."""
        self.record("call.transferred", at=at)
        self.record("outcome.expected", name="transfer", at=at)
        if answered_by == "human":
            self.record("outcome.verified", name="transfer", at=at)
        elif answered_by in ("voicemail", "ivr", "fax"):
            self.record("outcome.refuted", name="transfer", at=at)
        elif answered_by not in (None, "unknown"):
            log.error("transferred() needs answered_by= to be one of %s", ", ".join(get_args(AnsweredBy)))
            self.record("outcome.unchecked", name="transfer", at=at)

    def no_outcome(self) -> None:
        """Nothing was promised. Ignored once a side effect is confirmed or the call is transferred."""
        self.record("outcome.none")

    def expect(
        self, name: str, verify: Callable[[], Any] | None = None, *, within: float = 2, later: bool = False
    ) -> None:
        """Promise an outcome. `verify` runs after the call ends, until it gives True or `within` seconds pass.

        It may be sync, which runs on a thread of its own, or return an awaitable. An error, or anything but a
        boolean, leaves the outcome unchecked. `later=True` leaves it pending, for another process to settle.
        """
        if not self._record("outcome.expected", None, {"name": name}):
            return
        self._checks.pop(name, None)
        if later:
            self.record("outcome.pending", name=name)
        elif verify is not None:
            if callable(verify) and isinstance(within, int | float) and 0 <= within <= MAX_WITHIN:
                self._add_check(name, Check(verify, within))
            else:
                log.error("expect() needs a function for verify=, and 0 to %d seconds for within=", MAX_WITHIN)
                self.record("outcome.unchecked", name=name)

    def record(self, type: str, *, at: float | None = None, **fields: Any) -> None:
        """Any event, by its type and fields."""
        self._record(type, at, fields)
        self.relieve()

    def missing(self, *gates: Gate) -> None:
        """Say that evidence was lost or cannot be seen, for these gates or else for all."""
        for gate in gates or GATES:
            self.record("evidence.missing", gate=gate)

    def _record(self, kind: str, at: float | None, fields: dict[str, Any]) -> bool:
        try:
            given = {name: value for name, value in fields.items() if value is not None}
            if "t_ms" in given:
                raise InputError("give the time as at=, a time.monotonic() value")
            event = parse_events([{**given, "t_ms": 0, "type": kind}])[0]
            ns = self._time_of(event["type"], at)
        except Exception as error:
            cause = str(error).replace("events[0]", "event") if isinstance(error, InputError) else type(error).__name__
            log.error("An event was not recorded, so its gate is unknown: %s", cause)
            self.missing(*(KINDS[kind].gates if isinstance(kind, str) and kind in KINDS else GATES))
            return False
        if "operation_id" in event:
            event["operation_id"] = self.hub.key.operation_id(event["operation_id"])
        if event.get("status") in TERMINAL or event["type"] == "call.transferred":
            self._hang_up(ns, terminal=event["type"] == "call.status")
        self.trace.add(event, ns, active_turn.get())
        if self._finishing and event["type"] == "tool.attempted":  # no later close would send it, if it never returns
            self.trace.leave(ns)
        return True

    def _time_of(self, kind: str, at: float | None) -> int:
        if at is None:
            return self.now_ns() if kind.startswith(("user.", "assistant.", "call.")) else self.next_ns()
        if not abs(at - self.hub.clock.monotonic()) <= MAX_CALL_SECONDS:
            raise InputError("at= must be a time.monotonic() value from the last day")
        return self.ns_at(at)

    def user_speech(self, *, basis: Basis | None = None, at: float | None = None) -> AbstractContextManager[None]:
        """A context manager around the caller's speech."""
        return self._sounding("user.speech", at, {"basis": basis})

    def playback(
        self, interruptible: bool = True, *, basis: Basis | None = None, at: float | None = None
    ) -> AbstractContextManager[None]:
        """A context manager around audio that the caller can hear. Cancelling the task inside records the stop."""
        return self._sounding("assistant.audio", at, {"basis": basis, "interruptible": bool(interruptible)})

    @contextmanager
    def _sounding(self, party: str, at: float | None, fields: dict[str, Any]) -> Iterator[None]:
        block = object()
        with self._lock:
            self._set_blocks(party, self._blocks_of(party) | {block: fields}, at)
        try:
            yield
        finally:
            with self._lock:
                if (rest := self._blocks_of(party)).pop(block, None):
                    self._set_blocks(party, rest, None)

    def _blocks_of(self, party: str) -> Blocks:
        return dict(self._sounds[party][1]) if party in self._sounds else {}

    def _set_blocks(self, party: str, blocks: Blocks, at: float | None) -> None:
        """Blocks may overlap, as when a reply starts before the cancelled one has unwound. That is one sound, but
        it is split where it becomes or stops being interruptible, or hold music would excuse the reply after it."""
        stop, before = self._sounds.pop(party, ({}, {}))
        start = max(blocks.values(), key=_interruptible, default=None)
        if before and start and _interruptible(start) == any(map(_interruptible, before.values())):
            self._sounds[party] = stop, blocks
            return
        at = self.hub.clock.monotonic() if at is None else at
        if before:
            self._record(party + ".stopped", at, dict(stop))
        if start and self._record(party + ".started", at, start):
            stop = {"type": party + ".stopped"} | ({"basis": start["basis"]} if start["basis"] else {})
            self._sounds[party] = stop, blocks

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Groups the spans inside it. No gate reads it."""
        draft = self.trace.begin("turn", self.now_ns())
        draft.span_id = ids.getrandbits(64)
        try:
            with assigned(active_turn, draft):
                yield
        finally:
            self.trace.end(draft, self.now_ns())

    def activate(self) -> Self:
        """Make this the current call in this context until `close`, and in tasks started from it, without `with`."""
        self._until_close = self._until_close or active.get() is not self
        return self.__enter__()

    def deactivate(self) -> None:
        """Make the earlier call current again in this context. This one stays open."""
        if active.get() is self:
            active.set(self._outer() if self._outer else None)

    def close(self, status: CallStatus = "completed", *, at: float | None = None) -> Receipt | None:
        """End the call without `with`. `status` counts only if no terminal one was given.

        Off an event loop this waits for the receipt. On one it returns at once: `await closed()` gives the receipt.
        """
        self._begin_closing(status, at, None)
        if self._until_close:  # or this thread's next job would make its side effects in this caller's name
            self.deactivate()
        self._wait_if_free()
        return self.receipt

    def _leave(self, error: type[BaseException] | None) -> None:
        self.deactivate()
        self._begin_closing("failed" if error else "completed", None, error.__qualname__ if error else None)

    def __enter__(self) -> Self:
        if (outer := active.get()) is not self:
            self._outer = weakref.ref(outer) if outer else None
        self.home = self.home or running_loop()
        active.set(self)
        return self

    def __exit__(self, error: type[BaseException] | None, value: object, traceback: TracebackType | None) -> None:
        self._leave(error)
        if not _in_a_hurry(error):
            self._wait_if_free()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, error: type[BaseException] | None, value: object, traceback: TracebackType | None
    ) -> None:
        self._leave(error)
        if not _in_a_hurry(error):
            await self.closed()


def _interruptible(start: Fields) -> bool:
    return bool(start.get("interruptible"))


def _in_a_hurry(error: type[BaseException] | None) -> bool:
    return error is not None and issubclass(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt)
