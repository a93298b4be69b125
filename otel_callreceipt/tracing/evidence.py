"""One call's exported spans, gathered from any number of sources, as streams that can be judged again."""

from typing import Any, NamedTuple

from ..core.errors import InputError
from ..core.events import GATES, parse_events
from ..core.policy import Policy
from ..core.stream import Stream
from . import attributes as attr
from . import codec
from .codec import Attributes, SpanData


class Telling(NamedTuple):
    stream: Stream
    whole: bool  # False if spans are missing, and every gate was given `evidence.missing`
    added: bool  # whether it has events that its teller's receipt had not seen


class _Source:
    __slots__ = ("covers", "events", "labels", "started_ns")

    def __init__(self, started_ns: int) -> None:
        self.events: dict[int, dict[str, Any]] = {}  # by sequence number, so a span delivered twice counts once
        self.labels: Attributes | None = None  # only owners and replays have them
        self.covers: dict[str, int] | None = None  # known once its `call` or receipt span is seen
        self.started_ns = started_ns


class Evidence:
    """A `live` source owned the call, a `join` source added to it, and a `replay` source retold all of it."""

    def __init__(self, call_id: str) -> None:
        self.call_id = call_id
        self._sources: dict[str, _Source] = {}

    def add(self, span: SpanData) -> None:
        name = span.attributes.get(attr.SOURCE)
        if not isinstance(name, str):
            return
        source = self._sources.get(name) or self._sources.setdefault(name, _Source(span.start_ns))
        source.started_ns = min(source.started_ns, span.start_ns)
        try:
            for sequence, event in codec.read_events(span.attributes, span.start_ns, span.end_ns):
                source.events.setdefault(int(sequence), event)
            if span.name in (codec.STARTED, codec.CALL, codec.RECEIPT):
                source.labels = source.labels or span.attributes
                source.covers = codec.read_coverage(span.attributes) or source.covers
        except (TypeError, ValueError):
            raise InputError(f"call {self.call_id}: a {span.name[:60]!r} span has damaged attributes") from None

    def streams(self) -> list[Stream]:
        """The call with all its evidence: one stream, or one for each time that its id was used for a live call.

        Where spans are missing, every gate gets `evidence.missing`.
        """
        return [telling.stream for telling in self.tellings().values()]

    def tellings(self, prefer: str | None = None) -> dict[str | None, Telling]:
        """`streams`, by the source that owned or retold each. `prefer` is taken over any fuller retelling."""
        sources = self._sources
        replays = [name for name in sources if name.startswith("replay")]
        retold: dict[str, int] = {}
        tellers = []
        if replays:  # the fullest retelling replaces the others, and the sources that it was made from
            sizes = {name: (sources[name].covers or {}).get(name, len(sources[name].events)) for name in replays}
            tellers = [name for name in replays if sizes[name] == max(sizes.values())]
            tellers = [prefer] if prefer in replays and prefer not in tellers else tellers
            retold = sources[tellers[0]].covers or {}
        tellers += [name for name in sources if name.startswith("live") and name not in retold]
        tellers.sort(key=lambda name: sources[name].started_ns)

        members: dict[str | None, list[str]] = {name: [name] for name in tellers} or {None: []}
        for name, source in sources.items():
            if name not in members and name not in replays:
                earlier = [teller for teller in tellers if sources[teller].started_ns <= source.started_ns]
                members[earlier[-1] if earlier else next(iter(members))].append(name)
        return {teller: self._tell(teller, names, retold) for teller, names in members.items() if names}

    def _tell(self, teller: str | None, names: list[str], retold: dict[str, int]) -> Telling:
        events: list[dict[str, Any]] = []
        whole, added = True, False
        for name in names:
            source = self._sources[name]
            first = 0 if name == teller else retold.get(name, 0)
            numbers = sorted(number for number in source.events if number >= first or number < 0)
            events += [source.events[number] for number in numbers]
            total = (source.covers or {}).get(name)  # only an owner's or a replay's is known, once it has ended
            if name != teller:
                total = max(total or 0, first + len(numbers))
            whole = whole and total == first + len(numbers) and numbers == list(range(first, first + len(numbers)))
            whole = whole and source.started_ns > 0  # 0: exported without its times
            if numbers:
                added = added or name != teller or total is None or numbers[-1] >= total
        if not whole:
            last = max((event["t_ms"] for event in events), default=self._sources[names[0]].started_ns // 1_000_000)
            events += [{"t_ms": last, "type": "evidence.missing", "gate": gate} for gate in GATES]

        labels = (self._sources[teller].labels if teller else None) or {}
        try:
            stream = Stream(
                self.call_id,
                parse_events(events),
                str(labels[attr.WORKFLOW]) if attr.WORKFLOW in labels else None,
                codec.read_tags(labels),
                Policy.from_text(str(labels[attr.POLICY])) if attr.POLICY in labels else None,
                pseudonymous=True,
                origin={name: str(labels[name]) for name in attr.ORIGIN if name in labels},
            )
        except InputError as error:
            raise InputError(f"call {self.call_id}: {error}") from None
        return Telling(stream, whole, added)
