"""Events to span attributes and back. A span carries one event at its start and one at its end, at most."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..core.events import KINDS
from ..core.policy import Policy
from . import attributes as attr

Attributes = Mapping[str, Any]
Fields = Mapping[str, Any]  # an event whose time is kept elsewhere

STARTED, CALL, RECEIPT = "call.started", "call", "call_receipt"

_OPENING = {
    name: {field: attr.FIELDS[field] for field in kind.required + kind.optional} for name, kind in KINDS.items()
}
_CLOSING = {
    name: fields | {"basis": attr.END_BASIS} if "basis" in fields else fields for name, fields in _OPENING.items()
}
_ENDS = ((attr.EVENT, attr.SEQUENCE, _OPENING), (attr.END_EVENT, attr.END_SEQUENCE, _CLOSING))


class SpanData(NamedTuple):
    """A finished span from any source, with its attributes as plain values."""

    name: str
    trace_id: str  # 32 hex digits
    start_ns: int
    end_ns: int
    attributes: Attributes
    service: str | None = None


def attributes_of(span: Any) -> Attributes:
    """An SDK span's attributes as a dict. Its own mapping is written in Python, and several times slower to read."""
    attributes: Attributes = span.attributes.copy()
    return attributes


def write_event(attributes: dict[str, Any], event: Fields, sequence: int, *, closing: bool) -> None:
    type_key, sequence_key, names = _ENDS[closing]
    attributes[type_key], attributes[sequence_key] = event["type"], sequence
    for field, name in names[event["type"]].items():
        if field in event:
            attributes[name] = event[field]


def read_events(attributes: Attributes, start_ns: int, end_ns: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each event with its sequence number. `t_ms` counts from 1970. Events read from outside still need parsing."""
    for (type_key, sequence_key, names), ns in zip(_ENDS, (start_ns, end_ns), strict=True):
        if (kind := attributes.get(type_key)) is not None:
            event = {"t_ms": ns // 1000 / 1000, "type": kind}
            for field, name in names.get(kind, {}).items():
                if name in attributes:
                    event[field] = attributes[name]
            yield attributes.get(sequence_key, -1), event


def write_labels(
    pseudonym: str, workflow: str | None, tags: Mapping[str, str], policy: Policy, origin: Mapping[str, str]
) -> dict[str, Any]:
    """What describes a whole call, and goes on its `call.started`, `call` and `call_receipt` spans."""
    labels = {attr.CALL_ID: pseudonym, attr.POLICY: policy.text, **origin}
    if workflow:
        labels[attr.WORKFLOW] = workflow
    return labels | {attr.TAG + name: value for name, value in tags.items()}


def read_tags(attributes: Attributes) -> dict[str, str]:
    return {name[len(attr.TAG) :]: str(value) for name, value in attributes.items() if name.startswith(attr.TAG)}


def write_coverage(counts: Mapping[str, int]) -> str:
    return ",".join(f"{source}:{count}" for source, count in counts.items())


def read_coverage(attributes: Attributes) -> dict[str, int]:
    """How many events of each source a `call` or `call_receipt` span stands for. Raises ValueError if damaged."""
    parts = (part.rpartition(":") for part in str(attributes.get(attr.EVIDENCE, "")).split(",") if part)
    return {source: int(count) for source, _, count in parts}
