"""What the integrations for hand-written bridges share: watching a socket, and owning or borrowing a call."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from types import TracebackType
from typing import Any, Self, TypedDict
from weakref import WeakSet

import msgspec
from pydantic import BaseModel

from .. import runtime
from ..core.policy import Policy
from ..tracing.call import Call, active, assigned
from .audio import CallerAudio, load_model
from .borrowing import borrow
from .guard import Guard

phone_lines: dict[Call, CallerAudio] = {}
"""The calls whose audio edges come from the phone's side, so that no other source adds its own."""

without_model: WeakSet[Call] = WeakSet()
"""The calls whose connection to the model broke, and has not been replaced."""

load_model()  # now, and not on the event loop during the first call


class Options(TypedDict, total=False):
    """As for `call()`."""

    workflow: str | None
    policy: Policy | runtime.Path | None
    tags: Mapping[str, str] | None


def read_message(message: object) -> dict[str, Any]:
    """The JSON object in a websocket message of any supported library. Empty for anything else."""
    if isinstance(message, BaseModel):
        return message.model_dump()
    if isinstance(message, dict):
        if not str(message.get("type")).startswith("websocket."):  # else it is ASGI's envelope
            return message
        message = message.get("text") or message.get("bytes")
    body = getattr(message, "data", message)
    try:
        value = msgspec.json.decode(body) if isinstance(body, str | bytes) else None
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {}


def message_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """What a send method was given, under whichever name its library has for it."""
    return args[0] if args else next((kwargs[name] for name in ("message", "data", "event") if name in kwargs), None)


def methods_of(socket: object) -> tuple[str, str]:
    """The names of the two methods through which all of a socket's text passes, in and out."""
    incoming = [name for name in ("recv_bytes", "recv", "receive") if hasattr(socket, name)]
    outgoing = [name for name in ("send_str", "send") if hasattr(socket, name)]
    if not (incoming and outgoing):
        raise TypeError(f"attach() needs an async websocket, and was given {type(socket).__name__}")
    return incoming[0], outgoing[0]


class Attachment:
    """An `async with` block during which a call is current and a connection is watched."""

    call: Call

    def __init__(self, call_id: str | None, options: Options) -> None:
        self._call_id, self._options = call_id, options
        self._undo = AsyncExitStack()

    async def _attach(self) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        await self._attach()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._undo.__aexit__(kind, error, traceback)

    async def _enter_call(self, call_id: str | None) -> None:
        """Borrow the open call with this id, or the current one if there is no id. Else start one, and own it."""
        if opened := borrow(call_id):
            self.call = opened
            self._undo.enter_context(assigned(active, opened))
        else:
            self.call = await self._undo.enter_async_context(runtime.call(call_id or "", **self._options))
        self._guard = Guard(self.call)

    def _at_the_end(self, flush: Callable[[], None]) -> None:
        """Edges are held back for a moment, so they are flushed when the block ends or the call does."""
        self._undo.callback(flush)
        self.call.before_closing.append(flush)

    def _now(self) -> float:
        return self.call.hub.clock.monotonic()

    def _replace(self, target: object, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Put a method on one object until the block ends, and give the original.

        The application keeps its own object, so no reference to it can go around the integration.
        """
        original: Callable[..., Any] = getattr(target, name)
        if name in vars(target):
            self._undo.callback(setattr, target, name, original)
        else:
            self._undo.callback(delattr, target, name)
        setattr(target, name, method)
        return original
