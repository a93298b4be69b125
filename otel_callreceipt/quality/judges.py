"""What a judge is, and a user's function as one."""

import inspect
import os
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, SupportsFloat

from ..core.errors import needs_extra
from .metrics import Metric
from .transcripts import Transcript

Function = Callable[[Transcript, Metric], float | Awaitable[float | None] | None]


class Answer(NamedTuple):
    """A score; or why there is none: `refused`, `invalid`, `too_long`, `no_conversation` or `error`."""

    score: float | None = None
    missing: str | None = None
    reasoning: str | None = None
    cause: str | None = None  # of an error: never a message, which may quote the call


class Judge(NamedTuple):
    name: str
    prompt: str  # all that shapes its answers, beside its name and a metric's rubric
    ask: Callable[[Transcript, Metric], Answer]


def checked(value: object, metric: Metric, reasoning: str | None = None) -> Answer:
    if (
        isinstance(value, SupportsFloat)
        and not isinstance(value, bool)
        and 1 <= (score := float(value)) <= metric.scale
    ):
        return Answer(int(score) if score.is_integer() else score, reasoning=reasoning)
    return Answer(missing="invalid")


@contextmanager
def function_judge(function: Function, name: str | None) -> Iterator[Judge]:
    """Whatever the function returns to be awaited runs on one event loop, so that it can keep a client."""
    with needs_extra("quality", "Transcript quality"):
        from anyio.from_thread import start_blocking_portal

    async def awaited(value: Awaitable[Any]) -> Any:
        return await value

    def ask(transcript: Transcript, metric: Metric) -> Answer:
        try:
            value = function(transcript, metric)
            if inspect.isawaitable(value):
                value = portal.call(awaited, value)
            return Answer(missing="refused") if value is None else checked(value, metric)
        except Exception as error:
            return Answer(missing="error", cause=_cause(error))

    with start_blocking_portal() as portal:
        yield Judge(name or str(getattr(function, "__name__", type(function).__name__)), "", ask)


def _cause(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if frame.filename == __file__:
        return f"{type(error).__name__} in calling judge(transcript, metric)"
    return f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}"
