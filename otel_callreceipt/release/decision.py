"""What the release gate found. Every output is drawn from this, so none can be greener than the exit code."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Literal, NamedTuple

from .calls import Calls
from .stats import percentiles, wilson
from .summary import CHECKS, CallSummary, Profile

State = Literal["holds", "open", "broken"]  # open: the evidence does not settle it
MAX_EXAMPLES = 20
MEASURES = ("response_ms", "stop_ms")


class Example(NamedTuple):
    """A call behind a finding."""

    call_id: str
    trace_id: str | None
    text: str
    reason: str | None = None
    measured_ms: float | None = None
    limit_ms: float | None = None


@dataclass
class Finding:
    """One rule's answer."""

    rule: str  # such as `min_pass_rate.outcome`
    state: State
    message: str
    calls: list[Example] = field(default_factory=list)  # the first MAX_EXAMPLES
    call_count: int = 0
    more_calls: int | None = None  # how many more would settle it
    group: str | None = None
    waits: bool = True  # whether `--wait` should read on while it is open

    @property
    def title(self) -> str:
        return f"{self.rule} [{self.group}]" if self.group else self.rule


class Counts(NamedTuple):
    passed: int = 0
    failed: int = 0
    unknown: int = 0
    skipped: int = 0

    @property
    def total(self) -> int:
        """The calls that the rate is over."""
        return self.passed + self.failed + self.unknown

    @property
    def rate(self) -> float | None:
        return self.passed / self.total if self.total else None

    def interval(self, confidence: float) -> tuple[float, float]:
        return wilson(self.passed, self.total, confidence)


class Times(NamedTuple):
    samples: int
    p50: float | None = None
    p95: float | None = None
    max: float | None = None


class Group:
    """Some calls and their figures. `name` is None for all the calls, else such as `workflow=booking`."""

    def __init__(self, name: str | None, calls: Sequence[CallSummary]) -> None:
        self.name, self.calls = name, calls
        self.profiles: Counter[Profile] = Counter(call.profile for call in calls)

    def counts(self, check: str, *, advisory: bool = True) -> Counts:
        """For a gate or `terminal`. Without `advisory`, calls whose policy makes it advisory are left out."""
        index, found = CHECKS.index(check), Counter[str]()
        for profile, count in self.profiles.items():
            if advisory or check not in profile.policy.advisory:
                found[profile.statuses[index]] += count
        return Counts(found["pass"], found["fail"], found["unknown"], found["skipped"])

    @cached_property
    def gates(self) -> dict[str, Counts]:
        return {check: self.counts(check) for check in CHECKS}

    @cached_property
    def advisory(self) -> list[str]:
        """The gates that are advisory for every call."""
        return [c for c in CHECKS if self.profiles and all(c in profile.policy.advisory for profile in self.profiles)]

    @cached_property
    def verdicts(self) -> dict[str, int]:
        found = Counter[str]()
        for profile, count in self.profiles.items():
            found[profile.verdict.value] += count
        return dict(found.most_common())

    @cached_property
    def policy_hashes(self) -> list[str]:
        return sorted({profile.policy_hash or "unknown" for profile in self.profiles})

    @cached_property
    def cut_short(self) -> list[CallSummary]:
        """The calls whose receipt counts more times than it lists."""
        return [call for call in self.calls if not call.details.whole]

    @cached_property
    def times(self) -> dict[str, Times]:
        """By measure, over all turns."""
        return {measure: self._times(measure) for measure in MEASURES}

    def _times(self, measure: str) -> Times:
        def values() -> Iterable[float]:
            return chain.from_iterable(getattr(call.details, measure) for call in self.calls)

        count, figures = percentiles(values, (50, 95, 100))
        return Times(count, *figures)


class Comparison(NamedTuple):
    """One figure of this build beside the baseline's."""

    measure: str  # such as `outcome pass rate` or `response_ms p95`
    unit: Literal["rate", "ms"]
    baseline: float
    current: float | None  # None: it has vanished
    p_value: float
    regressed: bool
    group: str | None = None


@dataclass
class Decision:
    read: Calls
    overall: Group
    groups: list[Group]
    findings: list[Finding]
    confidence: float  # of the intervals
    notes: list[str] = field(default_factory=list)
    baseline: Group | None = None
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def problems(self) -> list[Finding]:
        """The broken rules, then the open ones."""
        return [finding for state in ("broken", "open") for finding in self.findings if finding.state == state]

    @property
    def exit_code(self) -> int:
        states = {finding.state for finding in self.findings}
        return 1 if "broken" in states else 3 if "open" in states or not self.overall.calls else 0

    @property
    def result(self) -> str:
        return {0: "ship", 1: "blocked", 3: "not_enough_evidence"}[self.exit_code]


def plural(count: int, noun: str = "call") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(rate: float) -> str:
    """Never rounded up to 100%, or down to 0%."""
    return f"{rate if rate in (0, 1) else min(max(rate, 0.001), 0.999):.1%}".replace(".0%", "%")
