"""Tables in plain text."""

from collections.abc import Iterator, Sequence


def aligned(rows: Sequence[Sequence[str]], *, figures: bool = True) -> Iterator[str]:
    """The first row is the heading. `figures` sets cells to the right, but for the first column and any with none."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if figures and number and heading else str.ljust for number, heading in enumerate(rows[0])]
    for row in rows:
        yield "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip()
