"""The lowest round limits that a wanted share of calls meet, as settings and as TOML."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil, floor
from typing import Any

from ...core.policy import Policy
from ...core.settings import Settings
from ..stats import passes_needed, rank_of
from .measured import FIRST, STOP, TOOL, Measured, slowest

CONFIDENCE = 0.95
_GRAIN_MS = {FIRST: 50, TOOL: 50, STOP: 10}
_LONGEST_MS = 86_400_000


@cache
def calls_needed(pass_rate: float) -> int:
    """With fewer, even a limit that every call met would not show `pass_rate`."""
    return passes_needed(0, 0, pass_rate, CONFIDENCE)


def at_percent(ranked: Sequence[float], percent: float) -> float:
    """The percentile of values that are already in order."""
    return ranked[rank_of(len(ranked), percent)]


def round_limit(key: str, worst: Sequence[float], pass_rate: float) -> int:
    grain = _GRAIN_MS[key]
    return min(max(ceil(at_percent(worst, pass_rate * 100) / grain), 1) * grain, _LONGEST_MS)


def by_workflow(calls: Sequence[Measured]) -> dict[str, list[Measured]]:
    groups: dict[str, list[Measured]] = defaultdict(list)
    for call in calls:
        if call.summary.workflow:
            groups[call.summary.workflow.lower()].append(call)
    return groups


def propose(calls: Sequence[Measured], base: Settings, pass_rate: float) -> Settings:
    """`base` with new limits. A workflow gets its own only from enough calls, and otherwise keeps any that it had."""
    needed, groups = calls_needed(pass_rate), by_workflow(calls)
    shared = _limits(calls, base.policy, pass_rate, least=1)
    general = base.policy.model_copy(update=shared)
    workflows = {}
    for name in sorted({*groups, *base.workflows}):
        old = base.policy_for(name)
        inherited = {key: limit for key, limit in shared.items() if getattr(old, key) == getattr(base.policy, key)}
        new = old.model_copy(update=inherited | _limits(groups.get(name, ()), old, pass_rate, least=needed))
        if new.max_tool_response_ms is None and general.max_tool_response_ms is not None:
            new = new.model_copy(update={TOOL: new.max_first_response_ms})  # TOML cannot unset a key
        if dict(new) != dict(general):
            workflows[name] = new
    return Settings(general, workflows)


def _limits(calls: Sequence[Measured], old: Policy, pass_rate: float, least: int) -> dict[str, int | None]:
    """For each measure that at least `least` calls have."""
    limits: dict[str, int | None] = {}
    if len(stops := slowest(call.stops for call in calls)) >= least:
        limits[STOP] = round_limit(STOP, stops, pass_rate)
    replied = [call for call in calls if call.responses]
    if len(replied) < least:
        return limits
    plain, tool = slowest(call.plain for call in replied), slowest(call.tool for call in replied)
    # Sampling keeps the details of some kinds of call and not others, so a subset says little about tool turns.
    blind = sum(call.events is None for call in replied) > len(replied) / 100
    enough = 1 if old.max_tool_response_ms is not None else calls_needed(pass_rate)
    if plain and len(tool) >= enough and not blind:
        return limits | _pair(replied, plain, tool, pass_rate)
    limits[FIRST] = round_limit(FIRST, slowest(call.responses for call in replied), pass_rate)
    return limits | ({TOOL: None} if tool or blind else {})


def _pair(calls: Sequence[Measured], plain: list[float], tool: list[float], pass_rate: float) -> dict[str, int]:
    """A call can miss either limit, so both rise, at one percentile, until few enough calls miss one."""
    allowed = floor(round(len(calls) * (1 - pass_rate), 6))

    def limits(spared: int) -> tuple[int, int]:
        rate = 1 - (allowed - spared) / len(calls)
        return round_limit(FIRST, plain, rate), round_limit(TOOL, tool, rate)

    lowest = limits(0)
    at_risk = [call for call in calls if call.late(*lowest)]

    def enough(spared: int) -> bool:
        first, with_tool = limits(spared)
        return sum(call.late(first, with_tool) for call in at_risk) <= allowed

    return dict(zip((FIRST, TOOL), limits(bisect_left(range(allowed), True, key=enough)), strict=True))


def to_toml(settings: Settings) -> str:
    """The limits, and every other key that differs from what it would inherit."""
    tables = [["[policy]", *_keys(settings.policy, Policy(), always=(FIRST, STOP))]]
    for name, policy in settings.workflows.items():
        key = name if re.fullmatch("[a-z0-9_-]+", name) else _value(name)
        tables.append([f"[workflow.{key}]", *_keys(policy, settings.policy)])
    return "\n\n".join(map("\n".join, tables)) + "\n"


def _keys(policy: Policy, parent: Policy, always: Sequence[str] = ()) -> Iterator[str]:
    for key, value in policy:
        if key == "severity" and value != parent.severity:  # merged gate by gate, so a default must be spelled out
            levels = dict.fromkeys(parent.severity, "error") | value
            yield f"severity = {{ {', '.join(f'{gate} = {_value(level)}' for gate, level in levels.items())} }}"
        elif key in always or value != getattr(parent, key):
            yield f"{key} = {_value(value)}"


def _value(value: Any) -> str:
    """JSON's numbers, strings and arrays are TOML too, once what is not printable is escaped TOML's way."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))
