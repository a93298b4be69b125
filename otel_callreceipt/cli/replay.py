import os
import sys

import click
import msgspec

from ..core.receipt import Verdict
from ..core.settings import load_settings
from ..release.replay import choose, judge_streams, read_recorded, write_cases, write_spans
from ._table import missed_a_limit, printable, show_receipts

KINDS = ("events", "otlp")
_OUTPUT = click.Path(dir_okay=False, writable=True)


@click.command("replay")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--from", "kind", type=click.Choice(KINDS, case_sensitive=False), default="events", show_default=True)
@click.option("--policy", metavar="F", help="A TOML file. With --from otlp it replaces each call's recorded policy.")
@click.option("--call", "ids", multiple=True, metavar="ID", help="Only this call: its id or its pseudonym.")
@click.option("--verdict", "verdicts", multiple=True, type=click.Choice([v.value for v in Verdict]), help="Only these.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line a call.")
@click.option("--out", type=_OUTPUT, metavar="F", help="Write the calls' spans and receipts as OTLP JSON lines.")
@click.option("--save-events", type=_OUTPUT, metavar="F", help="Add the calls to a file of regression cases.")
def command(
    files: tuple[str, ...],
    kind: str,
    policy: str | None,
    ids: tuple[str, ...],
    verdicts: tuple[str, ...],
    as_json: bool,
    out: str | None,
    save_events: str | None,
) -> None:
    """Judge recorded calls. FILE may be - for standard input.

    Exits 1 where a stream's `expect` is not met, and 2 on bad input.
    """
    if out and os.path.exists(out) and any(os.path.exists(f) and os.path.samefile(f, out) for f in files):
        raise click.UsageError("--out would overwrite an input; choose another file")
    settings = load_settings(policy)
    calls = judge_streams(read_recorded(files, kind, settings, keep_policy=policy is None), settings)
    if ids or verdicts:
        calls = choose(calls, ids, verdicts)

    kept, lines, problems = [], bytearray(), []
    encode = msgspec.json.Encoder().encode_into
    for call in calls:
        if as_json:
            encode(call.to_dict(), lines, -1)
            lines += b"\n"
        if out or save_events or not as_json:
            kept.append(call)
        if call.stream.expect:
            problems += [f"{call.stream.call_id}: {problem}" for problem in call.unmet]

    if out:
        write_spans(kept, out)
    if save_events:
        write_cases(kept, save_events)
    if as_json:
        click.echo(bytes(lines), nl=False)
    else:
        show_receipts([(call.stream.call_id, call.receipt) for call in kept])
        if settings.path == "defaults" and missed_a_limit([call.receipt for call in kept]):
            click.echo("The default limits are examples; `callreceipt calibrate` suggests yours.", err=True)
    for problem in problems:
        click.echo(f"Expectation not met: {printable(problem)}", err=True)
    sys.exit(1 if problems else 0)
