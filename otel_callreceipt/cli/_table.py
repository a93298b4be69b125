"""Receipts as a table in the terminal."""

from collections.abc import Sequence

import click

from ..core.events import GATES
from ..core.receipt import Receipt

_HEADINGS = ("reach", "timing", "interrupt", "effect", "outcome")
_CELLS = {"pass": ("pass", "green"), "fail": ("FAIL", "red"), "unknown": ("unknown", "yellow"), "skipped": ("-", None)}
_TOO_SLOW = ("slow", "slow_stop")


def printable(text: str) -> str:
    """Text from a file, with nothing that a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show_receipts(rows: Sequence[tuple[str, Receipt]]) -> None:
    """All five gates for each call, and under it a sentence for each gate that did not pass."""
    names = [printable(name) for name, _ in rows]
    width = min(max(map(len, ["call", *names])), 40)
    gates = "".join(f"{heading:<{_width(heading)}}" for heading in _HEADINGS)
    lines = [click.style(f"{'call':<{width}}  {gates}verdict", bold=True)]
    for name, (_, receipt) in zip(names, rows, strict=True):
        cells = ""
        for gate, heading in zip(GATES, _HEADINGS, strict=True):
            word, colour = _CELLS[receipt.gates[gate].status]
            cells += click.style(f"{word:<{_width(heading)}}", fg=colour)
        verdict = click.style(receipt.verdict, fg="green" if receipt.healthy else "red", bold=True)
        lines += [f"{name:<{width}}  {cells}{verdict}", *(f"  - {printable(note)}" for note in receipt.problems)]
    click.echo("\n".join(lines))


def _width(heading: str) -> int:
    return max(len(heading), len("unknown")) + 2


def missed_a_limit(receipts: Sequence[Receipt]) -> bool:
    return any(result.reason in _TOO_SLOW for receipt in receipts for result in receipt.gates.values())
