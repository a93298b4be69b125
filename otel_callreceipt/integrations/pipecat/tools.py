"""Pipecat's tools answer through `params.result_callback`, and their return value is ignored."""

import asyncio
import copy
import inspect
from typing import Any

from pipecat.frames.frames import ErrorFrame, Frame, FunctionCallResultFrame
from pipecat.processors.frame_processor import FrameProcessor

from ...effects.conventions import Convention, Protect, conventions, for_model
from ...effects.errors import EffectError
from ...tracing.wrapping import Function

LATE_RESULT_SECONDS = 10


class NoResult(TimeoutError):
    """The handler returned, and its callback was never called."""


class _Exchange:
    """One use of a handler. Its result goes on to the model at once, and is kept for the ledger."""

    def __init__(self, params: Any) -> None:
        self._params = params
        self._answered = asyncio.Event()
        self._result: Any = None
        self.sent = self.abandoned = False
        self.later_error: Exception | None = None

    async def send(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.sent = True
        watched = copy.copy(self._params)
        watched.result_callback = self._answer
        try:
            returned = await function(
                *(watched if value is self._params else value for value in args),
                **{name: watched if value is self._params else value for name, value in kwargs.items()},
            )
        except Exception as error:
            if not self._answered.is_set():
                raise
            self.later_error = error  # the result stands
            return self._result
        if returned is not None and not self._answered.is_set():
            return returned  # a function below the handler
        try:
            async with asyncio.timeout(LATE_RESULT_SECONDS):
                await self._answered.wait()
        except TimeoutError:
            raise NoResult from None
        return self._result

    async def _answer(self, result: Any, **options: Any) -> None:
        if getattr(options.get("properties"), "is_final", True) and not self._answered.is_set():
            self._result = result
            self._answered.set()
        if not self.abandoned:
            await self._params.result_callback(result, **options)


class Callbacks(Convention):
    async def run(
        self, protect: Protect, context: Any, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if context is None:
            return await super().run(protect, context, function, args, kwargs)
        exchange = _Exchange(context)
        try:
            result = await protect(lambda: exchange.send(function, args, kwargs))
        except asyncio.CancelledError:
            exchange.abandoned = True
            raise
        except NoResult:
            return None
        except EffectError as error:
            await context.result_callback(for_model(error))
            if inspect.signature(function).return_annotation in (inspect.Signature.empty, None, "None"):
                return None
            raise  # its caller wants a value, and must not take None for one
        if exchange.later_error:
            raise exchange.later_error
        if not exchange.sent:
            await context.result_callback(result)
        return result


CALLBACKS = conventions["pipecat"] = Callbacks()


class Refusals:
    """Where `@effect` lies below a handler, its refusal ends the handler, and Pipecat would tell the model only that
    something failed. Both of these run in the handler's task, one after the other."""

    def __init__(self) -> None:
        self._raised: dict[asyncio.Task[Any] | None, EffectError] = {}

    def note(self, llm: FrameProcessor, frame: ErrorFrame) -> None:
        if isinstance(frame.exception, EffectError):
            self._raised[asyncio.current_task()] = frame.exception

    def explain(self, frame: Frame) -> None:
        error = self._raised.get(asyncio.current_task())
        if error and isinstance(frame, FunctionCallResultFrame) and frame.error and str(error) in frame.error:
            frame.result = for_model(error)


def handler_of(llm: FrameProcessor, name: str) -> object:
    """The function that is registered for a tool, if it can be found."""
    registry = getattr(llm, "_functions", {})
    handler = getattr(registry.get(name) or registry.get(None), "handler", None)
    return getattr(handler, "function", handler)  # a direct function is wrapped
