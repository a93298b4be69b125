"""How a runtime's tools answer the model. Each integration supplies its own convention, so none is imported here."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from ..tracing.wrapping import Function
from .errors import AlreadyApplied, EffectError

Protect = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Given a function that sends the request, sends it or not, as the ledger says, and gives the result."""


class Convention:
    """That of a plain function: the result is returned, and a refusal is raised."""

    async def run(
        self, protect: Protect, context: Any, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """One use of an async tool. `context` is the runtime's context object among its arguments, or None."""
        try:
            return await protect(lambda: function(*args, **kwargs))
        except EffectError as error:
            return self.refuse(error, context)

    def refuse(self, error: EffectError, context: Any) -> Any:
        """Raise or return what tells the model that nothing was sent.

        Always raise when `context` is None: the function may lie below the tool, which would take a value for success.
        """
        raise error


class _NotImported(Convention):
    """Pipecat takes results through a callback, so a handler's return value says nothing about its effect."""

    async def run(self, *details: Any) -> Any:
        raise EffectError("Nothing was sent: a Pipecat handler needs `import otel_callreceipt.integrations.pipecat`")


PLAIN = Convention()
conventions: dict[str, Convention] = {"pipecat": _NotImported()}
"""For functions that are given a runtime's context object, by that runtime's top-level module."""
ambient: ContextVar[Convention] = ContextVar("callreceipt_convention", default=PLAIN)
"""For all other functions. An integration sets it where it makes its call current."""


def for_model(error: EffectError) -> dict[str, Any]:
    """A refusal as a tool's result. It can hold an earlier result, so it must never be logged."""
    told = {"sent": error.sent, "message": str(error)}
    if isinstance(error, AlreadyApplied) and error.result is not None:
        told["earlier_result"] = error.result
    return told
