"""A calibration as one TOML document: the figures are comments, so all of it can be pasted or redirected."""

import textwrap
from collections.abc import Iterator, Sequence

from ...core.columns import aligned
from ..decision import percent, plural
from .figures import PERCENTS, Calibration, Candidate, Percentile, Row
from .measured import TOOL

_WIDTH = 108
_TITLES = {"response_ms": "Response times", "stop_ms": "Stop times"}


def to_text(found: Calibration) -> str:
    comments = ("".join(c if c.isprintable() else "?" for c in f"# {line}".rstrip()) for line in _comments(found))
    return "\n".join([*comments, "", found.policy])


def _comments(found: Calibration) -> Iterator[str]:
    yield f"Limits that {percent(found.pass_rate)} of calls meet, from {plural(found.calls)}. Intervals are 95%."
    for measure, rows in found.times.items():
        if rows:
            headings = [f"{_TITLES[measure]}, ms", "calls", "times", *(f"p{each}" for each in PERCENTS), "calls over"]
            yield from _table([headings, *map(_row, rows)])
    yield from ("", "?: too few calls to bound it. Calls over: those that miss a limit of the policy below.")
    yield "Each candidate below is tried on the calls of every workflow, including those that get their own limits."
    if TOOL in found.candidates:
        yield "A call can miss either response limit, so each is suggested higher than it would be alone."
    for key, candidates in found.candidates.items():
        yield from _table(
            [[key, f"fails, of {plural(candidates[0].calls)}", "share", "interval", ""], *map(_candidate, candidates)]
        )

    forecast = [["Under the policy below", "calls", "fail", "share", "unknown", ""]]
    for name, gate in found.gates.items():
        share = percent(gate.failed / gate.judged) if gate.judged else "-"
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in gate.reasons.items())
        forecast.append([name, f"{gate.judged:,}", f"{gate.failed:,}", share, f"{gate.unknown:,}", reasons])
    yield from _table(forecast)
    closing = (
        f"In all, {found.not_healthy:,} of {plural(found.calls)} ({percent(found.not_healthy / found.calls)}) would "
        "not be healthy. `callreceipt gate` blocks on one failed call, unless [release] min_pass_rate allows some.",
        *found.notes,
        "These limits describe the calls as they are, not as callers would like them. Paste the tables in place of "
        f"[policy] and [workflow.*] in callreceipt.toml. Their other keys come from {found.based_on}.",
    )
    for paragraph in closing:
        yield from ("", *textwrap.wrap(paragraph, _WIDTH))


def _row(row: Row) -> list[str]:
    over = "" if row.over is None else percent(row.over / row.calls)
    return [row.group, f"{row.calls:,}", f"{row.times:,}", *map(_percentile, row.percentiles), over]


def _percentile(found: Percentile) -> str:
    low, high = ("?" if bound is None else f"{bound:.0f}" for bound in (found.low, found.high))
    return f"{found.ms:.0f} ({low}-{high})"


def _candidate(each: Candidate) -> list[str]:
    interval = " to ".join(map(percent, each.interval))
    return [f"{each.limit_ms:.10g}", f"{each.over:,}", percent(each.over / each.calls), interval, ", ".join(each.roles)]


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield ""
    yield from aligned(rows)
