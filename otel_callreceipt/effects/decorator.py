"""`@effect`: makes a tool that changes something safe to repeat."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..tracing.call import active
from ..tracing.threads import running_loop
from ..tracing.wrapping import F, Function, bind, decorate
from .conventions import Convention, ambient, conventions
from .declaration import Declaration, Operation, Rejects, runtime_of
from .drivers import Awaiting, Blocking
from .errors import EffectError
from .ledger import Ledger
from .lookup import active_operation
from .request import Request

declared: dict[str, Declaration | None] = {}  # by tool; None where several functions share the name
_running: set[asyncio.Task[Any]] = set()  # an event loop keeps only weak references


class Wiring:
    """Set by the runtime, which lies above this layer."""

    ledger: Callable[[], Ledger]


def operation_id() -> str:
    """The id of the operation being sent or reconciled: the same on every attempt, in every process."""
    current = active_operation.get()
    if current is None:
        raise EffectError("operation_id() works only inside a function under @effect, or its reconcile=")
    return current


def effect(
    destination: str,
    *,
    rejects: Rejects,
    receipt: Callable[[Any], object] | None = None,
    reconcile: Callable[[Operation], Any] | None = None,
    settle: float | None = None,
    dedupes: bool = False,
    key: str | Sequence[str] | Function | None = None,
    repeatable: bool = False,
    scope: str | Function | None = None,
    shield: bool = True,
    name: str | None = None,
) -> Callable[[F], F]:
    """Never resend without proof that it is safe, and never report as done what is not.

    destination: The class of destination, such as "calendar". Tools that can undo each other must share it.
    rejects: What proves that nothing was applied: exception types, `()` for none, or a predicate that is given the
        result or the exception. Every other exception means "unknown".
    receipt: Takes the destination's reference from the result. Where it finds none, the result is unknown.
    reconcile: Asks the destination about an `Operation`. Returns what the tool would have if it is in place now
        (True for a tool that returns nothing) and None if it is absent; raises if it cannot tell. Sync or async.
    settle: Seconds after an attempt ends by which it has landed and is visible, or never will. Until then, and
        always if unset, "absent" proves nothing.
    dedupes: The destination enforces `operation_id()` as an idempotency key, so resending is safe.
    key: The arguments that identify the intent: names, or a function of the arguments. By default all of them.
    repeatable: Every request is meant, because the tool sets state or adds one more.
    scope: A parameter's name, or a function of the arguments, that widens identity beyond this call.
    shield: A started async attempt runs to its end even if its caller is cancelled.
    name: The action's name, by default the function's.
    """

    def wrap(function: Function) -> Function:
        declaration = Declaration(
            function, destination, rejects=rejects, receipt=receipt, reconcile=reconcile, settle=settle,
            dedupes=dedupes, key=key, repeatable=repeatable, scope=scope, shield=shield, name=name,
        )  # fmt: skip
        declared[declaration.tool] = None if declaration.tool in declared else declaration

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            bound = bind(declaration.signature, args, kwargs)
            convention, context = _convention(bound)
            return await convention.run(partial(_protect, declaration, bound), context, function, args, kwargs)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            bound = bind(declaration.signature, args, kwargs)
            try:
                return Blocking.run(
                    _request(declaration, bound, lambda: function(*args, **kwargs), blocking=True).run()
                )
            except EffectError as error:
                convention, context = _convention(bound)
                return convention.refuse(error, context)

        return awaiting if inspect.iscoroutinefunction(function) else blocking

    return lambda target: decorate(target, "effect", wrap)


def _convention(bound: inspect.BoundArguments) -> tuple[Convention, Any]:
    """How to answer, and the runtime's context object if the function was given one."""
    for value in bound.arguments.values():
        if (runtime := runtime_of(value.__class__)) in conventions:
            return conventions[runtime], value
    return ambient.get(), None


def _request(declaration: Declaration, bound: inspect.BoundArguments, send: Function, *, blocking: bool) -> Request:
    use = declaration.use(bound)
    call, ledger = active.get(), Wiring.ledger()
    driver = Blocking(ledger, call.home if call else None) if blocking else Awaiting(ledger, running_loop())
    return Request(ledger, driver, declaration, use, call, send)


async def _protect(declaration: Declaration, bound: inspect.BoundArguments, send: Function) -> Any:
    """Run the request in a task of its own, so that cancellation reaches the caller at once and the attempt goes on."""
    request = _request(declaration, bound, send, blocking=False)
    loop = asyncio.get_running_loop()
    task, ended = loop.create_task(request.run()), loop.create_future()
    _running.add(task)
    task.add_done_callback(partial(_forget, request, ended))
    try:
        await ended
    except asyncio.CancelledError:
        if not (request.sending and declaration.shield):
            task.cancel()
        request.abandon()
        raise
    return task.result()


def _forget(request: Request, ended: asyncio.Future[None], task: asyncio.Task[Any]) -> None:
    if not ended.cancelled():
        ended.set_result(None)
    request.leave()  # in case it was cancelled before it began
    _running.discard(task)
    if not task.cancelled():
        task.exception()  # or asyncio would log its message
