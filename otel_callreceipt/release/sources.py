"""Spans from wherever they were exported."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..core.errors import InputError
from ..core.stream import Stream
from ..tracing import attributes as attr
from ..tracing.codec import SpanData
from ..tracing.evidence import Evidence


def read_spans(sources: Iterable[str]) -> Iterator[SpanData]:
    """Every span in files of OTLP JSON lines."""
    for source in sources:
        number = 0
        try:
            with open(source, encoding="utf-8-sig") as file:
                for line in file:
                    number += 1
                    if line.strip():
                        yield from _request(json.loads(line))
        except OSError as error:
            raise InputError(f"{source}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{source}: line {number}: not OTLP JSON") from None


def read_streams(sources: Iterable[str]) -> Iterator[Stream]:
    """Every call in the sources, with all of its events."""
    calls: dict[str, Evidence] = {}
    for span in read_spans(sources):
        if attr.SOURCE in span.attributes:
            call_id = span.attributes[attr.CONVERSATION_ID]
            (calls.get(call_id) or calls.setdefault(call_id, Evidence(call_id))).add(span)
    for evidence in calls.values():
        yield from evidence.streams()


def _request(request: Any) -> Iterator[SpanData]:
    for group in request["resourceSpans"]:
        service = _attributes(group.get("resource", {})).get("service.name")
        for scope in group["scopeSpans"]:
            for span in scope["spans"]:
                times = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
                yield SpanData(span["name"], span["traceId"], *times, _attributes(span), service)


def _attributes(owner: Any) -> dict[str, Any]:
    return {item["key"]: _value(item["value"]) for item in owner.get("attributes", ())}


def _value(value: Any) -> Any:
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in content.get("values", ())]
    return int(content) if kind == "intValue" else content
