"""A bounded queue in front of one exporter, in which detail spans never crowd out receipts."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY, attach, detach, set_value
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from . import attributes as attr
from . import codec
from .processor import SCOPE

MAX_VITAL, MAX_DETAIL = 20_000, 20_000
BATCH = 256
SMALL_BATCH = 32  # while the backlog is short, since an exporter joins a batch's spans without a pause
SLICE = 2  # spans handled before the interpreter is handed back, so that no audio frame waits
HURRY = 4096  # a backlog past which keeping up matters more
KEEP_SECONDS = 900  # how long a span is retried
log = logging.getLogger(SCOPE)


def breathe() -> None:
    time.sleep(0.0002)  # long enough for a waiting thread to wake on a virtual machine


class _Paced(list[ReadableSpan]):
    """A batch that lets other threads run while an exporter encodes it."""

    def __iter__(self) -> Iterator[ReadableSpan]:
        for index, span in enumerate(super().__iter__(), 1):
            if index % SLICE == 0:
                breathe()
            yield span


def _is_vital(span: ReadableSpan) -> bool:
    """Receipts, the marks that show when one is owed, and evidence that no receipt has seen."""
    return span.name in (codec.RECEIPT, codec.STARTED) or str((span.attributes or {}).get(attr.SOURCE)).startswith(
        "join"
    )


class Outlet(SpanProcessor):
    """Retries what fails, and counts and reports what it drops. `pump` sends, on the thread that calls it."""

    def __init__(self, exporter: SpanExporter, name: str) -> None:
        self.name = name
        self.dropped_receipts = self.dropped_spans = 0
        self._exporter = exporter
        self._lock = threading.Lock()  # guards the queues and counts; never held while exporting
        self._vital: deque[tuple[float, ReadableSpan]] = deque()
        self._detail: deque[tuple[float, ReadableSpan]] = deque()
        self._in_flight: list[tuple[float, ReadableSpan]] = []
        self._failures = 0
        self._retry_at = self._report_at = 0.0
        self._reported = 0

    @property
    def backlog(self) -> int:
        """Spans that have not left yet."""
        return len(self._vital) + len(self._detail) + len(self._in_flight)

    def on_end(self, span: ReadableSpan) -> None:
        with self._lock:
            self._enqueue(time.monotonic(), span)

    def _enqueue(self, since: float, span: ReadableSpan) -> None:
        queue, limit = (self._vital, MAX_VITAL) if _is_vital(span) else (self._detail, MAX_DETAIL)
        queue.append((since, span))
        if len(queue) > limit:
            self._count_dropped(queue.popleft()[1])

    def _count_dropped(self, span: ReadableSpan) -> None:
        self.dropped_spans += 1
        self.dropped_receipts += span.name == codec.RECEIPT

    def pump(self, *, now: bool = False) -> None:
        """Send batches until none is left or one fails. After a failure it backs off, unless `now`."""
        while (self._vital or self._detail) and (now or time.monotonic() >= self._retry_at):
            with self._lock:
                hurry = now or self.backlog > HURRY
                size = BATCH if hurry or self.backlog > 4 * BATCH else SMALL_BATCH
                for queue in (self._vital, self._detail):
                    room = size - len(self._in_flight)
                    self._in_flight += [queue.popleft() for _ in range(min(len(queue), room))]
                spans = [span for _, span in self._in_flight]
            sent = self._export(spans if hurry else _Paced(spans))
            self._failures = 0 if sent else self._failures + 1
            with self._lock:
                batch, self._in_flight = self._in_flight, []
                if not sent:
                    self._retry_at = time.monotonic() + min(0.5 * 2 ** min(self._failures, 8), 10)
                    for since, span in batch:  # to the back, so that a batch the backend refuses blocks no other
                        if time.monotonic() - since < KEEP_SECONDS:
                            self._enqueue(since, span)
                        else:
                            self._count_dropped(span)
                    break
        if time.monotonic() >= self._report_at:
            self._report()

    def _export(self, spans: list[ReadableSpan]) -> bool:
        token = attach(set_value(_SUPPRESS_INSTRUMENTATION_KEY, True))
        try:
            return self._exporter.export(spans) is not SpanExportResult.FAILURE
        except Exception as error:
            if not self._failures:
                cause = error.strerror if isinstance(error, OSError) else None
                log.error("Export to %s failed and will be retried: %s", self.name, cause or type(error).__name__)
            return False
        finally:
            detach(token)

    def _report(self) -> None:
        if self.dropped_spans > self._reported:
            self._reported, self._report_at = self.dropped_spans, time.monotonic() + 30
            log.error(
                "%d receipts and %d other spans have been dropped on the way to %s",
                self.dropped_receipts,
                self.dropped_spans - self.dropped_receipts,
                self.name,
            )

    def offer(self, *, awaited: bool) -> Future[None] | None:
        """Pass on what is queued. If a closing call has `awaited` that, a future is worth a short wait."""
        self.pump()
        return None

    def begin_closing(self) -> None:
        """Make a last try at sending everything."""
        self.pump(now=True)
        try:
            self._exporter.shutdown()
        except Exception as error:
            log.error("Closing %s failed: %s", self.name, type(error).__name__)

    def finish_closing(self, deadline: float) -> None:
        """Count whatever has not left by `deadline` as dropped."""
        with self._lock:
            for _, span in (*self._in_flight, *self._vital, *self._detail):
                self._count_dropped(span)
            self._in_flight = []
            self._vital.clear()
            self._detail.clear()
        self._report()


class ThreadedOutlet(Outlet):
    """For exporters that may wait on the network. `prompt` ones belong to the application, which may flush or
    inspect them as soon as a call has closed."""

    def __init__(self, exporter: SpanExporter, name: str, *, prompt: bool = False) -> None:
        super().__init__(exporter, name)
        self._prompt = prompt
        self._wake = threading.Event()
        self._waiters: deque[Future[None]] = deque()
        self._closing = self._slow = False
        self._thread = threading.Thread(target=self._run, name="callreceipt-export", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._closing:
            self._wake.wait(0.25)
            self._wake.clear()
            waiting = len(self._waiters)
            if self.backlog:
                began = time.monotonic()
                self.pump()
                self._slow = time.monotonic() - began > 0.1
            for _ in range(waiting):
                self._waiters.popleft().set_result(None)
        super().begin_closing()

    def offer(self, *, awaited: bool) -> Future[None] | None:
        waiter: Future[None] | None = None
        if awaited and self._prompt and not self._slow and not self._waiters:
            self._waiters.append(waiter := Future())
        if waiter or self.backlog >= BATCH:
            self._wake.set()
        return waiter

    def begin_closing(self) -> None:
        self._closing = True
        self._wake.set()

    def finish_closing(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        super().finish_closing(deadline)
