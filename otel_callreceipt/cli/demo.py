import os
import shlex
import shutil
import sys

import click

from ..demo import run_demo, write_report
from ._table import show_receipts


@click.command("demo")
@click.option("--out", default="demo-calls.jsonl", show_default=True, type=click.Path(dir_okay=False), metavar="F")
def command(out: str) -> None:
    """Place five instrumented calls, show their receipts and write their report. Needs no account or server."""
    click.echo("Placing five calls to a booking agent whose calendar injects faults...\n", err=True)
    receipts, bookings = run_demo(out)
    show_receipts(receipts)
    click.echo()
    for name, receipt in receipts:
        if receipt.operations.replayed:
            click.echo(
                f"{name}: the agent asked twice. @effect reconciled instead of resending: {bookings[name]} booking."
            )
        elif not bookings[name]:
            click.echo(f"{name}: the tool succeeded and the call completed, but the caller has no booking.")
    page, program, spans = write_report(out), _program(), shlex.quote(out)
    click.echo(f"\nThe spans are in {out}. Open the report, with each call's timeline:\n  {page.resolve().as_uri()}")
    click.echo(f"\nSee whether this build would ship, or draw a failure here:\n  {program} gate {spans}")
    click.echo(f"  {program} replay --from otlp {spans} --verdict slow_response --timeline")


def _program() -> str:
    """What starts this program from the user's shell, where it may not be on PATH."""
    started, on_path = sys.argv[0], shutil.which("callreceipt")
    if not os.path.basename(started).startswith("callreceipt"):
        return f"{shlex.quote(sys.executable)} -m otel_callreceipt"
    return "callreceipt" if on_path and os.path.realpath(on_path) == os.path.realpath(started) else shlex.quote(started)
