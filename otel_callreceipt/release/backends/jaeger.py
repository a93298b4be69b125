"""Jaeger's v3 query API. It has no pages and cuts a result off in silence, so a full one splits its window."""

import time
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from ...core.errors import InputError
from ...tracing import codec
from ..formats import Batch, OnGap, downloads, otlp
from .client import Client, RefusedError, rfc3339

PAGE = 200  # traces
_AHEAD_NS = 24 * 3600 * 10**9  # an agent's clock may run ahead of ours
_TICK_NS = 1000  # Jaeger keeps microseconds


class _Reply(msgspec.Struct):
    result: otlp.Request


def fetch(url: str, service: str | None, since_ns: int, gap: OnGap) -> Iterator[Batch]:
    """Whole traces that hold a receipt or the mark of a call's start."""
    client = Client(url)
    try:
        services = msgspec.convert(client.json("/api/v3/services"), dict[str, list[str] | None]).get("services") or []
    except (RefusedError, msgspec.ValidationError) as error:
        raise InputError(f"not `callreceipt serve` or Jaeger's query port, usually 16686: {error}") from None
    sizes: dict[str, int] = {}  # a trace that is found again is kept only if it has grown
    for name in [service] if service else services:
        for operation in (codec.RECEIPT, codec.STARTED):
            for trace_id, spans in _search(client, name, operation, since_ns, gap):
                if len(spans) > sizes.get(trace_id, 0):
                    sizes[trace_id] = len(spans)
                    yield spans


def _search(client: Client, service: str, operation: str, since_ns: int, gap: OnGap) -> Iterator[tuple[str, Batch]]:
    windows = [(since_ns // _TICK_NS, (time.time_ns() + _AHEAD_NS) // _TICK_NS)]  # in ticks, with both ends included
    while windows:
        first, last = windows.pop()
        if first > last:
            continue
        traces = _page(client, service, operation, first, last)
        yield from traces.items()
        if len(traces) < PAGE:
            continue
        if last - first <= 1:
            gap(f"{PAGE} or more calls share the time {rfc3339(first * _TICK_NS)}, and Jaeger cannot list the rest")
            continue
        # Most stores return the newest, so the middle 90% of this page is likely to be a window that fits.
        times = [span.start_ns // _TICK_NS for spans in traces.values() for span in spans if span.name == operation]
        inside = sorted(tick for tick in times if first < tick < last) or [(first + last) // 2]
        cuts = sorted({first, inside[len(inside) // 20], inside[-1 - len(inside) // 20], last})
        windows += pairwise(cuts)


def _page(client: Client, service: str, operation: str, first: int, last: int) -> dict[str, Batch]:
    query = {  # every version reads these names; newer ones also have camelCase
        "query.service_name": service,
        "query.operation_name": operation,
        "query.start_time_min": rfc3339(first * _TICK_NS),
        "query.start_time_max": rfc3339(last * _TICK_NS),
        "query.num_traces": PAGE,
        "query.raw_traces": "true",  # or Jaeger may shift spans to correct for clock skew
    }
    traces: dict[str, Batch] = {}
    try:
        body = b"".join(client.lines("/api/v3/traces", query))
        for reply in msgspec.json.Decoder(_Reply, strict=False).decode_lines(body):
            for span in otlp.from_json(reply.result):
                downloads.restore_types(span.attributes)
                traces.setdefault(span.trace_id, []).append(span)
    except RefusedError as error:
        if error.status != 404 or "no traces found" not in str(error).lower():
            raise
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise InputError(f"a search's reply cannot be read ({error})") from None
    return traces
