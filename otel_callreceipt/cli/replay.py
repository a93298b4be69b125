import os
import sys
from typing import Any

import click
import msgspec

from ..core.receipt import Verdict
from ..core.settings import load_settings
from ..integrations.hosted import NAMES
from ..release.replay import choose, judge_streams, read_recorded, write_cases, write_spans
from ._table import missed_a_limit, printable, show_receipts

KINDS = ("events", "otlp", *NAMES, "audio")
_RECORDS = click.Choice((*NAMES, "events"), case_sensitive=False)
_CHANNEL = click.IntRange(0)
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
@click.option("--timeline", is_flag=True, help="Also draw each call's timeline.")
@click.option("--spans", multiple=True, metavar="SOURCE", help="Providers: the OTLP spans of your tools.")
@click.option("--read-only", multiple=True, metavar="TOOL", help="Providers: a tool that changes nothing.")
@click.option("--caller-channel", type=_CHANNEL, metavar="N", help="Audio: counted from 0, which is the default.")
@click.option("--agent-channel", type=_CHANNEL, metavar="N", help="Audio: by default the other of two.")
@click.option("--record", multiple=True, metavar="F", help="Audio: the provider's record of the call.")
@click.option("--record-from", type=_RECORDS, help="Audio: what --record holds.")
@click.option("--offset-ms", type=float, metavar="N", help="Audio: how long after connecting the recording began.")
@click.option("--server", metavar="URL", help="Audio, with --record: send the edges to `callreceipt serve`.")
def command(
    files: tuple[str, ...],
    kind: str,
    policy: str | None,
    ids: tuple[str, ...],
    verdicts: tuple[str, ...],
    as_json: bool,
    out: str | None,
    save_events: str | None,
    timeline: bool,
    server: str | None,
    **extras: Any,
) -> None:
    """Judge recorded calls. FILE may be - for standard input.

    Exits 1 where a stream's `expect` is not met, and 2 on bad input.
    """
    _check_usage(kind, extras | {"server": server})
    if timeline and as_json:
        raise click.UsageError("give either --timeline or --json")
    inputs = (*files, *extras["spans"], *extras["record"])
    if out and os.path.exists(out) and any(os.path.exists(f) and os.path.samefile(f, out) for f in inputs):
        raise click.UsageError("--out would overwrite an input; choose another file")
    settings = load_settings(policy)
    calls = judge_streams(read_recorded(files, kind, settings, keep_policy=policy is None, **extras), settings)
    if ids or verdicts:
        calls = choose(calls, ids, verdicts)

    kept, lines, problems = [], bytearray(), []
    encode = msgspec.json.Encoder().encode_into
    for call in calls:
        if as_json:
            encode(call.to_dict(), lines, -1)
            lines += b"\n"
        if out or save_events or server or not as_json:
            kept.append(call)
        if call.stream.expect:
            problems += [f"{call.stream.call_id}: {problem}" for problem in call.unmet]

    if out:
        write_spans(kept, out)
    if save_events:
        write_cases(kept, save_events)
    if server:
        from ..server.client import send_edges

        for call in kept:
            send_edges(server, call.stream)
    if as_json:
        click.echo(bytes(lines), nl=False)
    else:
        show_receipts([(call.stream.call_id, call.receipt) for call in kept])
        if timeline:
            from ..release.report.terminal import draw_timeline

            for call in kept:
                click.echo("\n".join(map(printable, ["", *draw_timeline(*call)])))
        if settings.path == "defaults" and missed_a_limit([call.receipt for call in kept]):
            click.echo("The default limits are examples; `callreceipt calibrate` suggests yours.", err=True)
    for problem in problems:
        click.echo(f"Expectation not met: {printable(problem)}", err=True)
    sys.exit(1 if problems else 0)


def _check_usage(kind: str, options: dict[str, Any]) -> None:
    """An option that would do nothing is a mistake."""
    given = {name for name, value in options.items() if value not in (None, ())}
    usable = set()
    if kind in NAMES or options["record_from"] in NAMES:
        usable |= {"spans", "read_only"}
    if kind == "audio":
        usable |= {"caller_channel", "agent_channel", "record", "record_from", "offset_ms", "server"}
    if unusable := sorted(given - usable):
        raise click.UsageError(f"--{unusable[0].replace('_', '-')} does not go with --from {kind}")
    if given & {"record", "record_from", "server"} and not given >= {"record", "record_from"}:
        raise click.UsageError("give both --record and --record-from")
