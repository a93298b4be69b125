from collections.abc import Callable
from typing import Any

import click

from ..release.selection import parse_duration
from ._selection import parsed


def _duration(name: str, default: str, text: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    callback = parsed(parse_duration)
    return click.option(name, default=default, show_default=True, metavar="TIME", callback=callback, help=text)


@click.command("serve", context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=4380, type=click.IntRange(0, 65535))
@click.option("--ledger", metavar="PATH|URL", help="The tools' ledger. By default CALLRECEIPT_LEDGER, or your own.")
@click.option(
    "--store", metavar="PATH|URL", envvar="CALLRECEIPT_STORE", help="Where evidence is kept. By default, by the ledger."
)
@click.option("--policy", metavar="F", help="A TOML file.")
@click.option("--out", "file", metavar="F", help="Also append receipts here. By default CALLRECEIPT_FILE.")
@click.option("--public-url", metavar="URL", help="This server as Twilio sees it, if a proxy is in between.")
@click.option("--read-only", multiple=True, metavar="TOOL", help="A tool that changes nothing and is not under @tool.")
@_duration("--grace", "5s", "Wait this long for more evidence after a call's last.")
@_duration("--idle", "1h", "Close a call that has not ended after this much quiet.")
@_duration("--retention", "7d", "Forget a call this long after its last evidence.")
@click.option("--max-body", "max_body_mib", default=8, type=click.IntRange(1), metavar="MIB", help="For one request.")
@click.option("--max-rate", default=2000, type=click.IntRange(1), metavar="N", help="Requests a second.")
def command(host: str, port: int, **options: Any) -> None:
    """Take provider webhooks and OTLP, and export a receipt for each call.

    Needs CALLRECEIPT_TOKEN. A provider's webhooks are taken at /webhooks/NAME once CALLRECEIPT_VAPI_SECRET,
    CALLRECEIPT_TWILIO_SECRET, CALLRECEIPT_RETELL_SECRET or CALLRECEIPT_ELEVENLABS_SECRET is set. The standard
    OTEL_* variables say where receipts go.
    """
    from ..server.config import Config
    from ..server.run import serve

    serve(Config(**options), host, port)
