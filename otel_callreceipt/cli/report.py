import os

import click

from ..release.gate import Question, run_gate
from ..release.outputs import headline
from ..release.report.links import honeycomb_link, jaeger_link
from ..release.report.page import to_html, write_page
from ._selection import ProgressLine, filled, parsed, question_options
from ._table import printable


@click.command("report")
@question_options
@click.option("--as-of", metavar="DATE", help="The last day of the quality trends, if not today.")
@click.option("--jaeger", metavar="URL", callback=parsed(jaeger_link), help="Link each call to this Jaeger UI.")
@click.option("--honeycomb", metavar="URL", callback=parsed(honeycomb_link), help="Or to this Honeycomb environment.")
@click.option(
    "--out",
    default="report.html",
    show_default=True,
    type=click.Path(dir_okay=False, writable=True, allow_dash=True),
    metavar="F",
    callback=parsed(filled),
    help="The HTML file, or - for standard output.",
)
def command(
    question: Question, as_of: str | None, jaeger: tuple[str, str] | None, honeycomb: tuple[str, str] | None, out: str
) -> None:
    """Write one HTML file that shows the release decision, the times and each call's timeline.

    SOURCE and the options that decide are those of `callreceipt gate`. Exits 0 whatever the decision, so use `gate`
    to block a release.
    """
    holds_data = os.path.isfile(out) and os.path.getsize(out) and not out.lower().endswith((".html", ".htm"))
    if out != "-" and (holds_data or question.reads(out)):
        raise click.UsageError("--out would overwrite an input, or a file that is not HTML; choose another file")
    if (question.labels or as_of) and not question.scores:
        raise click.UsageError("--labels and --as-of need --scores")
    quality = None
    if question.scores:
        from ..release.report.trends import trends

        quality = trends(question.scores, question.labels, question.settings, as_of)
    with ProgressLine() as progress:
        decision = run_gate(question, progress)
        page = to_html(decision, [*filter(None, (jaeger, honeycomb))], quality)
    if out == "-":
        click.echo(page.encode(), nl=False)
    else:
        write_page(out, page)
        click.echo(f"{headline(decision)}\nThe report is in {printable(out)}", err=True)
