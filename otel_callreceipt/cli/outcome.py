import re

import click
from click.core import ParameterSource

from ..core.events import MAX_LABEL, Event
from ..runtime import read_key
from ._table import printable


@click.command("outcome")
@click.argument("call_id", metavar="ID")
@click.argument("name")
@click.option("--verified", is_flag=True, help="The outcome exists outside the conversation.")
@click.option("--refuted", is_flag=True, help="It does not.")
@click.option("--pseudonym", "pseudonymous", is_flag=True, help="ID is the call's pseudonym, not its own id.")
@click.option("--server", metavar="URL", envvar="CALLRECEIPT_SERVER", help="Tell `callreceipt serve`.")
@click.option("--out", metavar="F", help="Without --server: append the span here. By default CALLRECEIPT_FILE.")
@click.option("--ledger", metavar="PATH|URL", help="Without --server: the ledger that holds the key.")
def command(
    call_id: str,
    name: str,
    verified: bool,
    refuted: bool,
    pseudonymous: bool,
    server: str | None,
    out: str | None,
    ledger: str | None,
) -> None:
    """Settle the outcome NAME of a call, at any time after it.

    Without --server it is exported as a span, to the file or OTLP endpoint that holds the call. Exits 2 unless it
    was delivered.
    """
    from ..server.client import export_event, send_events

    if verified == refuted:
        raise click.UsageError("give either --verified or --refuted")
    if not call_id.strip() or (pseudonymous and not re.fullmatch("[0-9a-f]{32}", call_id)):
        raise click.UsageError("ID is empty, or with --pseudonym is not 32 hex digits")
    if not 0 < len(name) <= MAX_LABEL or not name.isprintable():
        raise click.UsageError(f"NAME must be 1 to {MAX_LABEL} printable characters")
    if (out or ledger) and click.get_current_context().get_parameter_source("server") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--out and --ledger do not go with --server")
    result = "verified" if verified else "refuted"
    if server and not out:
        places = ["the server"]
        if not send_events(server, call_id, [{"type": f"outcome.{result}", "name": name}], pseudonymous=pseudonymous):
            click.echo(
                "The server had not heard of this call. Check ID, unless its webhooks are yet to come.", err=True
            )
    else:
        event: Event = {"t_ms": 0, "type": f"outcome.{result}", "name": name}
        pseudonym = call_id if pseudonymous else read_key(ledger, create=False).pseudonym(call_id)
        places = export_event(pseudonym, event, out)
    click.echo(printable(f"{name} is {result}; sent to {' and '.join(places)}."))
