"""The facts that a provider's payload can hold, and forgiving readers for the fields that they come from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import pairwise
from math import inf
from typing import Any, Literal, NamedTuple

from ...core.errors import InputError
from ...core.events import MAX_LABEL, MAX_TIME_MS
from ...core.table import fold

Json = Mapping[str, Any]
LABEL_PREFIX = "callreceipt_"
YEAR_2001_MS = 1e12
Kind = Literal[
    "status", "answered", "turn", "unmeasured", "speech", "tool", "history", "transfer", "ended", "final", "label"
]
REQUEST = "request "  # and a tool's name: the span of one delivery of a provider's request to the tool's endpoint
LEFT_WAITING_MS = 4000
_DAY_MS = 86_400_000


class Fact(NamedTuple):
    """
    status: `value` is a call status.
    answered: `value` says who answered.
    turn: `value` is the provider's latency, in ms, for the turn numbered `ref`.
    unmeasured: The caller waited at least once without the provider timing it.
    speech: `value` is the transcript's `Said` entries, in ms since 1970. They only tell a recording's channels apart.
    tool: The model asked for the tool `value`, in the request `ref`.
    history: The call's `tool` facts are all there are.
    transfer: The leg `ref` is `started`, `connected` (to anyone), `human`, `machine` or `failed`.
    ended: The call is over, and the provider's last word is still to come.
    final: This is a full record of the call, and without `ended` it is that last word.
    label: `value` is the call's `workflow`, `run` or `tag_<name>`, as `ref` says.
    """

    kind: Kind
    value: Any = None
    t_ms: float | None = None  # since 1970
    ref: str = ""


class Notice(NamedTuple):
    """What one payload says of one call."""

    call_id: str | None
    facts: list[Fact]


class Said(NamedTuple):
    """An entry of a transcript. Its times are too rough to give a latency."""

    by_caller: bool
    start_ms: float | None
    stop_ms: float | None


def obj(value: object, *path: str) -> Json:
    """The object at `path`, or an empty one."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def objects(value: object) -> list[Json]:
    return [item for item in items(value) if isinstance(item, dict)]


def word(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) else ""


def identifier(value: object) -> str | None:
    text = str(value).strip() if type(value) in (str, int) else ""
    if len(text) > MAX_LABEL or not text.isprintable():
        raise InputError(f"an id must be at most {MAX_LABEL} printable characters")
    return text or None


def number(value: object) -> float | None:
    """A number above 0, also when it is written as a string. Providers write 0 for what they did not measure."""
    try:
        result = float(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else 0
    except (ValueError, OverflowError):
        return None
    return result if 0 < result <= MAX_TIME_MS else None


def when(value: object) -> float | None:
    """Milliseconds since 1970, from seconds, milliseconds, ISO 8601 or RFC 2822."""
    if (ms := number(value)) is not None:
        ms = ms if ms >= YEAR_2001_MS else ms * 1000
    elif isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value) if value[:4].isdigit() else parsedate_to_datetime(value)
            ms = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000
        except (ValueError, OverflowError):
            return None
    return round(ms, 3) if ms and YEAR_2001_MS <= ms <= MAX_TIME_MS - _DAY_MS else None


def turn(index: int, latency_ms: float | None) -> Fact:
    usable = latency_ms and latency_ms <= _DAY_MS
    return Fact("turn", round(latency_ms or 0, 3), None, str(index)) if usable else Fact("unmeasured")


def turns(latencies: Sequence[object], speech: Sequence[Said], end_ms: float | None) -> Iterator[Fact]:
    """The provider's figures, and whether the transcript holds a wait that they leave out."""
    for index, latency in enumerate(latencies):
        yield turn(index, number(latency))
    waits = sum(
        asked.by_caller and not reply.by_caller and (reply.start_ms or inf) >= (asked.stop_ms or 0)
        for asked, reply in pairwise(speech)
    )
    silence_ms = end_ms - speech[-1].stop_ms if speech and speech[-1].stop_ms and end_ms else inf
    left_waiting = speech and speech[-1].by_caller and silence_ms > LEFT_WAITING_MS
    asked_again = any(
        asked.by_caller and again.by_caller and (again.start_ms or 0) - (asked.stop_ms or inf) > LEFT_WAITING_MS
        for asked, again in pairwise(speech)
    )
    if waits > len(latencies) or left_waiting or asked_again:
        yield Fact("unmeasured")


def spoken(speech: Iterable[Said], origin_ms: float | None = 0) -> Fact:
    """`origin_ms` is the time from which the entries count. Without it they cannot be placed."""
    if origin_ms is None:
        return Fact("speech", ())
    placed = (Said(who, origin_ms + start, stop and origin_ms + stop) for who, start, stop in speech if start)
    return Fact("speech", tuple(placed))


def tool(name: object, request_id: object) -> Fact:
    return Fact("tool", ascii(fold(name or ""))[1:-1][:MAX_LABEL], None, identifier(request_id) or "")


def labels(*holders: Json) -> Iterator[Fact]:
    """From keys such as `callreceipt_workflow` in a call's metadata. Nothing else there is read."""
    for holder in holders:
        for key, value in holder.items():
            name = key.removeprefix(LABEL_PREFIX)
            known = name != key and (name in ("workflow", "run") or (name.startswith("tag_") and name != "tag_"))
            text = str(value) if isinstance(value, str | int | float) else ""
            if known and text and max(len(text), len(name)) <= MAX_LABEL and (name + text).isprintable():
                yield Fact("label", text, None, name)
