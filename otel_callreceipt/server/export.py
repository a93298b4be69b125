"""Spans made on the caller's thread and sent from it, so that the caller knows whether they arrived."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from ..tracing import codec
from ..tracing.destinations import Destinations, exporters_from_environment, writable
from ..tracing.otlp_file import FileExporter
from ..tracing.outlet import Outlet
from ..tracing.processor import SCOPE
from ..tracing.recorder import Recorder

_BATCH = 1000  # spans in a request: well under gRPC's usual limit of 4 MiB
log = logging.getLogger(SCOPE)


class _Keep(Outlet):
    def __init__(self) -> None:
        super().__init__(SpanExporter(), "memory")
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


@dataclass(frozen=True)
class _Memory(Destinations):
    outlet: _Keep = field(default_factory=_Keep)

    def open(self) -> list[Outlet]:
        return [self.outlet]


class Renderer:
    def __init__(self) -> None:
        self._memory, self._lock = _Memory(), threading.Lock()
        self.recorder = Recorder(self._memory)

    def spans(self, record: Callable[[Recorder], object]) -> list[ReadableSpan]:
        """The spans that `record` emits."""
        with self._lock:
            self._memory.outlet.spans = spans = list[ReadableSpan]()
            try:
                record(self.recorder)
            finally:
                flushed = self.recorder.flushed()
                self.recorder.drain()
                flushed.result()
            return spans

    def close(self) -> None:
        self.recorder.close(0)


class Exporters:
    """A file, else `CALLRECEIPT_FILE`, and whatever the `OTEL_*` variables choose."""

    def __init__(self, file: str | None) -> None:
        self.by_name = exporters_from_environment()
        if file := file or os.environ.get("CALLRECEIPT_FILE"):
            path = writable(os.path.abspath(os.path.expanduser(file)))
            self.by_name[path] = FileExporter(path)  # last, so that a backend's retries do not fill it with repeats

    def send(self, spans: Sequence[ReadableSpan]) -> bool:
        """Whether every exporter took every span. Receipts go last, after the spans that they rest on."""
        spans = sorted(spans, key=lambda span: span.name == codec.RECEIPT)
        for name, exporter in self.by_name.items():
            for start in range(0, len(spans), _BATCH):
                try:
                    if exporter.export(spans[start : start + _BATCH]) is not SpanExportResult.SUCCESS:
                        log.error("Export to %s failed", name)
                        return False
                except Exception as error:
                    log.error("Export to %s failed: %s", name, type(error).__name__)
                    return False
        return True

    def close(self) -> None:
        for exporter in self.by_name.values():
            exporter.shutdown()
