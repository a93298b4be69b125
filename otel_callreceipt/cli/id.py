import click

from ..runtime import read_key


@click.command("id")
@click.argument("raw", nargs=-1, required=True)
@click.option("--ledger", metavar="PATH|URL", help="The ledger that holds the key, if CALLRECEIPT_SECRET is not set.")
def command(raw: tuple[str, ...], ledger: str | None) -> None:
    """Print the pseudonym under which a call's id is exported.

    Search for it as callreceipt.call.id. The key must be the one that the agent used.
    """
    if not all(call_id.strip() for call_id in raw):
        raise click.UsageError("an id is empty")
    key = read_key(ledger, create=False)
    for call_id in raw:
        click.echo(key.pseudonym(call_id))
