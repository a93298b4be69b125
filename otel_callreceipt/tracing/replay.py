"""Recorded calls as spans, through the same recorder and processor as live ones."""

import hashlib
import time
from concurrent.futures import Future

from ..core.events import in_order
from ..core.policy import Policy
from ..core.receipt import Receipt
from ..core.stream import Stream
from .codec import write_labels
from .keys import Key
from .recorder import Recorder
from .trace import Trace

_YEAR_2001_MS = 1e12


def export_stream(
    stream: Stream, policy: Policy, key: Key, recorder: Recorder, covers: dict[str, int] | None = None
) -> Future[Receipt | None]:
    """Export a stream's spans and its receipt. `covers` counts the events taken from other sources' spans.

    Times since 1970 are kept; any others are moved so that the call ends now. The source's id comes from the
    content, so a reader counts a stream once however often it was exported.
    """
    pseudonym = stream.call_id if stream.pseudonymous else key.pseudonym(stream.call_id)
    events = in_order(stream.events)
    first, last = (events[0]["t_ms"], events[-1]["t_ms"]) if events else (0, 0)
    shift_ms = 0 if first >= _YEAR_2001_MS else max(int(time.time() * 1000 - last), 1 - int(first))

    def ns(t_ms: float) -> int:
        return (round(t_ms * 1000) + shift_ms * 1000) * 1000

    labels = write_labels(pseudonym, stream.workflow, stream.tags, policy, stream.origin or recorder.origin)
    safe = [
        {**event, "operation_id": key.operation_id(event["operation_id"])} if "operation_id" in event else event
        for event in events
    ]
    trace = Trace(pseudonym, "replay-" + hashlib.sha256(repr((labels, safe)).encode()).hexdigest()[:16], recorder.emit)
    source = trace.source
    trace.start(ns(first), labels)
    for event, original in zip(safe, events, strict=True):
        trace.add(event, ns(original["t_ms"]))
    trace.finish(ns(last), covers=covers)
    return recorder.flushed(source)
