"""Whether a build is worse than its baseline.

The unit is the call, since the turns of one call are slow or fast together. All the comparisons share one 5%
chance of a false alarm (Bonferroni).
"""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Literal, NamedTuple

from .decision import MEASURES, Comparison, Decision, Finding, Group, percent, plural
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


def compare(
    decision: Decision, baseline: Sequence[Group], gaps: Sequence[str], drop: float, slowdown: float, slowdown_ms: float
) -> None:
    """Add the comparisons and their findings to `decision`. `baseline` is all its calls, then each group."""
    decision.baseline = before = baseline[0]
    for problem in gaps[:1] or ([] if before.calls else ["it holds no receipts"]):
        decision.findings.append(Finding("baseline", "open", problem, waits=False))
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
        clear = test.p_value <= threshold or (test.now is None and test.before == 1)
        regressed = test.binding and test.large and clear
        decision.comparisons.append(Comparison(*test[1:6], regressed, name))
        if regressed or (test.now is None and test.binding):
            state: Literal["broken", "open"] = "broken" if regressed else "open"
            decision.findings.append(Finding(f"baseline.{test.rule}", state, _describe(test, regressed), group=name))
    if not any(finding.rule.startswith("baseline") for finding in decision.findings):
        decision.findings.append(Finding("baseline", "holds", f"no clear regression from {plural(len(before.calls))}"))


def _tests(old: Group, new: Group, drop: float, slowdown: float, slowdown_ms: float) -> Iterator[_Test]:
    for check in CHECKS:
        was, now = old.gates[check], new.gates[check]
        if was.passed + was.failed and not now.passed + now.failed:
            yield _vanished(check, f"{check} results", was.passed + was.failed, old, new)
        elif was.rate is not None and now.rate is not None:
            misses = now.total - now.passed
            chance = fisher(misses, now.total, was.total - was.passed, was.total)
            binding = check not in new.advisory and bool(misses or was.rate < 1)
            large = round(was.rate - now.rate, 9) > drop
            yield _Test(check, f"{check} pass rate", "rate", was.rate, now.rate, chance, large, binding)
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


def _describe(test: _Test, regressed: bool) -> str:
    if test.now is None:
        doubt = "" if regressed else "; that may be chance, so place calls that exercise it"
        return f"{percent(test.before)} of the baseline's calls had {test.measure}, and this build has none{doubt}"
    if test.unit == "rate":
        return f"{test.measure} fell from {percent(test.before)} to {percent(test.now)} (p = {test.p_value:.2g})"
    return f"a typical call's {test.measure} rose from {test.before:.0f} to {test.now:.0f} ms (p = {test.p_value:.2g})"
