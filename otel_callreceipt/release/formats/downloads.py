"""What Jaeger's UI and Honeycomb hand out. Both may have turned numbers, flags and arrays into text."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec

from ...core.errors import InputError
from ...tracing import attributes as attr
from ...tracing import codec
from ...tracing.codec import SpanData
from . import Batch

FULL_PAGES = (1000, 10_000)  # the numbers of rows at which Honeycomb stops a result
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("duration_ms", attr.FIELDS["latency_ms"]), float),
    **{names[part]: float for names in attr.GATE.values() for part in ("measured_ms", "limit_ms")},
    **dict.fromkeys((attr.REVISION, attr.RESPONSE_COUNT, attr.INTERRUPTION_COUNT), int),
    **dict.fromkeys((attr.SEQUENCE, attr.END_SEQUENCE, attr.FIELDS["attempt"]), int),
    **{attr.FIELDS[flag]: bool for flag in ("interruptible", "dedupes", "read_only", "receipt", "applied")},
}
_NOUNS = {float: "number such as 1950.5", int: "whole number", bool: "true or false"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME_COLUMNS = ("timestamp", "time", "timestamp (utc)")


def restore_types(attributes: Any) -> Any:
    """In place, for the attributes that are not read leniently later."""
    for name in attributes.keys() & _TYPES.keys():
        try:
            attributes[name] = msgspec.convert(attributes[name], _TYPES[name], strict=False)
        except msgspec.ValidationError:
            raise InputError(f"{name}: {str(attributes[name])[:40]!r} is not a plain {_NOUNS[_TYPES[name]]}") from None
    return attributes


class _Tag(msgspec.Struct):
    key: str
    value: Any = None


class _JaegerSpan(msgspec.Struct, rename="camel"):
    operation_name: str
    start_time: int  # microseconds, like `duration`
    duration: int = 0
    tags: list[_Tag] | None = None
    process_id: str = msgspec.field(default="", name="processID")


class _Process(msgspec.Struct, rename="camel"):
    service_name: str | None = None


class _JaegerTrace(msgspec.Struct):
    trace_id: str = msgspec.field(name="traceID")
    spans: list[_JaegerSpan]
    processes: dict[str, _Process] = {}


def from_jaeger(trace: object) -> Batch:
    """One trace in the form of Jaeger's own UI."""
    parsed = msgspec.convert(trace, _JaegerTrace)
    return [
        SpanData(
            span.operation_name,
            parsed.trace_id.zfill(32),
            span.start_time * 1000,
            (span.start_time + span.duration) * 1000,
            restore_types({tag.key: tag.value for tag in span.tags or ()}),
            parsed.processes.get(span.process_id, _Process()).service_name,
        )
        for span in parsed.spans
    ]


def from_row(row: Mapping[str, Any]) -> SpanData:
    """One Honeycomb event, or one group of a query's result. A row that has no time gets 0."""
    if isinstance(row.get("data"), dict):
        row = {**row, **row["data"]}
    values = restore_types({column(name): value for name, value in row.items() if value is not None and value != ""})
    name = values.get("name") or (codec.RECEIPT if attr.VERDICT in values else "")
    if attr.CONVERSATION_ID not in values and attr.CALL_ID in values:
        values[attr.CONVERSATION_ID] = values[attr.CALL_ID]
    start = next((_time_ns(values[key]) for key in _TIME_COLUMNS if key in values), 0)
    end = start and start + round(values.get("duration_ms", 0) * 1000) * 1000
    service = str(values["service.name"]) if "service.name" in values else None
    return SpanData(str(name), str(values.get("trace.trace_id", "")), start, end, values, service)


@lru_cache(maxsize=4096)
def column(name: str) -> str:
    """A column's name as the attribute is spelled. Only a tag's own name keeps its letter case."""
    name = name.strip()
    folded = name.lower()
    return attr.TAG + name[len(attr.TAG) :] if folded.startswith(attr.TAG) else folded


def _time_ns(value: object) -> int:
    """0 for a time that is not ISO 8601, since only `--since` and judging again need it, and both refuse 0."""
    try:
        moment = datetime.fromisoformat(re.sub(r" ?UTC$", "", str(value).strip()))
    except ValueError:
        return 0
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
