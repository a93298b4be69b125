"""The top of the page: the release gate's own decision, and the five gates."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from ...core.events import GATES
from ...core.receipt import REASONS
from ..decision import Decision, Finding, plural
from ..outputs import HEADLINES, call_lines, headline, sentence

_GATES = (
    ("Reachability", "reach", "Did the call connect?"),
    ("Turn timing", "timing", "Did it answer in time?"),
    ("Interruption", "interrupt", "Did it yield to the caller?"),
    ("Tool effect", "effect", "Did each action settle?"),
    ("Outcome", "outcome", "Does the result exist?"),
)
_RULE_GATES = {  # for the parts of a rule's name that are not a gate's own
    "max_response_p95_ms": "turn_timing",
    "response_ms": "turn_timing",
    "max_interrupt_stop_p95_ms": "interruption",
    "stop_ms": "interruption",
    "pending": "outcome",
}
_STATUSES = {"broken": "fail", "open": "unknown", "holds": "pass"}
_MAX_RULES = 200


def overview(decision: Decision) -> dict[str, Any]:
    problems = decision.problems
    omitted = [f"Left out: {plural(len(problems) - _MAX_RULES, 'more rule')}."] * (len(problems) > _MAX_RULES)
    comparisons = [each._asdict() for each in decision.comparisons if each.group is None or each.regressed]
    return {
        "scope": list(_scope(decision)),
        "decision": {
            "status": {0: "pass", 1: "fail", 3: "unknown"}[decision.exit_code],
            "word": HEADLINES[decision.exit_code].capitalize(),
            "detail": headline(decision).partition(": ")[2].split(", ", 1),
            "rules": [_rule(finding) for finding in (problems or decision.findings)[:_MAX_RULES]],
            "notes": [f"{note[0].upper()}{note[1:]}." for note in decision.notes[:_MAX_RULES]] + omitted,
        },
        "confidence": decision.confidence,
        "gates": [_gate(decision, index) for index in range(len(GATES))],
        "baseline": decision.baseline and {"calls": len(decision.baseline.calls), "rows": comparisons},
    }


def _scope(decision: Decision) -> Iterator[str]:
    overall = decision.overall
    for noun in ("service", "run"):
        given = {getattr(profile.labels, noun) for profile in overall.profiles}
        if names := [name for name in given if name and not name.startswith("unknown_service")]:
            yield f"{noun} {names[0]}" if len(names) == 1 else plural(len(names), noun)
    if times := [call.time_ns // 10**9 for call in overall.calls if call.time_ns]:
        first, last = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}" for time in (min(times), max(times)))
        yield f"{first} UTC" if first == last else f"{first} to {last.removeprefix(first[:11])} UTC"


def _is_about(gate: str, finding: Finding) -> bool:
    return any(_RULE_GATES.get(part, part) == gate for part in finding.rule.split("."))


def _rule(finding: Finding) -> dict[str, Any]:
    unlisted = finding.rule in ("receipts", "calls", "sources")  # the list of calls cannot show these
    return {
        "status": _STATUSES[finding.state],
        "rule": finding.title,
        "text": sentence(finding),
        "calls": list(call_lines(finding)) if unlisted else [],
    }


def _gate(decision: Decision, index: int) -> dict[str, Any]:
    name, (title, short, question) = GATES[index], _GATES[index]
    counts = decision.overall.gates[name]
    states = [finding.state for finding in decision.problems if _is_about(name, finding)]
    advisory = name in decision.overall.advisory
    reasons = Counter[tuple[str, str]]()
    for profile, count in decision.overall.profiles.items():
        if (status := profile.statuses[index]) in ("fail", "unknown"):
            reasons[profile.reasons[index] or status, status] += count
    return {
        "name": name,
        "title": title,
        "short": short,
        "question": question,
        "status": _STATUSES[states[0]] if states else "pass" if counts.total and not advisory else "skipped",
        "advisory": advisory,
        "counts": dict(zip(("pass", "fail", "unknown", "skipped"), counts, strict=True)),
        "rate": counts.rate,
        "interval": counts.interval(decision.confidence),
        "reasons": [(*key, count, REASONS.get(key[0], "")) for key, count in reasons.most_common()],
    }
