"""OTLP JSON lines, in a file that several processes can append to."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from pydantic_core import to_json

from .codec import attributes_of
from .processor import SCOPE


class FileExporter(SpanExporter):
    """Writes each batch as one line with one append, which a local file system never interleaves."""

    def __init__(self, path: str) -> None:
        self._path = path

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        line = json_line(spans[0].resource, spans)
        with open(self._path, "ab", buffering=0) as file:
            if _ends_mid_line(self._path):  # a writer was killed, or the disk filled
                line = b"\n" + line
            if file.write(line) < len(line):
                raise OSError(0, "only part of a line could be written; is the disk full?")
        return SpanExportResult.SUCCESS


def json_line(resource: Resource, spans: Iterable[ReadableSpan]) -> bytes:
    """One OTLP request, with its newline."""
    scope = {"scope": {"name": SCOPE}, "spans": [_span(span) for span in spans]}
    request = {"resource": {"attributes": _attributes(resource.attributes)}, "scopeSpans": [scope]}
    return to_json({"resourceSpans": [request]}) + b"\n"


def _ends_mid_line(path: str) -> bool:
    if not os.path.isfile(path) or not os.path.getsize(path):
        return False
    with open(path, "rb", buffering=0) as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"


def _span(span: ReadableSpan) -> dict[str, Any]:
    assert span.context
    result: dict[str, Any] = {
        "traceId": f"{span.context.trace_id:032x}",
        "spanId": f"{span.context.span_id:016x}",
        "name": span.name,
        "kind": span.kind.value + 1,
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": _attributes(attributes_of(span)),
    }
    if span.parent:
        result["parentSpanId"] = f"{span.parent.span_id:016x}"
    if not span.status.is_unset:
        result["status"] = {"code": span.status.status_code.value, "message": span.status.description or ""}
    if links := span.links:
        result["links"] = [
            {"traceId": f"{link.context.trace_id:032x}", "spanId": f"{link.context.span_id:016x}"} for link in links
        ]
    return result


def _attributes(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float):
        return {"doubleValue": value}
    if isinstance(value, tuple | list):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {"stringValue": str(value)}
