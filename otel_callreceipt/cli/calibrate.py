import click
import msgspec

from ..core.settings import load_settings
from ..release.calibrate.figures import calibrate
from ..release.calibrate.text import to_text
from ..release.calls import read_calls
from ..release.selection import Selection
from ._selection import ProgressLine, filled, parsed, selection_options


def _rate(text: str) -> float:
    try:
        rate = float(text.replace(",", ".").rstrip("% "))
    except ValueError:
        rate = 0
    rate = rate / 100 if rate > 1 or "%" in text else rate
    if not 0.5 <= round(rate, 9) <= 0.999:
        raise click.BadParameter("expected a share from 0.5 to 0.999, such as 0.95 or 95%")
    return round(rate, 9)


@click.command("calibrate")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--policy", metavar="F", callback=parsed(filled), help="The TOML file to start from. It is only read.")
@selection_options
@click.option(
    "--pass-rate",
    default="0.95",
    show_default=True,
    metavar="SHARE",
    callback=parsed(_rate),
    help="The share of calls that should meet each gate's limits.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures and the policy as JSON.")
def command(
    sources: tuple[str, ...], policy: str | None, selection: Selection, pass_rate: float, as_json: bool
) -> None:
    """Suggest limits from real calls, and print them as a policy. Changes no file.

    SOURCE is as for `callreceipt gate`.
    """
    settings = load_settings(policy)
    with ProgressLine() as progress:
        found = calibrate(read_calls(sources, selection, settings, progress), settings, pass_rate)
    click.echo((msgspec.json.encode(found) + b"\n") if as_json else to_text(found).encode(), nl=False)
