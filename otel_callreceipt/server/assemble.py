"""A call's stored evidence as one stream, and that stream as the call's next revision."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, cast

import msgspec

from ..core.events import GATES, TERMINAL, Event, in_order
from ..core.policy import Policy
from ..core.settings import Settings
from ..core.stream import Stream
from ..integrations.hosted.facts import Fact
from ..integrations.hosted.story import TICK, Known, tell
from ..tracing import attributes as attr
from ..tracing import codec
from ..tracing.codec import SpanData
from ..tracing.evidence import Evidence
from ..tracing.processor import SCOPE
from .store import Row

log = logging.getLogger(SCOPE)


class Snapshot(msgspec.Struct):
    """All that a revision's spans are made from, so that a change of policy or a retry cannot alter them."""

    events: list[Any]
    workflow: str | None
    tags: dict[str, str]
    policy: str
    origin: dict[str, str]
    covers: dict[str, int]  # how many events of each process's source are among `events`
    notes: list[Any]  # copied from the ledger, which forgets sooner
    revision: int = 0

    @staticmethod
    def of(row: Row) -> "Snapshot | None":
        return msgspec.json.decode(row.snapshot, type=Snapshot) if row.snapshot else None

    def stream(self, call: str) -> Stream:
        events = self.events + _restated(self.events, self.revision - len(self.events))
        policy = Policy.from_text(self.policy)
        return Stream(call, events, self.workflow, self.tags, policy, pseudonymous=True, origin=self.origin)


def _restated(events: list[Event], count: int) -> list[Event]:
    """Readers keep the revision with the most events, but late evidence can replace more events than it adds.

    The difference is made up by repeating the call's terminal status, which no gate reads twice. A call that has
    none says instead that evidence is missing.
    """
    if count <= 0:
        return []
    ending = next((event for event in events if event.get("status") in TERMINAL), None)
    gate = next((event["gate"] for event in events if "gate" in event), "reachability")
    fields = (
        {"type": "call.status", "status": ending["status"]} if ending else {"type": "evidence.missing", "gate": gate}
    )
    # Strictly after or before all others, so that none is taken for a duplicate and the call's end does not move.
    origin, step = (events[-1]["t_ms"], TICK) if ending else (events[0]["t_ms"], -TICK)
    return [cast("Event", {"t_ms": round(origin + step * n, 3), **fields}) for n in range(1, count + 1)]


def assemble(
    row: Row,
    bodies: Iterable[str],
    notes: list[Event],
    settings: Settings,
    read_only: Sequence[str],
    origin: dict[str, str],
) -> Snapshot:
    """`notes` are the ledger's events for the call now. The revision is the last one's if nothing has changed."""
    parts: dict[str, list[Any]] = {"facts": [], "spans": [], "events": []}
    for body in bodies:
        kind, items = msgspec.json.decode(body)
        parts[kind] += items
    earlier, anchor_ms = Snapshot.of(row), round(row.earliest * 1000)
    notes = in_order([*(earlier.notes if earlier else ()), *notes])
    recorded, covers = _recorded(row.call, [SpanData(*span) for span in parts["spans"]], anchor_ms)
    owned = any(source.startswith("live") for source in covers)
    known = Known(recorded.events + parts["events"] + notes, owned, read_only)

    facts = [Fact(*fact) for fact in parts["facts"]]
    told = tell(row.call, facts, known, anchor_ms) if facts or not owned else Stream(row.call, in_order(known.events))
    workflow = recorded.workflow or told.workflow
    policy = recorded.policy or settings.policy_for(workflow)
    labels = workflow, {**told.tags, **recorded.tags}, policy.text
    run = {**(recorded.origin if owned else earlier.origin if earlier else origin), **told.origin}
    events = told.events or _all_missing(anchor_ms)
    if earlier and (events, *labels, run) == (
        earlier.events,
        earlier.workflow,
        earlier.tags,
        earlier.policy,
        earlier.origin,
    ):
        return msgspec.structs.replace(earlier, notes=notes)
    return Snapshot(events, *labels, run, covers, notes, max(len(events), row.revision + 1))


def _all_missing(t_ms: float) -> list[Event]:
    return [{"t_ms": t_ms, "type": "evidence.missing", "gate": gate} for gate in GATES]


def _recorded(call: str, spans: list[SpanData], anchor_ms: float) -> tuple[Stream, dict[str, int]]:
    """What processes recorded of the call, and how many events each of them did."""
    evidence, covers = Evidence(call), dict[str, int]()
    try:
        for span in spans:
            evidence.add(span)
            source = span.attributes[attr.SOURCE]
            numbers = (int(number) + 1 for number, _ in codec.read_events(span.attributes, 0, 0))
            covers[source] = max([covers.get(source, 0), *numbers])
        first, *others = evidence.streams() or [Stream(call, [])]
    except (ValueError, TypeError, ArithmeticError):
        log.error("Call %s has damaged spans, so its gates are unknown", call)
        return Stream(call, _all_missing(anchor_ms)), {}
    if others:  # the id was used for two calls, and one receipt cannot speak for both
        first.events += [event for stream in others for event in stream.events] + _all_missing(anchor_ms)
    return first, dict(sorted(covers.items()))
