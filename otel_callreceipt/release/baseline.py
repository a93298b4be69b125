"""Whether a build is worse than its baseline.

The unit is the call, since the turns of one call are slow or fast together. All the comparisons share one 5%
chance of a false alarm (Bonferroni).
"""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Literal, NamedTuple

from .decision import MEASURES, Comparison, Counts, Decision, Finding, Group, State, percent, plural
from .stats import fisher, mann_whitney, percentile
from .summary import CHECKS

FALSE_ALARMS = 0.05


class _Test(NamedTuple):
    rule: str
    measure: str
    unit: Literal["rate", "ms"]
    before: float
    now: float | None  # None: it has vanished, and `before` is the share of calls that had it
    p_value: float
    large: bool
    binding: bool = True  # False where the gate is advisory, or no call failed it: then it cannot raise an alarm
    hopeful_p: float = 0  # the p-value if this build's unknowns turn out to be passes


def compare(
    decision: Decision, baseline: Sequence[Group], gaps: Sequence[str], drop: float, slowdown: float, slowdown_ms: float
) -> None:
    """Add the comparisons and their findings to `decision`. `baseline` is all its calls, then each group."""
    decision.baseline = before = baseline[0]
    for problem in gaps[:1] or ([] if before.calls else ["it holds no receipts from another build"]):
        decision.findings.append(Finding("baseline", "open", problem, waits=False))
    if cut := len(before.cut_short) + len(decision.overall.cut_short):
        decision.findings.append(
            Finding("baseline", "open", f"times are missing from {plural(cut, 'receipt')}", waits=False)
        )
    if not before.calls or not decision.overall.calls:
        return
    if before.policy_hashes != decision.overall.policy_hashes:
        decision.notes.append(
            f"the baseline was judged by policy {', '.join(before.policy_hashes)} and this build by "
            f"{', '.join(decision.overall.policy_hashes)}, so a change in a pass rate may come from the policy"
        )

    current = {group.name: group for group in (decision.overall, *decision.groups)}
    tests = [
        (old.name, test)
        for old in baseline
        for test in (
            _tests(old, current[old.name], drop, slowdown, slowdown_ms)
            if old.name in current
            else [_vanished("calls", "calls", len(old.calls), before, decision.overall)]
        )
    ]
    threshold = FALSE_ALARMS / max(sum(test.binding for _, test in tests), 1)
    for name, test in tests:
        worse = test.now is None or (test.binding and test.large and test.p_value <= threshold)
        regressed = worse and test.hopeful_p <= threshold
        decision.comparisons.append(Comparison(*test[1:6], regressed, name))
        if worse:
            state: State = "broken" if regressed else "open"
            message = _describe(test) + ("" if regressed else "; the calls whose result is unknown would settle it")
            decision.findings.append(Finding(f"baseline.{test.rule}", state, message, group=name, waits=False))
    if not any(finding.rule.startswith("baseline") for finding in decision.findings):
        decision.findings.append(Finding("baseline", "holds", f"no clear regression from {plural(len(before.calls))}"))


def _tests(old: Group, new: Group, drop: float, slowdown: float, slowdown_ms: float) -> Iterator[_Test]:
    for check in CHECKS:
        was, now = old.gates[check], new.gates[check]
        if was.passed + was.failed and not now.passed + now.failed:
            pending = check == "outcome" and not all(profile.final for profile in new.profiles)
            yield _vanished(check, f"{check} results", was.passed + was.failed, old, new)._replace(hopeful_p=pending)
        elif was.rate is not None and now.rate is not None:
            binding = check not in new.advisory and min(was.rate, now.rate) < 1
            chance, large = _fall(was, now.passed, now.total, drop)
            hopeful, still_large = _fall(was, now.passed + now.unknown, now.total, drop)
            figures = was.rate, now.rate, chance, large, binding, hopeful if still_large else 1
            yield _Test(check, f"{check} pass rate", "rate", *figures)
    for measure in MEASURES:
        (old_medians, old_tails), (medians, tails) = _per_call(old, measure), _per_call(new, measure)
        if old_medians and not medians:
            yield _vanished(measure, measure, len(old_medians), old, new)
        elif old_medians:
            for part, earlier, later in (("median", old_medians, medians), ("p95", old_tails, tails)):
                if part == "median" or (old_tails, tails) != (old_medians, medians):  # else one time a call
                    before, after = median(earlier), median(later)
                    large = after - before > max(slowdown_ms, slowdown * before)
                    chance = mann_whitney(later, earlier)
                    yield _Test(f"{measure}.{part}", f"{measure} {part}", "ms", before, after, chance, large)


def _fall(was: Counts, passed: int, total: int, drop: float) -> tuple[float, bool]:
    """The chance of so low a rate by luck, and whether the fall is large."""
    chance = fisher(total - passed, total, was.total - was.passed, was.total)
    return chance, round(was.passed / was.total - passed / total, 9) > drop


def _per_call(group: Group, measure: str) -> tuple[list[float], list[float]]:
    medians, tails = [], []
    for call in group.calls:
        if values := getattr(call.details, measure):
            medians.append(median(values))
            tails.append(percentile(values, 95))
    return medians, tails


def _vanished(rule: str, measure: str, had: int, old: Group, new: Group) -> _Test:
    chance = fisher(had, len(old.calls), 0, len(new.calls))
    return _Test(rule, measure, "rate", had / len(old.calls), None, chance, large=True)


def _describe(test: _Test) -> str:
    if test.now is None:
        had = "were in this group" if test.rule == "calls" else f"had {test.measure}"
        return f"{percent(test.before)} of the baseline's calls {had}, and this build has none"
    if test.unit == "rate":
        return f"{test.measure} fell from {percent(test.before)} to {percent(test.now)} (p = {test.p_value:.2g})"
    figure = " ".join(reversed(test.measure.split())).replace("_ms", " time")
    return f"a typical call's {figure} rose from {test.before:.0f} to {test.now:.0f} ms (p = {test.p_value:.2g})"
