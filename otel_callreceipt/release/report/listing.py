"""Which calls the page lists, which of them get a timeline, and each one's row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from ...core.events import GATES
from ...core.policy import SEVERITIES
from ...core.receipt import Verdict
from ..summary import CHECKS, CallSummary
from .chart import Chart, explain

MAX_LISTED = 20_000
MAX_TIMELINES = 1_000
MAX_MARKS = 100_000  # over all timelines
LEFT_OUT = 0  # in place of a chart; None stands for one that the source cannot give


def worst_first(calls: Sequence[CallSummary]) -> list[CallSummary]:
    """At most MAX_LISTED. Within a severity the kinds of problem take turns, so that a common one buries none."""
    levels: dict[tuple[int, bool], list[CallSummary]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: (-_excess(call), -call.time_ns, call.id)):
        levels[-SEVERITIES.index(call.severity), call.verdict is Verdict.HEALTHY].append(call)
    return list(islice(chain.from_iterable(in_turn(levels[level]) for level in sorted(levels)), MAX_LISTED))


def in_turn(calls: Iterable[CallSummary]) -> Iterator[CallSummary]:
    """One call of each kind of problem, then a second of each, and so on. Healthy calls are a kind too."""
    kinds: dict[tuple[object, ...], list[CallSummary]] = defaultdict(list)
    for call in calls:
        profile = call.profile  # the last reason: a lost booking is not filed under the slow turn before it
        kinds[next(filter(None, reversed(profile.reasons)), None), profile.statuses[-1]].append(call)
    return (call for calls in zip_longest(*kinds.values()) for call in calls if call)


def _excess(call: CallSummary) -> float:
    """How many times over its limit the call's worst measurement is."""
    if not any(call.profile.reasons):
        return 0
    return max(((found[0] or 0) / (found[1] or 1) for found in call.details.findings.values()), default=0)


def rows(calls: Sequence[CallSummary], charts: Mapping[str, Chart | int | None]) -> dict[str, Any]:
    labels: dict[tuple[str, ...], int] = {}
    listed = []
    for call in calls:
        profile = call.profile
        names = (*filter(None, [call.workflow]), *(f"{name}={value}" for name, value in profile.labels.tags))
        statuses = dict(zip(CHECKS, profile.statuses, strict=True))
        reasons = dict(zip(CHECKS, (*profile.reasons, f"terminal_{profile.terminal_status or 'missing'}"), strict=True))
        sentences = explain(call.gates, statuses["terminal"], call.policy.advisory)
        findings = [(check, statuses[check], reasons[check] or statuses[check], s) for check, s in sentences.items()]
        listed.append(
            (
                call.id,
                call.trace_id,
                call.time_ns // 10**9,
                labels.setdefault(names, len(labels)),
                call.verdict,
                call.severity,
                "".join(statuses[gate][0] for gate in GATES),
                findings,
                charts.get(call.id, LEFT_OUT),
            )
        )
    return {"calls": listed, "labels": list(labels)}
