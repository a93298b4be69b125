"""Errors whose message is the whole report: the command line prints it and exits 2."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from pydantic_core import ValidationError


class CallReceiptError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(CallReceiptError, ValueError):
    """A file or value cannot be used. The message gives the file, the place and the cause."""


class ConfigError(CallReceiptError, ValueError):
    """The set-up cannot work. The message gives the fix."""


@contextmanager
def needs_extra(extra: str, subject: str = "This integration") -> Iterator[None]:
    """Goes around imports from an extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        fix = f'pip install ".[{extra}]" in a clone of otel-callreceipt'
        raise ConfigError(f'{subject} needs the "{extra}" extra, as {error.name} is missing: {fix}') from None


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown word: the nearest known one, or else all of them."""
    import difflib

    options = sorted(known)
    nearest = difflib.get_close_matches(word[:100], options, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(options)}"


def place(location: Sequence[str | int]) -> str:
    """A validation error's location as a path such as `events[3].status`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def explain(error: ValidationError) -> str:
    """The first problem in a validation error, without the offending value."""
    first = error.errors(include_input=False)[0]
    cause = first["msg"].removeprefix("Value error, ")
    where = place([part for part in first["loc"] if part != "[key]"])
    return f"{where}: {cause}" if where else cause
