import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import click

from ..core.errors import CallReceiptError
from ..core.settings import load_settings
from ..release import outputs
from ..release.decision import Decision, Finding
from ..release.gate import run_gate
from ..release.selection import Selection, parse_duration, read_call_ids
from ._selection import ProgressLine, filled, parsed, selection_options
from ._table import printable

_OUTPUT = click.Path(dir_okay=False, writable=True)
_COLOURS = {0: "green", 1: "red", 3: "yellow"}


@click.command("gate")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--policy", metavar="F", callback=parsed(filled), help="The TOML file with [release].")
@selection_options
@click.option("--expect-calls", type=click.IntRange(1), metavar="N", help="How many calls were placed.")
@click.option("--calls", "manifest", metavar="FILE", help="The raw ids of the calls placed, one a line.")
@click.option("--wait", metavar="DURATION", callback=parsed(parse_duration), help="Read on until nothing is missing.")
@click.option("--baseline", metavar="SOURCE", multiple=True, help="Also block on a clear regression from these calls.")
@click.option("--baseline-run", metavar="ID", callback=parsed(filled), help="The baseline's run.")
@click.option("--by", metavar="workflow|TAG", multiple=True, help="Apply the rules to each group as well.")
@click.option("--json", "as_json", is_flag=True, help="Print the decision as JSON.")
@click.option("--junit", type=_OUTPUT, metavar="F", help="Write JUnit XML, one test a rule.")
@click.option("--markdown", type=_OUTPUT, metavar="F", help="Write Markdown, such as to $GITHUB_STEP_SUMMARY.")
def command(
    sources: tuple[str, ...],
    policy: str | None,
    selection: Selection,
    expect_calls: int | None,
    manifest: str | None,
    wait: float | None,
    baseline: tuple[str, ...],
    baseline_run: str | None,
    by: tuple[str, ...],
    as_json: bool,
    junit: str | None,
    markdown: str | None,
) -> None:
    """Decide from receipts whether a build may ship.

    SOURCE is a file, folder or glob of exported spans, - for standard input, or the URL of a Jaeger, of Honeycomb
    or of `callreceipt serve`.

    Exits 0 to ship, 1 if a rule is broken, 2 on bad input, and 3 if there is not enough evidence.
    """
    inputs = {os.path.realpath(name) for name in (*sources, *baseline, policy, manifest) if name}
    if any(name and os.path.realpath(name) in inputs for name in (junit, markdown)):
        raise click.UsageError("--junit or --markdown would overwrite an input; choose another file")
    if baseline_run and not baseline and selection.run in (None, baseline_run):
        raise click.UsageError("--baseline-run needs --baseline, or a different --run")

    def write_error(message: str) -> None:
        _write(junit, outputs.to_junit([Finding("gate", "open", message)]))
        _write(markdown, outputs.error_markdown(message))

    if any(name and os.path.isfile(name) for name in (junit, markdown)):
        write_error("the gate did not finish")  # so that a killed run leaves no earlier, green report
    try:
        if manifest is not None:
            selection = replace(selection, calls=read_call_ids(manifest))
        with ProgressLine() as progress:
            decision = run_gate(
                sources, load_settings(policy), selection, by=by, expect_calls=expect_calls, baseline=baseline,
                baseline_run=baseline_run, wait=wait or 0, progress=progress,
                on_wait=lambda reason: progress.say(f"Waiting: {reason}"),
            )  # fmt: skip
    except (CallReceiptError, OSError) as error:
        message = printable(str(error))
        write_error(message)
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
        rows = [[printable(cell) for cell in row] for row in table]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        heading, *body = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows)
        lines += [click.style(heading, bold=True), *body, ""]
    for finding in decision.problems:
        state = click.style(finding.state.upper(), fg="red" if finding.state == "broken" else "yellow", bold=True)
        lines.append(f"{state} {printable(f'{finding.title}: {outputs.sentence(finding)}')}")
        lines += [f"  - {printable(line)}" for line in outputs.call_lines(finding)]
    lines += [f"Note: {printable(note)}" for note in decision.notes]
    if lines and lines[-1]:
        lines.append("")
    return "\n".join([*lines, click.style(outputs.headline(decision), fg=_COLOURS[decision.exit_code], bold=True)])
