import json
import signal
import sys
from typing import Any

import click

from ._table import printable

_FILE = click.Path(dir_okay=False)
_policy = click.option("--policy", metavar="F", help="The TOML file with [quality].")
_metrics = click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Only this metric. Repeatable.")
_as_of = click.option("--as-of", metavar="DATE", help="The last day that counts, in UTC. Default: today.")
_since = click.option("--since", metavar="DATE", help="The first day. Default: six months before the last.")


@click.group("quality")
def command() -> None:
    """Score transcripts, and adjust the scores to people's labels."""


@command.command("score")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--out", type=_FILE, metavar="F", default="scores.jsonl", show_default=True, help="Answers are added here."
)
@click.option("--endpoint", metavar="URL", help="An OpenAI-compatible endpoint. Transcripts are sent to it.")
@click.option("--model", metavar="NAME", help="The model there.")
@click.option("--api-key-env", metavar="NAME", help="The environment variable that holds that endpoint's key.")
@click.option("--concurrency", type=int, metavar="N", help="Requests at once. Default: 4.")
@_metrics
@_policy
@click.option("--retry-missing", is_flag=True, help="Ask again where the judge refused or gave an invalid answer.")
@click.option("--keep-reasoning", is_flag=True, help="Keep the judge's reasoning, which may quote calls, in --out.")
@click.option("--export", is_flag=True, help="Send call_quality spans where OTEL_* or CALLRECEIPT_FILE says.")
@click.option("--spans", type=_FILE, metavar="F", help="Add call_quality spans to this file instead.")
@click.option("--ledger", metavar="PATH|URL", help="The ledger that holds the key, if CALLRECEIPT_SECRET is not set.")
def score(files: tuple[str, ...], policy: str | None, export: bool, spans: str | None, **options: Any) -> None:
    """Ask a judge about transcripts: chat messages as JSON lines, or Vapi reports.

    Run it again to go on after an interruption. Exits 3 if any score is missing.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from .. import quality
    from ..quality.settings import quality_settings
    from ..quality.text import score_lines

    judge = {key: options.pop(key) for key in ("endpoint", "model", "api_key_env", "concurrency")}
    settings = quality_settings(policy).overridden(judge)
    console = Console(stderr=True)

    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        console.print(
            "Waiting for the answers on their way; Ctrl-C again drops them. Run this again to go on.", soft_wrap=True
        )
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupted)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Scoring", total=None)

        def progress(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if bar.disable and done * 10 // total > (done - 1) * 10 // total:
                click.echo(f"{done} of {total} done", err=True)

        result = quality.score(files, settings=settings, export=spans or export, progress=progress, **options)
    click.echo("\n".join(map(printable, score_lines(result, options["out"]))))
    sys.exit(3 if result.missing else 0)


@command.command("sample")
@click.argument("scores", nargs=-1, required=True, metavar="SCORES...")
@click.option("--out", type=_FILE, required=True, metavar="F", help="A new .xlsx or .csv file.")
@click.option(
    "--size", "-n", type=click.IntRange(1), metavar="N", default=100, show_default=True, help="How many calls."
)
@click.option("--link", metavar="URL", help="Where a call can be read or heard; {call_id} stands for its id.")
@click.option("--seed", type=int, metavar="N", help="Draw the same calls each time.")
@_metrics
@_since
@_as_of
@_policy
def sample(scores: tuple[str, ...], out: str, policy: str | None, **options: Any) -> None:
    """Draw scored calls at random, as a sheet for people to label."""
    from .. import quality

    drawn = quality.sample(scores, out, settings=policy, **options)
    click.echo(
        f"Wrote {printable(out)} (calls: {len(drawn)}). Label every row, and give it to `quality report --labels`."
    )


@command.command("report")
@click.argument("scores", nargs=-1, required=True, metavar="SCORES...")
@click.option("--labels", multiple=True, metavar="F", help="People's labels: a sheet, CSV or JSON lines. Repeatable.")
@_metrics
@_since
@_as_of
@click.option("--by", type=click.Choice(["day", "week"], case_sensitive=False), help="Show trends and the worst calls.")
@click.option("--call-dates", is_flag=True, help="Place a call on its own date, not on the day that it was scored.")
@click.option("--judge", metavar="NAME", help="An earlier judge, with or without its #hash. Default: the latest.")
@click.option("--worst", type=click.IntRange(0), metavar="N", help="Worst calls to list. Default: 5.")
@_policy
@click.option("--json", "as_json", is_flag=True, help="Print everything as one JSON object.")
def report(
    scores: tuple[str, ...], policy: str | None, by: Any, worst: int | None, as_json: bool, **options: Any
) -> None:
    """Show each metric's scores, their adjustment to people's labels, and the estimate for all calls."""
    from .. import quality
    from ..quality.text import report_lines

    result = quality.report(scores, settings=policy, by=by or "week", worst=5 if worst is None else worst, **options)
    if as_json:
        click.echo(json.dumps(result.to_dict()))
        for note in result.notes:
            click.echo(printable(note), err=True)
    else:
        detail = bool(by or worst or options["call_dates"] or options["since"] or options["metrics"])
        click.echo("\n".join(map(printable, report_lines(result, detail=detail))))
