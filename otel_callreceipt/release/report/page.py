"""The report: one HTML file that holds its data, style and script, and may load nothing else."""

import base64
import hashlib
import html
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from ...core.evaluate import judge
from ...core.receipt import Receipt
from ..decision import Decision, plural
from ..outputs import headline
from ..summary import CallSummary
from . import listing, times
from .chart import LANES, Chart, chart
from .overview import overview

VERSION = 1
_SCRIPTS = ("dom.js", "timeline.js", "times.js", "trends.js", "calls.js", "page.js")


def to_html(decision: Decision, links: Sequence[tuple[str, str]] = (), quality: Mapping[str, Any] | None = None) -> str:
    """`links` come from links.py, and `quality` from trends.py."""
    data: dict[str, Any] = page_data(decision) | {"links": links, "quality": quality}
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    rules = (f"{rule['rule']}: {rule['text']}" for rule in data["decision"]["rules"])
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}",
        title=html.escape(headline(decision)),
        findings="".join(f"<li>{html.escape(rule)}</li>" for rule in rules),
        style=style,
        script=script,
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )


def write_page(out: str, page: str) -> None:
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    Path(out).write_bytes(page.encode())


def page_data(decision: Decision) -> dict[str, Any]:
    calls = decision.read
    everything = calls.summaries
    listed = listing.worst_first(everything)
    drawn = list(islice(listing.in_turn(listed), listing.MAX_TIMELINES))
    unclear = {call.id: call for call in everything if times.limit_is_unclear(call)}
    timed = {call.id: times.timed(call) for call in everything}
    charts: dict[str, Chart | int | None] = dict.fromkeys(call.id for call in drawn)
    room = listing.MAX_MARKS
    for call, stream in calls.streams([*drawn, *unclear.values()]):
        receipt = judge(stream.events, call.policy)
        if not _explains(receipt, call):
            continue
        if unclear.pop(call.id, None):
            timed[call.id] = times.timed(call, receipt)
        if call.id in charts:
            charts[call.id] = drawing = chart(stream.events, receipt)
            if len(drawing.marks) > room:
                charts[call.id] = listing.LEFT_OUT
            else:
                room -= len(drawing.marks)
    if all(each is None for each in charts.values()):
        charts = dict.fromkeys(call.id for call in listed)
    return {
        "version": VERSION,
        "lanes": LANES,
        **overview(decision),
        **times.distributions(everything, timed),
        "unclearCalls": len(unclear),
        **listing.rows(listed, charts),
        "leftOut": list(_left_out(len(everything), len(listed), list(charts.values()))),
    }


def _explains(receipt: Receipt, call: CallSummary) -> bool:
    """Whether these events gave the call's receipt. They may not have, where one id was used for two calls."""
    gates = call.gates
    return all(result[:2] == gates[gate][:2] for gate, result in receipt.gates.items())


def _left_out(total: int, listed: int, charts: list[Chart | int | None]) -> Iterator[str]:
    drawn, absent = sum(isinstance(each, Chart) for each in charts), charts.count(None)
    if listed < total:
        yield f"The list has the worst {listed:,} of {plural(total)}. The figures above count them all."
    if absent == listed > 0:
        yield "Timelines are not available: the source has these calls' receipts, but not the spans behind them."
    elif drawn + absent < listed:
        yield (
            f"To keep this file small, only {drawn:,} of these calls have a timeline, shared among all kinds of "
            "problem. `--workflow`, `--tag` and `--since` narrow a report."
        )
    if 0 < absent < listed:
        yield f"The timeline is not available for {plural(absent)}: the source lacks the spans behind the receipt."


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
