"""Which calls count."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ..core.errors import InputError
from ..core.files import read_text
from ..core.table import fold

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h|d|w)")
_HEADINGS = {"id", "callid", "callids", "callsid", "sid", "conversationid"}


class Labels(NamedTuple):
    workflow: str | None = None
    tags: tuple[tuple[str, str], ...] = ()
    run: str | None = None
    service: str | None = None


@dataclass(frozen=True)
class Selection:
    run: str | None = None
    workflow: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    since_ns: int | None = None  # compared with the time at which a call ended
    service: str | None = None
    calls: Mapping[str, int] | None = None  # each pseudonym's line in a list; no other call counts

    def matches(self, labels: Labels) -> bool:
        return (
            self.run in (None, labels.run)
            and self.service in (None, labels.service)
            and (self.workflow is None or self.workflow.lower() == (labels.workflow or "").lower())
            and all(pair in labels.tags for pair in self.tags.items())
        )

    def includes(self, call_id: str, time_ns: int) -> bool:
        if self.calls is not None and call_id not in self.calls:
            return False
        if self.since_ns is not None and not time_ns:
            raise InputError(f"--since cannot be applied: call {call_id[:40]} has no ISO 8601 time in its source")
        return self.since_ns is None or time_ns >= self.since_ns


def parse_duration(text: str) -> float:
    """Seconds, from text such as `90s`, `1h30m` or `45`."""
    text = text.strip().lower()
    text += "s" if text.replace(".", "", 1).isdecimal() else ""
    if not text or _DURATION.sub("", text).strip():
        raise InputError(f"{text[:40]!r} is not a duration such as 90s, 10m, 2h or 7d")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))


def parse_since(text: str) -> int:
    """Nanoseconds since 1970, from a duration ago, Unix seconds or ISO 8601. A time with no zone is local."""
    text = text.strip()
    try:
        if re.fullmatch(r"\d{10}(\.\d+)?", text):
            seconds = float(text)
        elif text[-1:].lower() in _SECONDS:
            seconds = time.time() - parse_duration(text)
        else:
            seconds = datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{text[:40]!r} is not a time such as 2h, 2027-01-31 or 2027-01-31T09:00:00Z") from None
    return max(round(seconds * 1e6), 0) * 1000


def parse_tags(pairs: Iterable[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for pair in pairs:
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise InputError(f"{pair[:60]!r} is not NAME=VALUE")
        if tags.setdefault(name, value) != value:
            raise InputError(f"{name[:60]} is given two values, and no call has both")
    return tags


def read_call_ids(path: str) -> dict[str, int]:
    """A file of raw call ids, one a line, as each pseudonym's line number. It may be one column of a spreadsheet."""
    from ..runtime import read_key

    lines: dict[str, int] = {}
    for number, line in enumerate(read_text(path, limit_mib=256).splitlines(), 1):
        raw = line.strip().strip(',;" \t')
        if not raw or raw.startswith("#") or (not lines and fold(raw) in _HEADINGS):
            continue
        if "," in raw or "\t" in raw or raw.startswith(("[", "{")):
            raise InputError(f"{path}: line {number}: expected one call id a line, and nothing else")
        lines.setdefault(raw, number)
    if not lines:
        raise InputError(f"{path}: holds no call ids")
    key = read_key()
    return {key.pseudonym(raw): number for raw, number in lines.items()}
