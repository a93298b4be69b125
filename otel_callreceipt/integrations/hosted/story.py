"""One call's facts, and what its own processes recorded, as one stream of events."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, cast

from ...core.events import TERMINAL, Event, Gate, in_order
from ...core.stream import MAX_TAGS, Stream
from ...effects.entry import Entry
from ...tracing import attributes as attr
from .facts import REQUEST, Fact, Said, tool

TICK = 0.001  # the least difference between two times, in ms
# Where facts disagree, the earliest in each list stands.
_ENDINGS = ("busy", "no-answer", "canceled", "failed", "completed")
_ANSWERERS = ("voicemail", "ivr", "fax", "human", "unknown")
_ONE_LEG = ("machine", "failed", "human", "connected", "started")
_ANY_LEG = ("human", "connected", "machine", "failed", "started")
_TRANSFER_OUTCOMES = {"human": "outcome.verified", "machine": "outcome.refuted", "failed": "outcome.refuted"}


@dataclass
class Known:
    """What is known of a call from sources other than its provider."""

    events: list[Event] = field(default_factory=list)
    owned: bool = False  # an instrumented process ran the call, and so saw every tool
    read_only: Collection[str] = ()  # tools that change nothing


@dataclass(slots=True)
class Told(Stream):
    """A provider's account of a call."""

    speech: Sequence[Said] = ()

    def rough_edges(self) -> Iterator[Event]:
        """Too rough to judge. An entry with no end lasts until the next begins."""
        for (by_caller, start, stop), following in zip_longest(self.speech, self.speech[1:]):
            party = "user.speech" if by_caller else "assistant.audio"
            if start and (stop := stop or (following and following.start_ms)) and stop > start:
                yield {"t_ms": start, "type": f"{party}.started"}
                yield {"t_ms": stop, "type": f"{party}.stopped"}


def ledger_events(entries: Iterable[Entry], pseudonym: str) -> list[Event]:
    """Exact duplicates of the events in the tools' spans, which a process that died never sent."""
    notes = (note for entry in entries for note in entry.notes if note[0] == pseudonym)
    return [cast("Event", {**fields, "t_ms": ns // 1000 / 1000}) for _, ns, fields in notes]


def tell(call_id: str, facts: Iterable[Fact], known: Known | None = None, anchor_ms: float = 0) -> Stream:
    """`anchor_ms` dates a call in which nothing has a time."""
    story = _Story(set(facts), known or Known(), anchor_ms)
    story.statuses()
    story.answerer()
    story.transfer()
    story.timing()
    story.tools()
    speech = max((fact.value for fact in story.facts["speech"]), key=len, default=())
    return labelled(Told(call_id, in_order(story.known + story.events), speech=speech), story.facts["label"])


def labelled(stream: Stream, facts: Iterable[Fact]) -> Stream:
    labels = dict(sorted((fact.ref, fact.value) for fact in facts if fact.kind == "label"))
    tags = [(name.removeprefix("tag_"), value) for name, value in labels.items() if name.startswith("tag_")]
    stream.workflow, stream.tags = labels.get("workflow"), dict(tags[:MAX_TAGS])
    stream.origin = {attr.RUN_ID: labels["run"]} if "run" in labels else {}
    return stream


def _first(order: Sequence[str], values: Collection[str]) -> str | None:
    return next((value for value in order if value in values), None)


class _Story:
    def __init__(self, facts: set[Fact], known: Known, anchor_ms: float) -> None:
        self.facts: defaultdict[str, list[Fact]] = defaultdict(list)
        for fact in facts:
            self.facts[fact.kind].append(fact)
        self.known, self.owned, self.read_only = in_order(known.events), known.owned, known.read_only
        self.events: list[Event] = []
        times = [fact.t_ms for fact in facts if fact.t_ms is not None]
        times += [event["t_ms"] for event in self.known if not event["type"].startswith("outcome.")]
        self.start, self.last = min(times, default=anchor_ms), max(times, default=anchor_ms)
        edges = [event for event in self.known if event["type"].startswith(("user.speech.", "assistant.audio."))]
        self.heard = len({event["type"].partition(".")[0] for event in edges}) == 2
        # Audio after the end is not judged, so the provider's clock must not cut off what another one recorded.
        self.last_edge = edges[-1]["t_ms"] if edges else self.start
        self.end, self.unreached = self.last, False

    def add(self, t_ms: float, kind: str, **fields: Any) -> None:
        self.events.append(cast("Event", {"t_ms": round(t_ms, 3), "type": kind, **fields}))

    def missing(self, gate: Gate) -> None:
        self.add(self.end, "evidence.missing", gate=gate)

    def time_of(self, kind: str, values: Collection[str], default: float) -> float:
        times = (fact.t_ms for fact in self.facts[kind] if fact.value in values and fact.t_ms is not None)
        return min(times, default=default)

    def statuses(self) -> None:
        seen = {fact.value for fact in self.facts["status"]}
        for status in ("queued", "ringing", "in-progress"):
            if status in seen:
                self.add(self.time_of("status", [status], self.start), "call.status", status=status)
        if (ending := _first(_ENDINGS, seen)) is None:
            return
        self.end = max(self.time_of("status", TERMINAL, self.last), self.last_edge)
        self.unreached = ending != "completed" and "in-progress" not in seen
        theirs = next((event for event in self.known if event.get("status") in TERMINAL), None)
        if theirs is None:
            self.add(self.end, "call.status", status=ending)
        elif theirs["status"] == "completed" != ending:  # the first stands, and a clean exit must not hide a fault
            self.add(theirs["t_ms"] - TICK, "call.status", status=ending)

    def answerer(self) -> None:
        who = _first(_ANSWERERS, {fact.value for fact in self.facts["answered"]})
        if who in ("voicemail", "ivr", "fax"):  # the last word stands
            self.add(self.last, "call.answered", answered_by=who)
        elif who and all(event.get("answered_by", "unknown") == "unknown" for event in self.known):
            self.add(self.time_of("status", ["in-progress"], self.start), "call.answered", answered_by=who)

    def transfer(self) -> None:
        legs: defaultdict[str, set[str]] = defaultdict(set)
        for fact in self.facts["transfer"]:
            legs[fact.ref].add(fact.value)
        state = _first(_ANY_LEG, [_first(_ONE_LEG, states) or "" for states in legs.values()])
        if state is None:
            return
        time = max(self.time_of("transfer", ["connected", state], self.end), self.last_edge)
        if state in ("human", "connected"):
            self.add(time, "call.transferred")
        kind = _TRANSFER_OUTCOMES.get(state, "outcome.expected")
        theirs = [event for event in self.known if event.get("name") == "transfer"]
        if not theirs:
            self.add(time, kind, name="transfer")
        elif kind != "outcome.expected" and theirs[-1]["type"] not in _TRANSFER_OUTCOMES.values():
            self.add(max(time, theirs[-1]["t_ms"] + TICK), kind, name="transfer")
        elif kind == "outcome.refuted":  # only a later check overrules it
            self.add(time, kind, name="transfer")

    def timing(self) -> None:
        """A provider's speech events are notices that come hundreds of ms late, so no edge is made from them."""
        turns = sorted((int(fact.ref), fact.value) for fact in self.facts["turn"])
        for position, (_, latency) in enumerate(turns, -len(turns)):  # they have an order, but no times
            self.add(self.end + position * TICK, "turn.reported", latency_ms=latency)
        if not self.heard:
            self.missing("interruption")
            if not turns or self.facts["unmeasured"]:
                self.missing("turn_timing")

    def tools(self) -> None:
        """A provider shows only that a tool was asked for. The tool's own process has to account for each request."""
        actions = {event["operation_id"]: event["action"] for event in self.known if "action" in event}
        read_only = {*self.read_only, *(event["action"] for event in self.known if event.get("read_only"))}
        requests = (event for event in self.known if event["type"] in ("tool.attempted", "tool.replayed"))
        seen = Counter(tool(actions.get(event["operation_id"]), None).value for event in requests)
        seen.update(self._deliveries(actions))
        unseen = set(Counter(fact.value for fact in self.facts["tool"]) - +seen)
        unseen -= {tool(name, None).value for name in read_only}
        if unseen or not (self.facts["history"] or self.owned or self.unreached):
            self.missing("tool_effect")

    def _deliveries(self, actions: dict[str, str]) -> Counter[str]:
        """By tool: how many more requests its endpoint took than the tool ran for.

        One that was turned away never reached the tool. One that came again reached it again, and is still one.
        """
        more, met = Counter[str](), set[str]()
        for event in self.known:
            if (action := actions.get(request := event.get("operation_id", ""), "")).startswith(REQUEST):
                name = tool(action.removeprefix(REQUEST), None).value
                more[name] += event.get("response") == "rejected"
                if event["type"] == "tool.attempted":
                    more[name] -= request in met
                    met.add(request)
        return more
