"""The library on a fake clock and a memory ledger, with everything that it records kept for a test to read."""

import os
from concurrent.futures import wait
from unittest.mock import patch

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from .. import runtime
from ..core.evaluate import judge
from ..core.policy import Policy
from ..core.receipt import Receipt
from ..core.settings import Settings, load_settings
from ..effects.ledger import Ledger
from ..tracing import attributes as attr
from ..tracing.call import Call, current_call
from ..tracing.clock import FakeClock
from ..tracing.codec import SpanData, attributes_of
from ..tracing.destinations import Destinations
from ..tracing.evidence import Evidence
from ..tracing.threads import running_loop


class Harness:
    """What the `callreceipt` fixture gives. Nothing leaves the process, and time passes only through `advance`."""

    def __init__(self) -> None:
        self.clock = FakeClock()
        self.ledger = Ledger(":memory:", clock=self.clock)
        self.ledger.shared = True  # a test is one process, so it may join any call
        self.calls: list[Call] = []
        """Every call that was started, in order."""
        self._exporter = InMemorySpanExporter()
        destinations = Destinations(exporter=self._exporter, environment=False)
        with patch.dict(os.environ, OTEL_SDK_DISABLED="false"):  # test runs often set it, to keep their spans in
            self._runtime = runtime.Runtime(load_settings(), self.ledger, destinations, self.clock, close_timeout=20)
            assert self._runtime.hub.recorder.tracer  # made now, since the SDK reads the variable too
        self._runtime.hub.on_open = self._opened
        self._parts: dict[str, list[Call]] = {}  # by pseudonym: the call, and each join of it after its close
        self._sources: list[str] = []  # one for each of `calls`
        runtime.install(self._runtime)

    def _opened(self, call: Call) -> None:
        parts = self._parts.setdefault(call.id, [])
        if parts:  # the clock may not have moved, and what comes later must still count as later
            call.next_ns(after=max(part.trace.latest_ns for part in parts))
        parts.append(call)
        if call.owner:
            self.calls.append(call)
            self._sources.append(call.trace.source)

    def use_policy(self, policy: Policy) -> None:
        """Judge later calls by this, in place of the project's settings."""
        self._runtime.settings = Settings(policy)

    def advance(self, seconds: float) -> None:
        self.clock.advance(seconds)

    def caller_speaks(self, seconds: float) -> None:
        with self._current().user_speech():
            self.advance(seconds)

    def agent_speaks(self, seconds: float, *, after: float = 0) -> None:
        """Playback that begins `after` seconds of silence."""
        self.advance(after)
        with self._current().playback():
            self.advance(seconds)

    def _current(self) -> Call:
        call = current_call()
        assert call, "there is no current call; use this inside `with call(...)`"
        return call

    @property
    def receipts(self) -> list[Receipt]:
        """One for each call, with any evidence that came after its close. Fails if a call has not closed."""
        __tracebackhide__ = True
        # On an event loop a closing call may need that loop, so waiting long could only time it out.
        closing = [part for parts in self._parts.values() for part in parts if part.owner or part.closing]
        wait([part.finished for part in closing], 1 if running_loop() else 5)
        if waiting := [number for number, call in enumerate(self.calls, 1) if call.receipt is None]:
            raise AssertionError(f"call {waiting[0]} has no receipt yet: close it, or `await call.closed()`")
        late = self._judged_again()
        own = zip(self._sources, self.calls, strict=True)
        return [late.get(source, call.receipt) for source, call in own if call.receipt]

    def _judged_again(self) -> dict[str | None, Receipt]:
        """By source, the calls with evidence that their own receipts have not seen, as `gate` would judge them."""
        evidence = {pseudonym: Evidence(pseudonym) for pseudonym in self._parts}
        for span in self.spans:
            values = attributes_of(span)
            if found := evidence.get(values[attr.CONVERSATION_ID]):
                found.add(SpanData(span.name, "", span.start_time or 0, span.end_time or 0, values))
        return {
            source: judge(stream.events, stream.policy)
            for each in evidence.values()
            for source, (stream, _, added) in each.tellings().items()
            if added and stream.policy
        }

    @property
    def receipt(self) -> Receipt:
        """The receipt of the test's only call."""
        __tracebackhide__ = True
        if len(self.calls) != 1:
            raise AssertionError(f"the test made {len(self.calls)} calls, not one; use `receipts`")
        return self.receipts[0]

    @property
    def spans(self) -> list[ReadableSpan]:
        """Every span that has ended."""
        self._runtime.hub.recorder.flushed().result()
        return list(self._exporter.get_finished_spans())

    def assert_healthy(self) -> None:
        """Fails unless there was a call and every call is healthy."""
        __tracebackhide__ = True
        if not self.calls:
            raise AssertionError("no call was made")
        bad = [f"call {n} is {explain(receipt)}" for n, receipt in enumerate(self.receipts, 1) if not receipt.healthy]
        if bad:
            raise AssertionError("\n".join(bad))

    def close(self) -> None:
        runtime.shutdown(2)


def explain(receipt: Receipt) -> str:
    """The verdict, then a line for each thing that did not hold."""
    return "\n  ".join([receipt.verdict.value, *receipt.problems])
