"""A decision as JSON, JUnit XML and Markdown, and the rows that the terminal shares with them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from .decision import Comparison, Decision, Finding, Group, percent, plural

HEADLINES = {0: "SHIP", 1: "BLOCKED", 2: "ERROR", 3: "NOT ENOUGH EVIDENCE"}
_MEASURE_NAMES = {"response_ms": "response", "stop_ms": "interruption stop"}
_MARKDOWN_FINDINGS = 100  # keeps a summary under GitHub's 1 MiB


def headline(decision: Decision) -> str:
    states = [finding.state for finding in decision.findings]
    parts = [f"{plural(states.count(state), 'rule')} {state}" for state in ("broken", "open") if state in states]
    rules = ", ".join(parts) or "every rule holds"
    return f"{HEADLINES[decision.exit_code]}: {plural(len(decision.overall.calls))}, {rules}"


def gate_rows(group: Group, confidence: float) -> list[list[str]]:
    rows = [["gate", "pass", "fail", "unknown", "skipped", "rate", f"{confidence * 100:.10g}% interval"]]
    for check, counts in group.gates.items():
        figures = ["-", "-"]
        if counts.rate is not None:
            figures = [percent(counts.rate), " to ".join(map(percent, counts.interval(confidence)))]
        rows.append([check + " (advisory)" * (check in group.advisory), *(f"{n:,}" for n in counts), *figures])
    return rows


def time_rows(group: Group) -> list[list[str]]:
    rows = [
        [_MEASURE_NAMES[measure], f"{times.samples:,}", *(f"{value:.0f}" for value in times[1:])]
        for measure, times in group.times.items()
        if times.samples
    ]
    return [["times", "count", "p50 ms", "p95 ms", "max ms"], *rows] if rows else []


def group_rows(decision: Decision) -> list[list[str]]:
    states = {finding.group: finding.state for finding in reversed(decision.problems)}
    rows = [
        [str(g.name), f"{len(g.calls):,}", f"{g.verdicts.get('healthy', 0):,}", states.get(g.name, "holds")]
        for g in decision.groups
    ]
    return [["group", "calls", "healthy", "rules"], *rows] if rows else []


def baseline_rows(decision: Decision) -> list[list[str]]:
    def figure(comparison: Comparison, value: float | None) -> str:
        return "none" if value is None else percent(value) if comparison.unit == "rate" else f"{value:.0f}"

    rows = [
        [c.measure, figure(c, c.baseline), figure(c, c.current), f"{c.p_value:.2g}", "regressed" * c.regressed]
        for c in decision.comparisons
        if c.group is None
    ]
    return [["against the baseline", "before", "now", "p", ""], *rows] if rows else []


def tables(decision: Decision) -> list[list[list[str]]]:
    """Each has a row of headings first."""
    overall = decision.overall
    found = [gate_rows(overall, decision.confidence), time_rows(overall), group_rows(decision), baseline_rows(decision)]
    return [rows for rows in found if rows and overall.calls]


def sentence(finding: Finding) -> str:
    if not finding.more_calls:
        return finding.message
    kind = "more passing call" if finding.rule.startswith("min_pass_rate") else "more call"
    return f"{finding.message}; {plural(finding.more_calls, kind)} would settle it"


def call_lines(finding: Finding) -> Iterator[str]:
    for call in finding.calls:
        yield f"call {call.call_id}: {call.text}" + (f"; trace {call.trace_id}" if call.trace_id else "")
    if finding.call_count > len(finding.calls):
        yield f"and {finding.call_count - len(finding.calls):,} more"


def to_json(decision: Decision) -> dict[str, Any]:
    def figures(group: Group) -> dict[str, Any]:
        gates = {
            check: dict(zip(("pass", "fail", "unknown", "skipped"), counts, strict=True))
            | {"rate": counts.rate, "interval": counts.interval(decision.confidence) if counts.total else None}
            | {"advisory": check in group.advisory}
            for check, counts in group.gates.items()
        }
        times = {measure: times._asdict() for measure, times in group.times.items()}
        basics = {"calls": len(group.calls), "verdicts": group.verdicts, "policy_hashes": group.policy_hashes}
        return basics | {"gates": gates} | times

    def rule(finding: Finding) -> dict[str, Any]:
        fields = ("rule", "group", "state", "message", "more_calls", "call_count")
        return {name: getattr(finding, name) for name in fields} | {"calls": [c._asdict() for c in finding.calls]}

    comparisons = [comparison._asdict() for comparison in decision.comparisons]
    return {
        "version": 1,
        "result": decision.result,
        "exit_code": decision.exit_code,
        "confidence": decision.confidence,
        **figures(decision.overall),
        "rules": [rule(finding) for finding in decision.findings],
        "groups": {group.name: figures(group) for group in decision.groups},
        "baseline": figures(decision.baseline) | {"comparisons": comparisons} if decision.baseline else None,
        "notes": decision.notes,
    }


def error_json(message: str) -> dict[str, Any]:
    return {"version": 1, "result": "error", "exit_code": 2, "error": message}


def to_junit(findings: Sequence[Finding], notes: Sequence[str] = ()) -> str:
    """A broken rule is a failure. An open one is an error, never a skip, which CI would show as green."""
    states = [finding.state for finding in findings]
    totals = {"tests": str(len(states)), "failures": str(states.count("broken")), "errors": str(states.count("open"))}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "callreceipt gate", "skipped": "0", **totals})
    for finding in findings:
        case = ElementTree.SubElement(suite, "testcase", classname="callreceipt.gate", name=_plain(finding.title))
        if finding.state != "holds":
            tag = "failure" if finding.state == "broken" else "error"
            problem = ElementTree.SubElement(case, tag, message=_plain(sentence(finding)), type=finding.state)
            problem.text = "\n".join(map(_plain, [sentence(finding), *call_lines(finding)]))
    if notes:
        ElementTree.SubElement(suite, "system-out").text = "\n".join(map(_plain, notes))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def to_markdown(decision: Decision) -> str:
    lines = [f"## {headline(decision)}", ""]
    problems = decision.problems
    for finding in problems[:_MARKDOWN_FINDINGS]:
        lines.append(f"- **{finding.state.capitalize()}** {_escape(f'{finding.title}: {sentence(finding)}')}")
        lines += [f"  - {_escape(line)}" for line in call_lines(finding)]
    if len(problems) > _MARKDOWN_FINDINGS:
        lines.append(f"- and {plural(len(problems) - _MARKDOWN_FINDINGS, 'more rule')}")
    for headings, *rows in tables(decision):
        lines += ["", _row(headings), "|---|" + "---:|" * (len(headings) - 1), *map(_row, rows[:1000])]
    for note in decision.notes[:_MARKDOWN_FINDINGS]:
        lines += ["", f"Note: {_escape(note)}"]
    return "\n".join(lines) + "\n"


def error_markdown(message: str) -> str:
    return f"## {HEADLINES[2]}: the gate could not decide\n\nCause: {_escape(message)}\n"


def is_report(head: bytes) -> bool:
    """Whether a file that begins like this was written by `to_junit` or `to_markdown`."""
    starts = tuple(f"## {headline}: ".encode() for headline in HEADLINES.values())
    return head.startswith(starts) or b'<testsuite name="callreceipt gate"' in head


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(_escape, cells)) + " |"


def _plain(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)


def _escape(text: str) -> str:
    """No markup, HTML, link or mention. An underscore inside a word is none of them."""
    return re.sub(r"[\\`*\[\]<>|~&!#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", _plain(text))
