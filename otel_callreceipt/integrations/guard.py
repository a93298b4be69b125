"""Keeps an integration's own errors away from the call that it watches."""

import functools
import inspect
import logging
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, cast

from ..core.events import Gate
from ..tracing.call import Call
from ..tracing.processor import SCOPE

log = logging.getLogger(SCOPE)
F = TypeVar("F", bound=Callable[..., Any])


class Guard:
    """A reusable `with` block, and a decorator for sync or async functions, which then return None on an error.

    The first error leaves `gates`, or else all gates, unknown. It is logged by type and line, never by message,
    which may quote the call. Cancellation passes through. Keep the application's own code outside the block.
    """

    def __init__(self, call: Call, *gates: Gate) -> None:
        self._call, self._gates = call, gates
        self.tripped = False

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> bool:
        if kind is None or not issubclass(kind, Exception):
            return False
        if not self.tripped:
            self.tripped = True
            frame, line = list(traceback.walk_tb(trace))[-1]
            log.error(
                "Evidence of call %s was lost, so it cannot be healthy: %s at %s:%d",
                *(self._call.id, kind.__qualname__, Path(frame.f_code.co_filename).name, line),
            )
            self._call.missing(*self._gates)
        return True

    def __call__(self, function: F) -> F:
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast("F", functools.wraps(function)(awaiting if inspect.iscoroutinefunction(function) else blocking))
