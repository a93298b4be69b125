import json
import os
import sys
from functools import partial
from pathlib import Path

import click

from ..core.columns import aligned
from ..core.errors import CallReceiptError, InputError
from ..release import outputs
from ..release.decision import Decision, Finding
from ..release.gate import Question, run_gate
from ..release.selection import parse_duration
from ._selection import ProgressLine, parsed, question_options
from ._table import printable

_COLOURS = {0: "green", 1: "red", 3: "yellow"}


def _error_report(kind: str | None, message: str) -> str:
    return outputs.to_junit([Finding("gate", "open", message)]) if kind == "junit" else outputs.error_markdown(message)


def _retire(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """Runs before other options are checked, so that bad usage or a killed run leaves no earlier, green report."""
    if name and os.path.isfile(name):
        with open(name, "rb") as file:
            earlier = outputs.is_report(file.read(200))
        if earlier:
            _write(name, _error_report(option.name, "the gate did not finish"))
    return name


_report_option = partial(
    click.option, type=click.Path(dir_okay=False, writable=True), metavar="F", is_eager=True, callback=_retire
)


@click.command("gate")
@question_options
@click.option("--wait", metavar="DURATION", callback=parsed(parse_duration), help="Read on until nothing is missing.")
@click.option("--json", "as_json", is_flag=True, help="Print the decision as JSON.")
@_report_option("--junit", help="Write JUnit XML, one test a rule.")
@_report_option("--markdown", help="Write Markdown, such as to $GITHUB_STEP_SUMMARY.")
def command(question: Question, wait: float | None, as_json: bool, junit: str | None, markdown: str | None) -> None:
    """Decide from receipts whether a build may ship.

    SOURCE is a file, folder or glob of exported spans, - for standard input, or the URL of a Jaeger, of Honeycomb
    or of `callreceipt serve`.

    Exits 0 to ship, 1 if a rule is broken, 2 on bad input, and 3 if there is not enough evidence.
    """
    if any(name and question.reads(name) for name in (junit, markdown)):
        raise click.UsageError("--junit or --markdown would overwrite an input; choose another file")
    try:
        if (question.scores or question.labels) and not question.release.min_quality:
            raise InputError("--scores and --labels need min_quality in [release]")
        with ProgressLine() as progress:
            decision = run_gate(question, progress, wait=wait or 0, on_wait=lambda why: progress.say(f"Waiting: {why}"))
    except (CallReceiptError, OSError) as error:
        message = printable(str(error))
        _write(junit, _error_report("junit", message))
        _write(markdown, _error_report("markdown", message))
        if as_json:
            click.echo(json.dumps(outputs.error_json(message)))
        raise CallReceiptError(message) from None

    _write(junit, outputs.to_junit(decision.findings, decision.notes))
    _write(markdown, outputs.to_markdown(decision))
    click.echo(json.dumps(outputs.to_json(decision)) if as_json else _text(decision))
    sys.exit(decision.exit_code)


def _write(name: str | None, text: str) -> None:
    if name:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def _text(decision: Decision) -> str:
    lines = []
    for table in outputs.tables(decision):
        heading, *body = aligned([[printable(cell) for cell in row] for row in table])
        lines += [click.style(heading, bold=True), *body, ""]
    for finding in decision.problems:
        state = click.style(finding.state.upper(), fg="red" if finding.state == "broken" else "yellow", bold=True)
        lines.append(f"{state} {printable(f'{finding.title}: {outputs.sentence(finding)}')}")
        lines += [f"  - {printable(line)}" for line in outputs.call_lines(finding)]
    lines += [f"Note: {printable(note)}" for note in decision.notes]
    if lines and lines[-1]:
        lines.append("")
    return "\n".join([*lines, click.style(outputs.headline(decision), fg=_COLOURS[decision.exit_code], bold=True)])
