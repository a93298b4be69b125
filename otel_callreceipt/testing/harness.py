"""The library on a fake clock and a memory ledger, with everything that it records kept for a test to read."""

from concurrent.futures import wait

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from .. import runtime
from ..core.policy import Policy
from ..core.receipt import Receipt
from ..core.settings import Settings, load_settings
from ..effects.ledger import Ledger
from ..tracing.call import Call, current_call
from ..tracing.clock import FakeClock
from ..tracing.destinations import Destinations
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
        self._runtime = runtime.Runtime(load_settings(), self.ledger, destinations, self.clock, close_timeout=20)
        self._runtime.hub.on_open = self.calls.append
        runtime.install(self._runtime)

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
        """One for each call. Fails if a call has not closed."""
        __tracebackhide__ = True
        # On an event loop a closing call may need that loop, so waiting long could only time it out.
        wait([call.finished for call in self.calls], 1 if running_loop() else 5)
        if waiting := [number for number, call in enumerate(self.calls, 1) if call.receipt is None]:
            raise AssertionError(f"call {waiting[0]} has no receipt yet: close it, or `await call.closed()`")
        return [call.receipt for call in self.calls if call.receipt]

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
