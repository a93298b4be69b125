"""What the decorators share: accepting any kind of function, and calling a user's function of its arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F")
Function = Callable[..., Any]
_RECORDED = "_callreceipt_recorded"  # `functools.wraps` carries it out through other decorators


def decorate(target: F, decorator: str, wrap: Callable[[Function], Function]) -> F:
    """Replace a function with `wrap(function)`, keeping its name, signature, annotations and attributes.

    The result is a plain function, so pickle and deepcopy treat it as they did the original.
    """
    if isinstance(target, staticmethod | classmethod):
        return cast(F, type(target)(decorate(target.__func__, decorator, wrap)))
    plain = inspect.isfunction(target) or inspect.ismethod(target) or inspect.isbuiltin(target)
    if not plain and not hasattr(target, "cache_info"):  # a runtime's tool object would skip a wrapper around it
        raise TypeError(
            f"@{decorator} needs a function, not {type(target).__name__}. "
            "Put it directly above `def`, below the runtime's own decorator."
        )
    function = cast(Function, target)
    wrapper = functools.wraps(function)(wrap(function))
    if decorator != "entrypoint":
        setattr(wrapper, _RECORDED, True)
    return cast(F, wrapper)


def is_recorded(tool: object) -> bool:
    """Whether `@tool` or `@effect` records this function, so that an integration need not."""
    while isinstance(tool, functools.partial):
        tool = tool.func
    return getattr(tool, _RECORDED, False) is True


def selector(
    choice: str | Function, signature: inspect.Signature, option: str
) -> Callable[[inspect.BoundArguments], Any]:
    """Read a value from a function's arguments: the one that `choice` names, or what `choice` returns.

    A function is given the arguments that it names, or else all of them as the decorated function was.
    """
    if isinstance(choice, str):
        if choice not in signature.parameters:
            raise TypeError(
                f"{option}={choice!r} names no parameter; there are: {', '.join(signature.parameters) or 'none'}. "
                "For anything else, give a function of the arguments"
            )
        return lambda bound: bound.arguments[choice]
    if not callable(choice):
        raise TypeError(f"{option}= must be a parameter's name or a function of the arguments")
    own = inspect.signature(choice)
    kinds = {parameter.kind for parameter in own.parameters.values()}
    named = [
        name for name, each in own.parameters.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    matched = [name for name in named if name in signature.parameters]
    if inspect.Parameter.VAR_POSITIONAL not in kinds or (named and matched == named):
        if inspect.Parameter.VAR_KEYWORD in kinds and matched == named:
            return lambda bound: choice(**flatten(bound))
        if _accepts(own, **dict.fromkeys(matched)):
            return lambda bound: choice(**{name: bound.arguments[name] for name in matched})
    positional = [each for each in signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    keywords = {name: None for name, each in signature.parameters.items() if each.kind is each.KEYWORD_ONLY}
    if not _accepts(own, *positional, **keywords):
        raise TypeError(f"{option}= must take some of these parameters, by name: {', '.join(signature.parameters)}")
    return lambda bound: choice(*bound.args, **bound.kwargs)


def _accepts(signature: inspect.Signature, /, *args: object, **kwargs: object) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def bind(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def flatten(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Arguments by name, with those that `**kwargs` collected among them."""
    values = dict(bound.arguments)
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            values.update(values.pop(name))
    return values
