"""The options and the progress line of every command that reads receipts."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import click

from ..core.errors import InputError
from ..release.gate import Question
from ..release.selection import Selection, parse_since, parse_tags
from ._table import printable


def parsed(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback that names the option when `parse` refuses its value."""

    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except InputError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def filled(value: str) -> str:
    if not value.strip():
        raise InputError("it is empty; is a variable not set?")
    return value.strip()


_repeatable = functools.partial(click.option, multiple=True, callback=parsed(lambda values: tuple(map(filled, values))))


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --run, --workflow, --tag, --since and --service, and passes them on as `selection`."""

    @click.option("--run", metavar="ID", callback=parsed(filled), help="Only calls of this run.")
    @click.option("--workflow", metavar="W", callback=parsed(filled), help="Only calls of this workflow.")
    @click.option("--tag", metavar="K=V", multiple=True, callback=parsed(parse_tags), help="Only calls with this tag.")
    @click.option("--since", metavar="T", callback=parsed(parse_since), help="Only calls since a time, or such as 2h.")
    @click.option("--service", metavar="S", callback=parsed(filled), help="Only calls of this service.name.")
    @functools.wraps(command)
    def wrapper(run: Any, workflow: Any, tag: Any, since: Any, service: Any, **others: Any) -> None:
        command(selection=Selection(run, workflow, tag, since, service), **others)

    return wrapper


def question_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds SOURCE... and every option that bears on a release decision, and passes them on as `question`."""

    @click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
    @click.option("--policy", metavar="F", callback=parsed(filled), help="The TOML file with [release].")
    @selection_options
    @click.option("--expect-calls", type=click.IntRange(1), metavar="N", help="How many calls were placed.")
    @click.option("--calls", "manifest", metavar="FILE", callback=parsed(filled), help="Their raw ids, one a line.")
    @_repeatable("--baseline", metavar="SOURCE", help="Block on a clear regression from these calls.")
    @click.option("--baseline-run", metavar="ID", callback=parsed(filled), help="Only this run of the baseline.")
    @_repeatable("--by", metavar="workflow|TAG", help="Apply the rules to each group as well.")
    @_repeatable("--scores", metavar="F", help="Quality scores, from `callreceipt quality`.")
    @_repeatable("--labels", metavar="F", help="People's labels, which adjust those scores.")
    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        question = Question(**{field.name: options.pop(field.name) for field in dataclasses.fields(Question)})
        command(question=question, **options)

    return wrapper


class ProgressLine:
    """For a `with` block. Says nothing for two seconds; then rewrites one line on a terminal, or logs a few."""

    def __init__(self) -> None:
        self._terminal, self._due, self._shown = sys.stderr.isatty(), time.monotonic() + 2, False

    def __call__(self, source: str, spans: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due, self._shown = now + (0.2 if self._terminal else 10), self._terminal
            text = f"Read {spans:,} spans, now in {printable(source)[-45:]}"
            click.echo(f"\r\x1b[K{text}" if self._terminal else text, err=True, nl=not self._terminal)

    def say(self, text: str) -> None:
        self.__exit__()
        click.echo(printable(text), err=True)

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *details: object) -> None:
        if self._shown:
            self._shown = False
            click.echo("\r\x1b[K", err=True, nl=False)
