"""What `@effect` was told about a tool, and what follows for one use of it."""

import inspect
import logging
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from ..core.events import MAX_LABEL
from ..tracing.processor import SCOPE
from ..tracing.tool import response_to
from ..tracing.wrapping import Function, flatten, selector
from .canonical import NoCanonicalForm, canonical
from .entry import Outcome
from .errors import EffectError
from .ledger import NO_RESULT

Rejects = type[BaseException] | Sequence[type[BaseException]] | Callable[[Any], object]
MAX_RESULT_BYTES = 256 * 1024
# Runtimes pass these to tools. They are known by name, so that no runtime has to be imported.
_CONTEXTS = {("livekit", "RunContext"), ("agents", "RunContextWrapper"), ("pipecat", "FunctionCallParams")}
log = logging.getLogger(SCOPE)


@dataclass(frozen=True)
class Operation:
    """What `reconcile` is asked about. `arguments` and `instance` are None where this process does not know them."""

    id: str
    action: str
    arguments: Mapping[str, Any] | None = field(default=None, repr=False)
    instance: Any = field(default=None, repr=False)


class Use(NamedTuple):
    """One request's arguments, and the canonical texts that identify it."""

    arguments: dict[str, Any]
    instance: Any
    scope: str | None
    key: str
    everything: str


@lru_cache(maxsize=1024)
def runtime_of(given: type) -> str:
    """The runtime whose context objects have this type, or else an empty string."""
    for kind in given.__mro__:
        if (named := (kind.__module__.partition(".")[0], kind.__name__)) in _CONTEXTS:
            return named[0]
    return ""


class Declaration:
    def __init__(
        self,
        function: Function,
        destination: str,
        *,
        rejects: Rejects,
        receipt: Callable[[Any], object] | None,
        reconcile: Callable[[Operation], Any] | None,
        settle: float | None,
        dedupes: bool,
        key: str | Sequence[str] | Function | None,
        repeatable: bool,
        scope: str | Function | None,
        shield: bool,
        name: str | None,
    ) -> None:
        self.function, self.destination, self.action = function, destination, name or function.__name__
        self.tool = f"{destination}/{name or function.__qualname__.rpartition('<locals>.')[2]}"
        self.receipt, self.reconcile, self.settle = receipt, reconcile, settle
        self.dedupes, self.repeatable, self.shield = bool(dedupes), bool(repeatable), bool(shield)
        self.signature = inspect.signature(function)
        self.nature = None if name else _nature(function)  # tells apart different functions that share a name

        if not all(isinstance(label, str) and 0 < len(label) <= MAX_LABEL for label in (destination, self.action)):
            raise TypeError('@effect needs the class of destination first, as in @effect("calendar", rejects=())')
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("@effect cannot go on a generator; put it on the function that does the write")
        for option, value in (("receipt", receipt), ("reconcile", reconcile)):
            if value is not None and not callable(value):
                raise TypeError(f"{option}= must be a function")
        if settle is not None and not (isinstance(settle, int | float) and 0 <= settle < float("inf")):
            raise TypeError("settle= must be a number of seconds, 0 or more")
        self._rejects = _predicate(rejects)
        self._returns_errors = self._rejects is rejects
        self._scope = None if scope is None else selector(scope, self.signature, "scope")
        self._key = selector(key, self.signature, "key") if callable(key) else None
        self.key_names = None if key is None or callable(key) else (key,) if isinstance(key, str) else tuple(key)
        first = next(iter(self.signature.parameters), None)
        self._self = first if first in ("self", "cls") else None
        self._handler = any(map(_takes_pipecat_params, self.signature.parameters.values()))
        open_ended = self._handler or any(each.kind is each.VAR_KEYWORD for each in self.signature.parameters.values())
        for each in () if open_ended else self.key_names or ():
            selector(each, self.signature, "key")

    def use(self, bound: inspect.BoundArguments) -> Use:
        """Raises EffectError if the request cannot be identified."""
        given = flatten(bound)
        instance = given.pop(self._self) if self._self else getattr(self.function, "__self__", None)
        arguments: dict[str, Any] = {}
        for name, value in given.items():
            runtime = runtime_of(value.__class__)
            if not runtime:
                arguments[name] = value
            elif runtime == "pipecat":  # the model's arguments, which only a direct function also has as parameters
                arguments = {**value.arguments, **arguments}

        texts, opaque = {}, {}
        for name, value in arguments.items():
            try:
                texts[name] = canonical(value)
            except NoCanonicalForm as error:
                opaque[name] = error
        everything = repr(sorted(texts.items()))
        try:
            if self._key:
                key = canonical(self._key(bound))
            else:
                names = sorted(arguments if self.key_names is None else self.key_names)
                if blocked := next((name for name in names if name in opaque), None):
                    raise NoCanonicalForm(f"{opaque[blocked]} in {blocked!r}")
                key = repr([(name, texts.get(name, "null")) for name in names])
            scope = self._scope(bound) if self._scope else None
            return Use(arguments, instance, None if scope in (None, "") else canonical(scope), key, everything)
        except NoCanonicalForm as error:
            raise UnidentifiedRequest(
                f"{self.action} was not sent: {error} has no canonical form. "
                "Give @effect a key= with the plain arguments that identify the request"
            ) from None

    def outcome(self, result: object, error: BaseException | None) -> Outcome:
        if self.is_rejection(result if error is None else error):
            return Outcome("rejected")
        if error is not None:
            return Outcome(response_to(error))
        if self.receipt is None:
            return Outcome("ok", replayable=True)
        if self.has_reference(result):
            return Outcome("ok", True, True)
        # Such a tool has not claimed success, so a lookup that finds nothing must not contradict it.
        return Outcome("error" if self._returns_errors and self.reconcile else "ok")

    def has_reference(self, result: object) -> bool:
        try:
            return self.receipt is None or _is_reference(self.receipt(result))
        except Exception as failure:
            log.error("receipt= of %s raised %s, so the result is unknown", self.action, type(failure).__name__)
            return False

    def is_rejection(self, value: object) -> bool:
        if isinstance(value, BaseException) and not isinstance(value, Exception):
            return False  # cancellation and exit prove nothing
        try:
            return _plain(self._rejects(value))
        except Exception:  # a predicate written for results was given an exception, or the reverse
            return False

    @cached_property
    def returns(self) -> Any:
        """The return annotation, or Any."""
        if self._handler:  # its result goes through a callback
            return Any
        try:
            function = inspect.unwrap(self.function)
            holder = type("Returns", (), {"__annotations__": {"value": self.signature.return_annotation}})
            hint = typing.get_type_hints(holder, getattr(function, "__globals__", {}), {}, include_extras=True)["value"]
        except Exception:
            return Any
        return Any if hint is inspect.Signature.empty else hint

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        try:
            return TypeAdapter(self.returns)
        except Exception:
            return None

    def dump(self, result: object) -> str | None:
        """The result as JSON, if that gives the same result back."""
        if self._adapter is None or result is NO_RESULT:
            return None
        try:
            text = self._adapter.dump_json(result, warnings=False, by_alias=True, round_trip=True)
            if len(text) <= MAX_RESULT_BYTES and self._adapter.validate_json(text) == result:
                return text.decode()
        except Exception:
            pass
        return None

    def restore(self, text: str | None) -> Any:
        """The result, or NO_RESULT."""
        try:
            return NO_RESULT if text is None or self._adapter is None else self._adapter.validate_json(text)
        except Exception:
            return NO_RESULT


class UnidentifiedRequest(EffectError, TypeError):
    """An argument has no canonical form."""


def _takes_pipecat_params(parameter: inspect.Parameter) -> bool:
    if parameter.annotation in (parameter.empty, Any, "Any"):
        return parameter.name == "params"
    return "FunctionCallParams" in str(parameter.annotation)


def _nature(function: Function) -> tuple[object, ...]:
    """A function's code, with the strings and functions that it closes over."""
    plain, held = inspect.unwrap(function), []
    for cell in getattr(plain, "__closure__", None) or ():
        with suppress(ValueError):  # not assigned yet
            value = cell.cell_contents
            held.append(value if isinstance(value, str) else getattr(value, "__code__", None))
    return getattr(plain, "__code__", None), *filter(None, held)


def _plain(answer: object) -> bool:
    """Truth, where a coroutine that nobody awaits does not count as a yes."""
    if inspect.iscoroutine(answer):
        answer.close()
        raise TypeError("rejects= and receipt= must not be async")
    return bool(answer)


def _is_reference(value: object) -> bool:
    return _plain(value) or (type(value) is int and value == 0)


def _predicate(rejects: Rejects) -> Callable[[Any], object]:
    kinds = (rejects,) if isinstance(rejects, type) else rejects
    if callable(kinds) and not inspect.iscoroutinefunction(kinds):
        return kinds
    kinds = typing.get_args(kinds) or kinds  # SlotTaken | Invalid
    if not isinstance(kinds, tuple | list | set) or not all(
        isinstance(k, type) and issubclass(k, BaseException) for k in kinds
    ):
        raise TypeError("rejects= must be exception types, () for none, or a sync predicate")
    if any(issubclass(TimeoutError, kind) for kind in kinds):
        raise TypeError("rejects= must name only what proves that nothing was applied, and a timeout never does")
    classes = tuple(kinds)
    return lambda value: isinstance(value, classes)
