"""A call's chart as plain ASCII, which survives any terminal, CI log or ticket."""

import re
import shutil
import textwrap

from ...core.receipt import GateStatus, Receipt
from ...core.stream import Stream
from .chart import LANES, Chart, Mark, View, chart, explain

_MARGIN = 11
_BARS = {"plain": "#", "good": "#", "bad": "x", "doubt": "?"}
_MOMENTS = {"plain": "|", "good": "+", "bad": "x", "doubt": "?"}
_LEGEND = "# sound or tool   | moment   + verified   x failed   ? in doubt   ^ finding"


def draw_timeline(stream: Stream, receipt: Receipt, width: int | None = None) -> list[str]:
    """The lines of one call's timeline, `width` columns wide or else as wide as the terminal.

    Names are left as they were recorded, so make each line printable before showing it.
    """
    width = min(max(width or shutil.get_terminal_size().columns, 40), 160)
    drawn = chart(stream.events, receipt)
    lines = [f"{stream.call_id}: {receipt.verdict}"]
    for number, view in enumerate(drawn.views):
        lines += ["", f"Close-up, {_clock(view.start)} to {_clock(view.stop)}"] if number else [""]
        lines += _view(drawn, view, width - _MARGIN, whole=not number)
    lines += ["", *textwrap.wrap(_LEGEND, width), ""]

    for mark in drawn.marks:
        if mark.lane not in ("caller", "assistant") or mark.tone == "doubt":
            took = f" ({mark.stop - mark.start} ms)" if mark.stop > mark.start else ""
            lines.append(f"{_clock(mark.start):>11}  {mark.lane:<9}  {mark.label}{took}")
    starts: dict[str, str] = {
        flag.gate: f"{', last wait' * flag.partial} at {_clock(flag.start)}" for flag in drawn.flags
    }
    terminal: GateStatus = "fail" if receipt.dropped else "pass" if receipt.terminal_status else "unknown"
    sentences = explain(receipt.gates, terminal, receipt.policy.advisory)
    lines.append("")
    for gate, sentence in sentences.items():
        lines += textwrap.wrap(f"{gate}{starts.get(gate, '')}: {sentence}", width, subsequent_indent="  ")
    return lines if sentences else [*lines, "No gate failed, and none is unknown."]


def _view(drawn: Chart, view: View, columns: int, whole: bool) -> list[str]:
    def column(time: int) -> int:
        return min(max((time - view.start) * columns // (view.stop - view.start), 0), columns - 1)

    def row(name: str, stretches: list[tuple[int, int, str]], blank: str) -> str:
        cells = [blank] * columns
        for start, stop, symbol in stretches:
            if whole or (stop >= view.start and start <= view.stop):
                first = column(start)
                last = max(column(stop), first + 1) if stop < view.stop else columns
                cells[first:last] = symbol * (last - first)
        return f"{name:<{_MARGIN}}{''.join(cells)}".rstrip()

    axis = ""
    for tick in range(-(-view.start // view.step) * view.step, view.stop, view.step):
        time = re.sub(r"\.00|(?<=\.\d)0", "", _clock(tick, among=view.stop))
        label = f"|{tick // 60_000}min" if view.step >= 60_000 else f"|{time}"
        if len(axis) <= column(tick) <= columns - len(label):
            axis = f"{axis:<{column(tick)}}{label} "
    lines = [(" " * _MARGIN + axis).rstrip()]
    for lane in LANES:
        # Where marks share a column, the one that matters more is drawn last.
        marks = sorted((mark for mark in drawn.marks if mark.lane == lane), key=_weight)
        symbols = [(m.start, m.stop, (_BARS if m.stop > m.start else _MOMENTS)[m.tone]) for m in marks]
        lines.append(row(lane, symbols, "."))
    for flag in drawn.flags:
        if whole or (flag.stop >= view.start and flag.start <= view.stop):
            carets = row("FAIL" if flag.failed else "unknown", [(flag.start, flag.stop, "^")], " ")
            lines.append(_labelled(carets, flag.gate, _MARGIN + columns))
    return lines


def _labelled(carets: str, gate: str, width: int) -> str:
    """The gate's name after its carets, or where there is no room, before or among them."""
    if len(carets) + len(gate) < width:
        return f"{carets} {gate}"
    first = carets.index("^")
    at = first - len(gate) - 2 if first - len(gate) - 1 >= _MARGIN else first + 1
    return f"{carets[:at]} {gate} {carets[at + len(gate) + 2 :]}"


def _weight(mark: Mark) -> int:
    return ("plain", "good", "doubt", "bad").index(mark.tone)


def _clock(milliseconds: int, among: int = 0) -> str:
    """In seconds, or from two minutes on as a player shows it. `among` is the latest time shown beside it."""
    if max(milliseconds, among) < 120_000:
        return f"{milliseconds / 1000:.2f}s"
    minutes, rest = divmod(milliseconds // 10, 6000)
    return f"{minutes // 60}:{minutes % 60:02}:{rest / 100:05.2f}".removeprefix("0:").removeprefix("0")
