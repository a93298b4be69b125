"""`[release]`, and its rules applied to calls."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field

from ..core.events import GATES, Gate
from ..core.policy import Milliseconds
from ..core.table import Table, respell
from .baseline import compare
from .calls import Calls
from .decision import MAX_EXAMPLES, Decision, Example, Finding, Group, State, percent, plural
from .stats import passes_needed
from .summary import CHECKS, CallSummary

if TYPE_CHECKING:
    from ..quality.rule import QualityRule

_Rate = Annotated[float, Field(strict=True, ge=0, le=1)]


def _rates(value: object) -> object:
    if not isinstance(value, Mapping):
        raise ValueError("give a rate for each gate that may fail, such as { turn_timing = 0.9 }")
    return respell(value, CHECKS)


def _gates(value: object) -> object:
    names = [value] if isinstance(value, str) else value
    return list(respell(dict.fromkeys(map(str, names)), GATES)) if isinstance(names, list | tuple) else value


class Release(Table):
    min_calls: Annotated[int, Field(strict=True, ge=1)] = 1
    min_pass_rate: Annotated[Mapping[Gate | Literal["terminal"], _Rate], BeforeValidator(_rates)] = {}
    max_response_p95_ms: Milliseconds | None = None
    max_interrupt_stop_p95_ms: Milliseconds | None = None
    exercised: Annotated[tuple[Gate, ...], BeforeValidator(_gates)] = ()
    confidence: Annotated[float, Field(strict=True, ge=0.5, le=0.999999)] | None = None
    min_quality: Mapping[str, Annotated[float, Field(strict=True, ge=1, le=5)]] = {}
    min_rate_drop: _Rate = 0.05  # these three: the least change from a baseline that counts as a regression
    min_slowdown: Annotated[float, Field(strict=True, ge=0, le=100)] = 0.1
    min_slowdown_ms: Milliseconds = 50


def decide(
    calls: Calls,
    release: Release | None = None,
    *,
    by: Sequence[str] = (),
    expect_calls: int | None = None,
    baseline: Calls | None = None,
    quality: "QualityRule | None" = None,
) -> Decision:
    """`by` holds `workflow` or the names of tags."""
    release = release or Release()
    overall, *groups = everything = _groups(calls.summaries, by)
    decision = Decision(calls, overall, groups, list(_evidence(calls, expect_calls)), release.confidence or 0.95)
    for group in everything:
        for finding in chain(_apply(release, group), _scores(quality, group) if quality and group.calls else ()):
            finding.group = group.name
            finding.waits |= bool(calls.judged_again)  # details may reach a backend later than receipts do
            decision.findings.append(finding)
    for name in by:
        if overall.calls and not any(_label(call, name) for call in overall.calls):
            decision.findings.append(Finding("by", "open", f"no call has a {name!r} to group by", waits=False))

    decision.notes += calls.sources.notes
    if calls.left_out:
        decision.notes.append(f"{plural(calls.left_out)} did not match the selection")
    if calls.judged_again:
        decision.notes.append(f"{plural(calls.judged_again)} had evidence newer than the receipt, and got a new one")
    if len(runs := {profile.labels.run for profile in overall.profiles}) > 1:
        decision.notes.append(f"the calls come from {len(runs):,} runs; --run chooses one")
    if expect_calls and len(overall.calls) > expect_calls:
        decision.notes.append("there are more receipts than calls placed; --run or --calls keeps other runs out")
    if len(overall.policy_hashes) > 1:
        decision.notes.append(f"the calls were judged by different policies: {', '.join(overall.policy_hashes)}")
    if baseline:
        limits = release.min_rate_drop, release.min_slowdown, release.min_slowdown_ms
        compare(decision, _groups(_earlier(baseline, calls), by), baseline.gaps, *limits)
        decision.notes += [f"baseline: {note}" for note in baseline.sources.notes]
        if baseline.cut:
            decision.notes.append(f"baseline: a file holds only part of {plural(len(baseline.cut))}")
        if baseline.unfinished:
            decision.notes.append(f"baseline: {plural(len(baseline.unfinished))} left no receipt")
    return decision


def _earlier(baseline: Calls, calls: Calls) -> list[CallSummary]:
    """The baseline less this build's own receipts, beside which no change would show."""
    own = {call.id: call.packed for call in calls.summaries}
    return [call for call in baseline.summaries if own.get(call.id) != call.packed or not call.details.source]


def _label(call: CallSummary, name: str) -> str | None:
    return call.workflow if name == "workflow" else call.tags.get(name)


def _groups(calls: Sequence[CallSummary], by: Sequence[str]) -> list[Group]:
    groups = [Group(None, calls)]
    for name in dict.fromkeys(by):
        members: dict[str, list[CallSummary]] = {}
        for call in calls:
            members.setdefault(f"{name}={_label(call, name) or '(none)'}", []).append(call)
        groups += [Group(label, members[label]) for label in sorted(members)]
    return groups


def _evidence(calls: Calls, expect_calls: int | None) -> Iterator[Finding]:
    """Whether everything that should be here is."""
    for gap in calls.gaps[:MAX_EXAMPLES]:
        yield Finding("sources", "open", gap)
    if len(calls.gaps) > MAX_EXAMPLES:
        yield Finding("sources", "open", f"and {plural(len(calls.gaps) - MAX_EXAMPLES, 'more gap')}")
    if cut := calls.cut:
        examples = [Example(call.id, call.trace_id, "some of its spans are missing") for call in cut[:MAX_EXAMPLES]]
        message = f"a file was cut or lost lines: it holds only part of {plural(len(cut))}, and may lack others"
        yield Finding("sources", "open", message, examples, len(cut))
    if unfinished := calls.unfinished:
        examples = [Example(call.id, call.trace_id, "no receipt") for call in unfinished[:MAX_EXAMPLES]]
        yield Finding(
            "receipts", "open", f"{plural(len(unfinished))} started and left no receipt", examples, len(unfinished)
        )
    count = len(calls.summaries)
    if expect_calls is not None:
        yield _enough("expect_calls", count, expect_calls, "placed")
    if (listed := calls.selection.calls) is not None:
        finding = _enough("calls", count, len(listed), "listed")
        absent = sorted(listed.keys() - {call.id for call in calls.summaries}, key=listed.__getitem__)
        finding.call_count = len(absent)
        finding.calls = [
            Example(c, None, f"line {listed[c]} of the list has no receipt") for c in absent[:MAX_EXAMPLES]
        ]
        if not count and calls.left_out:
            finding.message += " (is CALLRECEIPT_SECRET, or the ledger, the one that the agent used?)"
        yield finding


def _enough(rule: str, count: int, wanted: int, word: str) -> Finding:
    message = f"{plural(count, 'receipt')}, {wanted:,} {word}"
    return (
        Finding(rule, "holds", message)
        if count >= wanted
        else Finding(rule, "open", message, more_calls=wanted - count)
    )


def _apply(release: Release, group: Group) -> Iterator[Finding]:
    yield _enough("min_calls", len(group.calls), release.min_calls, "needed")
    if not group.calls:
        return
    rates: Mapping[str, float] = {str(check): rate for check, rate in release.min_pass_rate.items()}
    for check in CHECKS:
        if check in rates or check not in group.advisory:
            yield _pass_rate(group, check, rates.get(check), release.confidence)
    for gate in dict.fromkeys(("turn_timing", *release.exercised)):
        counts = group.gates[gate]
        judged = counts.passed + counts.failed
        yield Finding(
            f"exercised.{gate}", "holds" if judged else "open", f"{plural(judged)} passed or failed this gate"
        )
    if release.max_response_p95_ms is not None:
        yield _p95(group, "max_response_p95_ms", "response_ms", release.max_response_p95_ms)
    if release.max_interrupt_stop_p95_ms is not None:
        yield _p95(group, "max_interrupt_stop_p95_ms", "stop_ms", release.max_interrupt_stop_p95_ms)
    waiting = {p for p in group.profiles if not p.final and ("outcome" in rates or "outcome" not in p.policy.advisory)}
    if count := sum(group.profiles[profile] for profile in waiting):
        pending = (Example(c.id, c.trace_id, "not final", "pending") for c in group.calls if c.profile in waiting)
        yield Finding(
            "pending", "open", f"an outcome is pending for {plural(count)}", list(islice(pending, MAX_EXAMPLES)), count
        )


def _scores(quality: "QualityRule", group: Group) -> Iterator[Finding]:
    """These are rules like any other, so a good score lifts no gate."""
    calls = {call.id: call for call in group.calls}
    for found in quality.check(calls):
        rule = f"min_quality.{found.metric}"
        if found.status == "met":
            yield Finding(rule, "holds", found.message)
            continue
        low = [(call_id, f"counts as {score:.2f}") for call_id, score in found.below]
        unscored = [(call_id, "no score") for call_id in found.unscored]
        behind = unscored if found.status == "open" and unscored else low
        examples = [Example(call_id, calls[call_id].trace_id, text) for call_id, text in behind[:MAX_EXAMPLES]]
        yield Finding(rule, found.status, found.message, examples, len(behind))


def _pass_rate(group: Group, check: str, given: float | None, confidence: float | None) -> Finding:
    """A rate that was asked for holds for advisory calls too, and needs at least one call to be measured."""
    rule, wanted = f"min_pass_rate.{check}", 1.0 if given is None else given
    counts = group.counts(check, advisory=given is not None)
    if counts.rate is None:
        return Finding(rule, "open" if given else "holds", "no call exercised it")
    message = f"{counts.passed:,} of {counts.total:,} passed ({percent(counts.rate)}), {wanted * 100:.10g}% needed"
    if counts.rate >= wanted:
        if confidence is None or wanted == 1 or (least := counts.interval(confidence)[0]) >= wanted:
            return Finding(rule, "holds", message)
        more = passes_needed(counts.passed, counts.total, wanted, confidence)
        message += f"; that shows only {percent(least)} at {confidence * 100:.10g}% confidence"
        return Finding(rule, "open", message, more_calls=more)

    state: State = "open" if (counts.passed + counts.unknown) / counts.total >= wanted else "broken"
    if counts.unknown:
        message += f"; {counts.unknown:,} unknown"
    index = CHECKS.index(check)

    def having(status: str) -> Iterator[CallSummary]:
        counted = (p for p in group.profiles if given is not None or check not in p.policy.advisory)
        profiles = {profile for profile in counted if profile.statuses[index] == status}
        return (call for call in (group.calls if profiles else ()) if call.profile in profiles)

    examples = [_example(call, check) for call in islice(chain(having("fail"), having("unknown")), MAX_EXAMPLES)]
    return Finding(rule, state, message, examples, counts.failed + counts.unknown, waits=False)


def _example(call: CallSummary, check: str) -> Example:
    for gate, result in call.gates.items():
        if gate == check:
            return Example(
                call.id, call.trace_id, result.describe(), result.reason, result.measured_ms, result.limit_ms
            )
    if call.profile.statuses[-1] == "fail":
        return Example(call.id, call.trace_id, "the call ended as failed", "failed")
    return Example(call.id, call.trace_id, "nothing shows how the call ended", "not_observed")


def _p95(group: Group, rule: str, measure: str, limit: float) -> Finding:
    times = group.times[measure]
    if cut := group.cut_short:
        examples = [Example(call.id, call.trace_id, "its list of times is cut short") for call in cut[:MAX_EXAMPLES]]
        return Finding(
            rule, "open", f"times are missing from {plural(len(cut), 'receipt')}", examples, len(cut), waits=False
        )
    if times.p95 is None:
        return Finding(rule, "open", "nothing was measured")
    message = f"p95 is {times.p95:.10g} ms over {plural(times.samples, 'time')}, limit {limit:.10g} ms"
    if times.p95 <= limit:
        return Finding(rule, "holds", message)

    def slowest(call: CallSummary) -> float:
        return float(max(getattr(call.details, measure), default=0))

    over = [call for call in group.calls if slowest(call) > limit]
    examples = [
        Example(call.id, call.trace_id, f"{slowest(call):.10g} ms, limit {limit:.10g} ms", "slow", slowest(call), limit)
        for call in heapq.nlargest(MAX_EXAMPLES, over, key=slowest)
    ]
    return Finding(rule, "broken", message, examples, len(over))
