"""Turns drafts into OpenTelemetry spans, on the library's own provider and thread."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cached_property, lru_cache

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from ..core.receipt import Receipt
from . import attributes as attr
from .codec import Attributes
from .destinations import Destinations, origin
from .outlet import BATCH, HURRY, SLICE, breathe
from .processor import SCOPE, ReceiptSpanProcessor
from .trace import Draft, ids

MAX_BACKLOG = 50_000  # past this, whoever records does the work itself, so no evidence is lost
log = logging.getLogger(SCOPE)
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_NO_LIMIT = SpanLimits.UNSET


class _Ids(IdGenerator):
    """Gives the SDK the ids that a draft was promised."""

    trace_id = 0
    span_id: int | None = None

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        chosen, self.span_id = self.span_id, None
        return chosen or ids.getrandbits(64) or 1


class _HashedOnce(Resource):
    """The OTLP encoder hashes the resource for every span, and the SDK's hash writes it out as JSON each time."""

    def __init__(self, resource: Resource) -> None:
        super().__init__(resource.attributes, resource.schema_url)
        self._hash = hash(resource)

    def __hash__(self) -> int:
        return self._hash


class Recorder:
    """The provider is never global and its spans are never current, so the application's sampler and limits
    cannot lose a receipt, and the application's own attributes cannot reach one."""

    def __init__(self, destinations: Destinations) -> None:
        self.outlets = destinations.open()
        self.listeners: list[Callable[[Receipt, Attributes], None]] = []
        self._destinations = destinations
        self._own_resource = Resource.create()  # now, because it needs a thread pool, which is gone at exit
        self._queue: deque[Draft | tuple[str | None, Future[Receipt | None]]] = deque()
        self._draining = threading.RLock()  # guards the provider, _ids, _receipts and the unthreaded outlets
        self._ids = _Ids()
        self._receipts: dict[str | None, Receipt] = {}
        self._wake = threading.Event()
        self._closed = False
        threading.Thread(target=self._run, name="callreceipt-recorder", daemon=True).start()

    # Both are looked up late, since applications often set their provider after `configure`.
    @cached_property
    def resource(self) -> Resource:
        return _HashedOnce(self._destinations.host_resource() or self._own_resource)

    @cached_property
    def origin(self) -> dict[str, str]:
        return origin(self.resource)

    @cached_property
    def tracer(self) -> trace.Tracer:
        limits = SpanLimits(  # every one, since the SDK reads the rest from the environment and raises on a bad value
            max_attributes=_NO_LIMIT,
            max_events=_NO_LIMIT,
            max_links=1,
            max_span_attributes=_NO_LIMIT,
            max_event_attributes=_NO_LIMIT,
            max_link_attributes=_NO_LIMIT,
            max_attribute_length=_NO_LIMIT,
            max_span_attribute_length=_NO_LIMIT,
        )
        provider = TracerProvider(ALWAYS_ON, self.resource, False, id_generator=self._ids, span_limits=limits)
        for outlet in self.outlets:
            provider.add_span_processor(outlet)
        provider.add_span_processor(ReceiptSpanProcessor(provider, self._on_receipt))
        return provider.get_tracer(SCOPE)

    def emit(self, draft: Draft) -> None:
        if not self._closed:
            self._queue.append(draft)

    def hurry(self) -> None:
        """Pass on what was emitted now, not at the next quarter of a second."""
        self._wake.set()

    def relieve(self) -> None:
        """Do some of the recorder's work if it has fallen far behind. Call this with no lock held."""
        if len(self._queue) > MAX_BACKLOG:
            self._drain(SLICE)

    def flushed(self, source: str | None = None) -> Future[Receipt | None]:
        """Done when all that was emitted has been passed on. Gives the receipt of a source that has finished."""
        future: Future[Receipt | None] = Future()
        future.set_running_or_notify_cancel()
        self._queue.append((source, future))
        self._wake.set()
        if self._closed:
            self.drain()
        return future

    def drain(self) -> None:
        """Pass on all that was emitted, on this thread."""
        while self._queue:
            self._drain(BATCH)

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(0.25)
            self._wake.clear()
            self._drain(BATCH, paced=True)
            if self._queue:
                self._wake.set()

    def _drain(self, most: int, *, paced: bool = False) -> None:
        waiting = []
        with self._draining:
            for count in range(1, most + 1):
                if not self._queue:
                    break
                item = self._queue.popleft()
                if isinstance(item, tuple):
                    waiting.append((item[1], self._receipts.pop(item[0], None)))
                    continue
                try:
                    self._record(item)
                except Exception as error:  # its sequence number is now missing, which the receipt will show
                    log.error("A span could not be recorded: %s", type(error).__name__)
                if paced and count % SLICE == 0 and len(self._queue) < HURRY:
                    breathe()
            offers = [outlet.offer(awaited=bool(waiting)) for outlet in self.outlets]
        if waiting:
            wait([offer for offer in offers if offer], timeout=0.1)
            for future, receipt in waiting:
                future.set_result(receipt)

    def _record(self, draft: Draft) -> None:
        self._ids.trace_id, self._ids.span_id = draft.trace.trace_id, draft.span_id
        parent = _context(draft.trace.trace_id, draft.parent_id)
        links = [trace.Link(draft.link)] if draft.link else ()
        span = self.tracer.start_span(
            draft.name, parent, attributes=draft.attributes(), links=links, start_time=draft.start_ns
        )
        if draft.error_type or (draft.end_event and draft.end_event.get("response", "ok") not in ("ok", "rejected")):
            span.set_status(trace.StatusCode.ERROR)
        span.end(draft.end_ns)

    def _on_receipt(self, receipt: Receipt, attributes: Attributes) -> None:
        self._receipts[attributes[attr.SOURCE]] = receipt
        for listener in self.listeners:
            listener(receipt, attributes)

    def close(self, timeout: float) -> None:
        """Send what is left within `timeout` seconds, and report what could not be sent."""
        self._closed = True
        self._wake.set()
        self.drain()
        deadline = time.monotonic() + timeout
        with self._draining:
            for outlet in self.outlets:
                outlet.begin_closing()
        for outlet in self.outlets:
            outlet.finish_closing(deadline)


@lru_cache(maxsize=4096)
def _context(trace_id: int, parent_id: int | None) -> Context:
    if parent_id is None:
        return Context()
    parent = trace.SpanContext(trace_id, parent_id, is_remote=False, trace_flags=_SAMPLED)
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())
