"""Assembles each call's receipt from its spans."""

import contextvars
import logging
import threading
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from ..core.evaluate import judge
from ..core.events import GATES
from ..core.policy import Policy
from ..core.receipt import Receipt
from . import attributes as attr
from . import codec
from .receipt_span import receipt_attributes

SCOPE = "otel_callreceipt"
MAX_OPEN_CALLS = 20_000
log = logging.getLogger(SCOPE)


class ReceiptSpanProcessor(SpanProcessor):
    """Collects the events in a call's spans and, when its `call` span ends, adds `response`, `interruption`
    and `call_receipt` spans through `tracer_provider`.

    `configure` installs one on the library's own provider. It reads nothing but spans, which is why an
    exported trace can be judged again. `on_receipt` is given each receipt and its span's attributes.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        on_receipt: Callable[[Receipt, codec.Attributes], None] | None = None,
    ) -> None:
        self._tracer = trace.get_tracer(SCOPE, tracer_provider=tracer_provider)
        self._on_receipt = on_receipt
        self._lock = threading.Lock()  # guards _events; released before any span is made, since that re-enters
        self._events: dict[str, dict[int, Any]] = {}  # by source, then by sequence number

    def on_end(self, span: ReadableSpan) -> None:
        attributes = codec.attributes_of(span)
        source = attributes.get(attr.SOURCE, "")
        with self._lock:
            if span.name == codec.STARTED:
                self._events[source] = {}
                if len(self._events) > MAX_OPEN_CALLS:
                    del self._events[next(iter(self._events))]
            if source in self._events:
                self._events[source].update(codec.read_events(attributes, span.start_time or 0, span.end_time or 0))
            if span.name != codec.CALL or not source:
                return
            events = self._events.pop(source, {})
        try:
            # A fresh context, because some hosts suppress tracing around on_end.
            contextvars.Context().run(self._assemble, span, attributes, events)
        except Exception as error:
            log.error("A receipt could not be assembled: %s", type(error).__name__)

    def _assemble(self, call: ReadableSpan, labels: codec.Attributes, numbered: dict[int, Any]) -> None:
        end_ns = call.end_time or 0
        events = [numbered[sequence] for sequence in sorted(numbered)]
        if len(events) != codec.read_coverage(labels)[labels[attr.SOURCE]]:
            events += [{"t_ms": end_ns // 1000 / 1000, "type": "evidence.missing", "gate": gate} for gate in GATES]
        receipt = judge(events, Policy.from_text(labels[attr.POLICY]))

        assert call.context
        parent = trace.set_span_in_context(trace.NonRecordingSpan(call.context), Context())
        common = {name: labels[name] for name in (attr.CONVERSATION_ID, attr.SOURCE)}
        for name, samples in (("response", receipt.responses), ("interruption", receipt.interruptions)):
            for start_ms, value_ms, limit_ms, turn, basis in samples:
                details = {attr.VALUE_MS: float(value_ms), attr.LIMIT_MS: float(limit_ms), attr.TIMING_BASIS: basis}
                if turn:
                    details[attr.TURN] = turn
                start, length = round(start_ms * 1000) * 1000, round(value_ms * 1000) * 1000
                if basis == "reported":  # a provider's figure is stamped when the reply begins
                    start = max(start - length, 0)
                problem = f"{value_ms:.10g} ms, limit {limit_ms:.10g} ms" if value_ms > limit_ms else ""
                self._emit(name, parent, common | details, start, start + length, problem)

        attributes = {name: value for name, value in labels.items() if name != attr.ERROR_TYPE}
        attributes |= receipt_attributes(receipt)
        self._emit(codec.RECEIPT, parent, attributes, end_ns, end_ns, "; ".join(receipt.failures))
        if self._on_receipt:
            self._on_receipt(receipt, attributes)

    def _emit(
        self, name: str, parent: Context, attributes: codec.Attributes, start: int, end: int, problem: str
    ) -> None:
        span = self._tracer.start_span(name, parent, attributes=attributes, start_time=start)
        if problem:
            span.set_status(trace.StatusCode.ERROR, problem)
        span.end(end)
