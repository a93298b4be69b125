import json
import re
from datetime import UTC, datetime

import click

from ..core.columns import aligned
from ..effects.entry import Entry
from ..effects.ledger import Ledger
from ._table import printable

_LEDGER = click.option("--ledger", "location", metavar="PATH|URL", help="By default CALLRECEIPT_LEDGER, or your own.")


@click.group("ledger")
def command() -> None:
    """See and settle side effects whose result is unknown."""


@command.command("list")
@_LEDGER
@click.option("--all", "settled_too", is_flag=True, help="Also settled operations that have not expired.")
@click.option("--call", "call_id", metavar="ID", help="Only this call: its id, its pseudonym, or six digits of that.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line an operation.")
def list_(location: str | None, settled_too: bool, call_id: str | None, as_json: bool) -> None:
    """List running and unknown operations, oldest first."""
    ledger = _open(location)
    entries = ledger.entries(settled_too=settled_too, call=None if call_id is None else ledger.key.pseudonym(call_id))
    if not entries and call_id and re.fullmatch("[0-9a-f]{6,32}", call_id):
        entries = ledger.entries(settled_too=settled_too, call=call_id)
    rows = [_row(entry) for entry in entries]
    if as_json:
        for row in rows:
            click.echo(json.dumps(row))
    elif rows:
        table = [list(rows[0]), *([printable(str(value or "-")) for value in row.values()] for row in rows)]
        click.echo("\n".join(aligned(table, figures=False)))
        if any(row["state"] == "unknown" for row in rows):
            click.echo("Check the destination, then: callreceipt ledger resolve ID --applied|--absent", err=True)
    else:
        which = ("" if settled_too else "unsettled ") + "operations" + ("" if call_id is None else " of that call")
        click.echo(f"No {which} in {ledger.store.database.name}.", err=True)


@command.command()
@click.argument("operation_id")
@_LEDGER
@click.option("--applied", is_flag=True, help="The destination has it. It will not be sent again.")
@click.option(
    "--absent", "--not-applied", is_flag=True, help="The destination does not, and never will. It may be sent again."
)
def resolve(operation_id: str, location: str | None, applied: bool, absent: bool) -> None:
    """Settle an unknown operation, after you have looked at the destination."""
    if applied == absent:
        raise click.UsageError("give either --applied or --absent")
    entry = _open(location).resolve(operation_id, applied=applied)
    click.echo(f"{entry.operation_id} ({printable(entry.action)}) is settled as {'applied' if applied else 'absent'}.")


def _open(location: str | None) -> Ledger:
    ledger = Ledger(location, create=False)
    click.get_current_context().call_on_close(ledger.close)
    return ledger


def _row(entry: Entry) -> dict[str, object]:
    return {
        "operation_id": entry.operation_id,
        "state": entry.state,
        "action": entry.action,
        "destination": entry.destination,
        "attempt": entry.attempt,
        "sent": datetime.fromtimestamp(entry.sent, UTC).isoformat(timespec="seconds"),
        "call": entry.call or None,
    }
