"""`@tool`: a span for each use of a tool that only reads."""

import asyncio
import inspect
from collections.abc import Coroutine
from types import CoroutineType
from typing import Any, Self, overload

from ..core.events import MAX_LABEL, Response
from .call import Call, active, active_turn
from .trace import ids
from .wrapping import F, Function, decorate


def response_to(error: BaseException) -> Response:
    """How an attempt that raised ended. HTTP clients each have their own timeout class, so the name decides."""
    if isinstance(error, asyncio.CancelledError | GeneratorExit):
        return "cancelled"
    return "timeout" if any("Timeout" in kind.__name__ for kind in type(error).__mro__) else "error"


class ToolRun:
    """One use of a read-only tool. As a context manager it ends when its block does."""

    __slots__ = ("_call", "_draft", "_operation_id")

    def __init__(self, call: Call, name: str) -> None:
        self._call = call
        self._operation_id = f"op_{ids.getrandbits(128):032x}"
        event = {"type": "tool.attempted", "operation_id": self._operation_id, "action": name, "read_only": True}
        self._draft = call.trace.begin("execute_tool " + name, call.now_ns(), event, active_turn.get())

    def end(self, response: Response = "ok", error_type: str | None = None) -> None:
        event = {"type": "tool.returned", "operation_id": self._operation_id, "response": response}
        call, draft = self._call, self._draft
        # A generator that its consumer left behind stopped working at its last yield.
        call.trace.end(draft, draft.idle_since or call.now_ns(), event, error_type)
        call.relieve()

    def idle(self, idle: bool) -> None:
        self._draft.idle_since = self._call.now_ns() if idle else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.end()
        else:
            self.end(response_to(error), None if kind is GeneratorExit else type(error).__qualname__)


class _NoRun:
    """Stands in outside a call."""

    def idle(self, idle: bool) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None: ...


def _start(name: str) -> ToolRun | _NoRun:
    call = active.get()
    return ToolRun(call, name) if call else _NoRun()


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, name: str | None = None) -> "_Decorator": ...
def tool(function: Any = None, /, *, name: str | None = None) -> Any:
    """Record each use of a tool that only reads. For one that changes anything, use `effect`.

    Works on sync and async functions, generators and methods. Arguments, results and exception messages are
    never recorded. Outside a call the tool simply runs.
    """
    return _Decorator(name) if function is None else _Decorator(name)(function)


class _Decorator:
    def __init__(self, name: str | None) -> None:
        self._name = name

    def __call__(self, function: F, /) -> F:
        return decorate(function, "tool", lambda plain: _wrap(plain, (self._name or plain.__name__)[:MAX_LABEL]))


def _wrap(function: Function, name: str) -> Function:
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with _start(name):
            return await function(*args, **kwargs)

    def plain(*args: Any, **kwargs: Any) -> Any:
        run = _start(name)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            run.__exit__(type(error), error, None)
            raise
        if type(result) is CoroutineType:  # a sync decorator around an async function: the work is yet to come
            return _finish(run, result)
        run.__exit__(None, None, None)
        return result

    def generator(*args: Any, **kwargs: Any) -> Any:
        with _start(name) as run:
            inner = function(*args, **kwargs)
            step, value = inner.send, None
            while True:
                try:
                    item = step(value)
                except StopIteration as stop:
                    return stop.value
                try:
                    run.idle(True)
                    step, value = inner.send, (yield item)
                except GeneratorExit:
                    inner.close()
                    raise
                except BaseException as error:
                    step, value = inner.throw, error
                run.idle(False)

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with _start(name) as run:
            inner = function(*args, **kwargs)
            step, value = inner.asend, None
            while True:
                try:
                    item = await step(value)
                except StopAsyncIteration:
                    return
                try:
                    run.idle(True)
                    step, value = inner.asend, (yield item)
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step, value = inner.athrow, error
                run.idle(False)

    if inspect.isasyncgenfunction(function):
        return async_generator
    if inspect.isgeneratorfunction(function):
        return generator
    return coroutine if inspect.iscoroutinefunction(function) else plain


async def _finish(run: ToolRun | _NoRun, rest: Coroutine[Any, Any, Any]) -> Any:
    with run:
        return await rest
