"""Results as lines for a terminal."""

from collections.abc import Iterator, Sequence

from ..core.columns import aligned
from .figures import Figures, Report
from .scoring import Scored

_MISSING = {
    "refused": "the judge declined; --retry-missing asks again",
    "invalid": "the answer was cut off, or not the JSON that was asked for; --retry-missing asks again",
    "too_long": "the transcript exceeds the model's context or max_characters, and is never cut",
    "no_conversation": "the caller said nothing",
    "error": "the request failed; run this again to retry",
}


def score_lines(result: Scored, out: str) -> Iterator[str]:
    scored, calls = sum(row.score is not None for row in result.scores), len({row.call_id for row in result.scores})
    yield f"{scored} of {len(result.scores)} scores are in {out} (calls: {calls}, answers reused: {result.reused})"
    for reason, count in result.missing.items():
        first = next(row.call_id for row in result.scores if row.score is None and (row.missing or "invalid") == reason)
        causes = f" ({', '.join(result.errors)})" if reason == "error" else ""
        yield f"{count} missing as {reason}{causes}, first in call {first}: {_MISSING.get(reason, 'no score')}"


def report_lines(report: Report, *, detail: bool) -> Iterator[str]:
    """With `detail`, each metric's trend and worst calls as well."""
    yield f"Scores from {report.since} to {report.as_of}, on a scale of 1 to 5"
    yield from _table(
        ("metric", "calls", "missing", "judge", "adjusted", "labels", "people", "estimate (95%)"),
        [
            (
                name,
                str(each.calls),
                str(each.missing),
                _figure(each.auto_mean),
                _figure(each.adjusted_mean),
                str(each.labelled),
                _figure(each.human_mean),
                f"{fleet.mean:.2f} ({fleet.low:.2f} to {fleet.high:.2f})" if (fleet := each.estimate) else "-",
            )
            for name, each in report.metrics.items()
        ],
    )
    labelled = {name: each for name, each in report.metrics.items() if each.mean_gap is not None}
    if labelled:
        yield ""
        yield f"People less the judge, from {report.window_start}"
        heading = ("metric", "above", "below", "upper", "lower", "mean gap", "band", "kappa", "correlation")
        yield from _table(heading, [(name, *_gaps(each)) for name, each in labelled.items()])
    if detail:
        for name, each in report.metrics.items():
            yield from _detail(name, each, report.by)

    about: dict[str, list[str]] = {}  # the metrics that each note is about
    for name, each in report.metrics.items():
        for note in [*filter(None, [each.unadjusted_because]), *each.notes]:
            about.setdefault(note, []).append(name)
    if about or report.notes:
        yield ""
    for note, names in about.items():
        yield f"{'All metrics' if len(names) == len(report.metrics) > 1 else ', '.join(names)}: {note}"
    yield from report.notes


def _gaps(each: Figures) -> Iterator[str]:
    yield from map(str, (each.gaps_above, each.gaps_below))
    yield from (
        _figure(gap, "+") for gap in (each.upper_deviation, each.lower_deviation, each.mean_gap, each.error_band)
    )
    yield _figure(each.agreement.kappa if each.agreement else None)
    yield _figure(each.agreement.correlation if each.agreement else None)


def _detail(name: str, each: Figures, by: str) -> Iterator[str]:
    if not each.calls:
        return
    yield ""
    yield name
    yield from _table(
        (by, "calls", "judge", "adjusted", "lower", "upper", "people"),
        [
            (
                str(p.start),
                str(p.calls),
                *map(_figure, (p.auto_mean, p.adjusted_mean, p.lower_line, p.upper_line, p.human_mean)),
            )
            for p in each.trend
        ],
    )
    if each.worst:
        yield from _table(
            ("worst calls", "judge", "adjusted", "people"),
            [(call.call_id, *map(_figure, (call.score, call.adjusted, call.human))) for call in each.worst],
        )


def _figure(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.2f}"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    return aligned([heading, *rows])
