"""OTLP, as JSON and as protobuf. This is the hot path of every command that reads spans."""

import base64
from typing import Any

import msgspec

from ...core.errors import InputError
from ...tracing.codec import SpanData
from . import Batch


class _Message(msgspec.Struct, gc=False, rename="camel"):
    pass


class _Scalar(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None


class _Array(_Message):
    values: list[_Scalar] = []


class _Value(_Scalar):
    array_value: _Array | None = None


class _Pair(_Message):
    key: str = ""
    value: _Value = msgspec.field(default_factory=_Value)


class _Span(_Message):
    trace_id: str = ""
    name: str = ""
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    attributes: list[_Pair] = []


class _Scope(_Message):
    spans: list[_Span] = []


class _Resource(_Message):
    attributes: list[_Pair] = []


class _Group(_Message):
    resource: _Resource | None = None
    scope_spans: list[_Scope] | None = None
    instrumentation_library_spans: list[_Scope] | None = None  # the name in Jaeger 1


class Request(_Message):
    resource_spans: list[_Group]


decode = msgspec.json.Decoder(Request, strict=False).decode  # not strict, since 64-bit integers come as strings


def from_json(request: Request) -> Batch:
    batch = []
    for group in request.resource_spans:
        resource = group.resource.attributes if group.resource else ()
        service = next((pair.value.string_value for pair in resource if pair.key == "service.name"), None)
        for scope in group.scope_spans or group.instrumentation_library_spans or ():
            for span in scope.spans:
                attributes = {pair.key: pair.value.string_value or _other(pair.value) for pair in span.attributes}
                trace_id = span.trace_id if len(span.trace_id) != 24 else base64.b64decode(span.trace_id).hex()
                start, end = span.start_time_unix_nano, span.end_time_unix_nano
                batch.append(SpanData(span.name, trace_id, start, end, attributes, service))
    return batch


def from_object(document: dict[str, Any]) -> Batch:
    return from_json(msgspec.convert(document, Request, strict=False))


def _other(value: Any) -> Any:
    if value.int_value is not None:
        return value.int_value
    if value.double_value is not None:
        return value.double_value
    if value.bool_value is not None:
        return value.bool_value
    if array := getattr(value, "array_value", None):
        return [item.double_value or _other(item) for item in array.values]
    return value.string_value


def from_protobuf(data: bytes) -> Batch:
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    try:
        request = TracesData.FromString(data)
    except DecodeError:
        raise InputError("not OTLP protobuf, or cut short") from None
    batch = []
    for group in request.resource_spans:
        service = next((p.value.string_value for p in group.resource.attributes if p.key == "service.name"), None)
        for scope in group.scope_spans:
            for span in scope.spans:
                attributes = {pair.key: (value := pair.value).string_value or _plain(value) for pair in span.attributes}
                start, end = span.start_time_unix_nano, span.end_time_unix_nano
                batch.append(SpanData(span.name, span.trace_id.hex(), start, end, attributes, service))
    return batch


def _plain(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_plain(item) for item in value.array_value.values]
    return None if kind in (None, "kvlist_value", "bytes_value") else getattr(value, kind)
