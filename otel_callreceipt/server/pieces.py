"""What is stored of a request: content-free pieces of evidence, each about one call and under its pseudonym."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from ..core.errors import InputError
from ..core.events import TERMINAL, parse_events
from ..integrations.hosted.facts import YEAR_2001_MS, Fact, identifier
from ..tracing import attributes as attr
from ..tracing import codec
from ..tracing.codec import SpanData
from ..tracing.keys import Key

_PSEUDONYM = re.compile("[0-9a-f]{32}")
_SOURCE = re.compile("(live|join)-[0-9a-f]{16}")
_LABELLED = (codec.STARTED, codec.CALL, codec.RECEIPT)
_OPERATION = attr.FIELDS["operation_id"]


class Piece(NamedTuple):
    call: str
    body: str  # JSON: a kind, and a list of facts, spans or events. The same evidence gives the same text
    stage: Literal["open", "ended", "final"]
    times_ms: list[float]


def _body(kind: str, items: Any) -> str:
    return msgspec.json.encode([kind, items], order="deterministic").decode()


def from_facts(key: Key, call_id: str, facts: Iterable[Fact]) -> Piece:
    safe = {
        fact._replace(ref=key.digest("reference", fact.ref)) if fact.kind in ("tool", "transfer") else fact
        for fact in facts
        if fact.kind != "speech"  # recordings are read elsewhere
    }
    stage: Any = next((kind for kind in ("ended", "final") if Fact(kind) in safe), "open")
    times = [fact.t_ms for fact in safe if fact.t_ms]
    return Piece(key.pseudonym(call_id), _body("facts", sorted(safe, key=repr)), stage, times)


def from_spans(key: Key, spans: Iterable[SpanData]) -> list[Piece]:
    """Only the spans of processes that ran or joined a call. Retellings, such as this server's own, are left out."""
    calls: dict[str, list[SpanData]] = {}
    for span in spans:
        call, source = span.attributes.get(attr.CONVERSATION_ID), span.attributes.get(attr.SOURCE)
        if not (_PSEUDONYM.fullmatch(str(call)) and _SOURCE.fullmatch(str(source))):
            continue
        if span.name in _LABELLED or attr.EVENT in span.attributes or attr.END_EVENT in span.attributes:
            values = {name: value for name, value in span.attributes.items() if attr.allowed(name)}
            if _OPERATION in values:
                values[_OPERATION] = key.operation_id(str(values[_OPERATION]))
            name = span.name if span.name in _LABELLED else ""
            calls.setdefault(str(call), []).append(SpanData(name, "", span.start_ns, span.end_ns, values))
    return [
        Piece(
            call,
            _body("spans", kept),
            "final" if any(span.name in (codec.CALL, codec.RECEIPT) for span in kept) else "open",
            [span.end_ns / 1e6 for span in kept],
        )
        for call, kept in calls.items()
    ]


def from_events(key: Key, document: object, now: float) -> Piece:
    """`{"call_id" or "pseudonym", "events"}`. An event with no `t_ms` has just happened."""
    if not isinstance(document, dict) or not isinstance(given := document.get("events"), list) or not given:
        raise InputError("expected an object with 'call_id' and a list of 'events'")
    if raw := identifier(document.get("call_id")):
        call = key.pseudonym(raw)
    elif not _PSEUDONYM.fullmatch(call := str(document.get("pseudonym"))):
        raise InputError("expected 'call_id', or a 'pseudonym' of 32 hex digits")
    events = parse_events([{"t_ms": now * 1000, **each} if isinstance(each, dict) else each for each in given])
    for index, event in enumerate(events):
        if event["t_ms"] < YEAR_2001_MS:
            raise InputError(f"events[{index}].t_ms: expected milliseconds since 1970, or none for now")
        if "operation_id" in event:
            event["operation_id"] = key.operation_id(event["operation_id"])
    ended = any(event.get("status") in TERMINAL for event in events)
    return Piece(call, _body("events", events), "final" if ended else "open", [event["t_ms"] for event in events])
