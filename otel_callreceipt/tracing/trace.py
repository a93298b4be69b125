"""One source's share of a call's trace: events in, drafts of spans out."""

import os
import random
import threading
from collections.abc import Callable
from typing import Any, Literal

from opentelemetry.trace import SpanContext

from ..core.events import GATES, MAX_EVENTS, TERMINAL
from . import attributes as attr
from . import codec
from .codec import Attributes, Fields
from .keys import trace_ids

# Our own generator: applications seed the shared one, and forked workers inherit its state.
ids = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ids.seed)

_OPENS = {"user.speech.started": "user_speech", "assistant.audio.started": "playback"}
_CLOSES = {"user.speech.stopped": "user_speech", "assistant.audio.stopped": "playback"}
_ROOM = MAX_EVENTS - len(GATES) - 1  # leaves room to say that evidence was dropped, and how the call ended


class Draft:
    """A span as the caller's thread notes it. The recorder's thread makes the real one."""

    end_ns = 0
    end_event: Fields | None = None
    end_sequence = 0
    error_type: str | None = None
    link: SpanContext | None = None
    span_id: int | None = None  # None: any
    idle_since: int | None = None  # of a generator tool: when it last yielded, unless it is running

    def __init__(
        self, trace: "Trace", name: str, ns: int, parent: "Draft | None", extra: Attributes | None = None
    ) -> None:
        self.trace, self.source, self.name, self.start_ns = trace, trace.source, name, ns
        self.parent_id = parent.span_id if parent and parent.trace is trace else trace.root_id
        self.extra = extra
        self.event: Fields | None = None
        self.sequence = 0

    def attributes(self) -> dict[str, Any]:
        values = {attr.CONVERSATION_ID: self.trace.pseudonym, attr.SOURCE: self.source}
        if self.extra:
            values.update((name, value) for name, value in self.extra.items() if attr.allowed(name))
        if self.event:
            codec.write_event(values, self.event, self.sequence, closing=False)
            if self.event["type"] == "tool.attempted":
                values[attr.OPERATION_NAME] = "execute_tool"
        if self.end_event:
            codec.write_event(values, self.end_event, self.end_sequence, closing=True)
        if self.error_type:
            values[attr.ERROR_TYPE] = self.error_type
        return values


def new_source(kind: Literal["live", "join"]) -> str:
    return f"{kind}-{ids.getrandbits(64):016x}"


class Trace:
    """Numbers a source's events, so that a reader can tell when one is missing, and pairs them into spans.

    Times are nanoseconds since 1970, in whole microseconds. Events must be valid. Thread-safe.
    """

    def __init__(self, pseudonym: str, source: str, emit: Callable[[Draft], None]) -> None:
        self.pseudonym, self.source, self._emit = pseudonym, source, emit
        self.trace_id, self.root_id = trace_ids(pseudonym)
        self.latest_ns = 0
        self._lock = threading.RLock()  # guards all below. Re-entrant: collecting a generator can end its span anywhere
        self._count = 0
        self._open: dict[Draft, None] = {}
        self._paired: dict[str, Draft] = {}  # open spans that `add` will close, by span name or operation id
        self._root: Draft | None = None

    def start(self, ns: int, labels: Attributes, link: SpanContext | None = None) -> None:
        """Begin as the call's owner. The mark leaves at once, so that a crash leaves a trace."""
        self._root = root = Draft(self, codec.CALL, ns, None, labels)
        root.span_id, root.parent_id, root.link = self.root_id, None, link
        self.mark(codec.STARTED, ns, extra=labels)

    def add(self, event: Fields, ns: int, parent: Draft | None = None, extra: Attributes | None = None) -> None:
        """Record any event: as the start or end of a span where it has a partner, else as a mark."""
        kind = event["type"]
        with self._lock:
            if kind in _OPENS or kind == "tool.attempted":
                key = _OPENS.get(kind) or event["operation_id"]
                if earlier := self._paired.get(key):
                    self.end(earlier, ns)
                name = _OPENS.get(kind) or f"execute_tool {event['action']}"
                self._paired[key] = self.begin(name, ns, event, parent)
                return
            if kind in _CLOSES or kind == "tool.returned":
                draft = self._paired.pop(_CLOSES.get(kind) or event["operation_id"], None)
                if draft:
                    self.end(draft, ns, event)
                    return
            self.mark(kind, ns, event, parent, extra)

    def mark(
        self,
        name: str,
        ns: int,
        event: Fields | None = None,
        parent: Draft | None = None,
        extra: Attributes | None = None,
    ) -> None:
        with self._lock:
            self.end(self.begin(name, ns, event, parent, extra), ns)

    def begin(
        self,
        name: str,
        ns: int,
        event: Fields | None = None,
        parent: Draft | None = None,
        extra: Attributes | None = None,
    ) -> Draft:
        with self._lock:
            draft = Draft(self, name, ns, parent, extra)
            if event:
                if (sequence := self._number(event, ns)) is None:
                    return draft
                draft.event, draft.sequence = event, sequence
            self._open[draft] = None
            return draft

    def announce(self, draft: Draft) -> None:
        """Send an open span's first event ahead as a mark, in case this process dies before the span ends."""
        if draft.event:
            mark = Draft(self, draft.event["type"], draft.start_ns, None)
            mark.source, mark.event, mark.sequence = draft.source, draft.event, draft.sequence
            mark.end_ns = draft.start_ns
            self._emit(mark)

    def end(self, draft: Draft, ns: int, event: Fields | None = None, error_type: str | None = None) -> None:
        """End a span. If it has ended already, or `ns` precedes its start, `event` becomes a mark."""
        with self._lock:
            if draft in self._open:
                del self._open[draft]
                draft.end_ns, draft.error_type = max(ns, draft.start_ns), error_type
                if event and ns >= draft.start_ns:
                    if (sequence := self._number(event, ns)) is not None:
                        draft.end_event, draft.end_sequence = event, sequence
                    event = None
                self._emit(draft)
            if event:
                self.mark(event["type"], ns, event)

    def _number(self, event: Fields, ns: int) -> int | None:
        """The event's sequence number, or None past the limit, where evidence is dropped and said to be."""
        if self._count >= _ROOM:
            if self._count == _ROOM:
                for gate in GATES:
                    mark = Draft(self, "evidence.missing", ns, None)
                    mark.event, mark.sequence, mark.end_ns = {"type": mark.name, "gate": gate}, self._count, ns
                    self._count += 1
                    self._emit(mark)
            if self._count == MAX_EVENTS or event.get("status") not in TERMINAL:
                return None
        if ns > self.latest_ns:
            self.latest_ns = ns
        self._count += 1
        return self._count - 1

    def leave(self, ns: int) -> None:
        """Send the spans that `add` opened, without their closing events."""
        with self._lock:
            while self._paired:
                self.end(self._paired.popitem()[1], ns)

    def finish(self, ns: int, error_type: str | None = None, covers: dict[str, int] | None = None) -> None:
        """End every open span and then `call`, which yields the receipt. Later events count as a joiner's.

        `covers` names other sources whose events were copied into this one.
        """
        with self._lock:
            for draft in list(self._open):
                if draft.idle_since and draft.event:
                    returned = {"type": "tool.returned", "operation_id": draft.event["operation_id"]}
                    self.end(draft, draft.idle_since, returned | {"response": "cancelled"})
                else:
                    self.end(draft, ns)
            if root := self._root:
                counts = {self.source: self._count, **(covers or {})}
                root.extra = {**(root.extra or {}), attr.EVIDENCE: codec.write_coverage(counts)}
                root.end_ns, root.error_type = max(ns, root.start_ns, self.latest_ns), error_type
                self._emit(root)
            self._become_joiner()

    def after_fork(self) -> None:
        """The parent still owns the call and its open spans."""
        self._lock = threading.RLock()
        self._become_joiner()

    def _become_joiner(self) -> None:
        self.source, self._count, self._root = new_source("join"), 0, None
        self._open, self._paired = {}, {}
