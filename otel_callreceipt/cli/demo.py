import shlex

import click

from ..demo import run_demo
from ._table import show_receipts


@click.command("demo")
@click.option("--out", default="demo-calls.jsonl", show_default=True, type=click.Path(dir_okay=False), metavar="F")
def command(out: str) -> None:
    """Place five instrumented calls and show their receipts. Needs no account or server."""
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
    click.echo(f"\nThe spans are in {out}. Next, see whether this build would ship:")
    click.echo(f"  callreceipt gate {shlex.quote(out)}")
