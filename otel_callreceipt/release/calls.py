"""From spans in any order to one summary a call.

The first pass keeps receipts and, of other spans, only which events each source had. A second pass is made
only if some receipt had not seen all of them, and gathers events for those calls alone.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, reduce

import msgspec

from ..core.errors import InputError
from ..core.evaluate import judge
from ..core.settings import Settings
from ..core.stream import Stream
from ..tracing import attributes as attr
from ..tracing import codec
from ..tracing.codec import SpanData
from ..tracing.evidence import Evidence, Telling
from ..tracing.receipt_span import receipt_attributes
from .parts import ALL, MARKS, event_bit, has_all, is_cut
from .selection import Labels, Selection
from .sources import Progress, Sources, call_of, is_url
from .summary import CallSummary, Summarizer, Unfinished, read_labels, worse

_SWEEP_EVERY = 20_000  # calls with spans that no receipt is yet known to cover


@dataclass
class Calls:
    """What the sources say of the selected calls."""

    sources: Sources
    selection: Selection
    summaries: list[CallSummary] = field(default_factory=list)  # one a call, in the order first seen
    unfinished: list[Unfinished] = field(default_factory=list)
    cut: list[CallSummary] = field(default_factory=list)  # a file holds the receipt, and has lost other spans
    left_out: int = 0  # calls with a receipt that the selection excluded
    judged_again: int = 0

    @property
    def gaps(self) -> list[str]:
        return self.sources.gaps

    def streams(self, chosen: Iterable[CallSummary]) -> Iterator[tuple[CallSummary, Stream]]:
        """The events of these calls, from one more pass. A call whose detail spans are absent is left out."""
        wanted = {call.id: call for call in chosen}
        for evidence in _gather(self.sources, {call.id: call.last_batch for call in wanted.values()}):
            call = wanted[evidence.call_id]
            source = call.details.source
            telling = evidence.tellings(prefer=source).get(source)
            if telling and telling.whole:
                yield call, telling.stream


def read_calls(
    sources: Iterable[str],
    selection: Selection | None = None,
    settings: Settings | None = None,
    progress: Progress | None = None,
) -> Calls:
    selection = selection or Selection()
    calls = Calls(Sources(sources, selection, progress), selection)
    tally = _Tally(calls, Summarizer(settings or Settings()))
    for number, batch in enumerate(calls.sources.read()):
        try:
            tally.add(batch, number)
        except InputError as error:
            raise InputError(f"{calls.sources.current}: {error}") from None
    tally.settle()
    return calls


class _Seen(msgspec.Struct, gc=False):
    """The spans of one source."""

    trace_id: str
    time_ns: int
    service: str | None
    last_batch: int
    count: int = 0  # of events, going by the highest number
    parts: int = 0
    labels: Labels | None = None

    def note_event(self, sequence: int) -> None:
        self.parts |= event_bit(sequence)
        if sequence >= self.count:
            self.count = sequence + 1


class _Tally:
    def __init__(self, calls: Calls, summarize: Summarizer) -> None:
        self._calls, self._summarize = calls, summarize
        self._matches = cache(calls.selection.matches)
        self._receipts: dict[str, CallSummary] = {}
        self._more: dict[str, dict[str, CallSummary]] = {}  # by source, for calls with more than one receipt
        self._seen: dict[str, dict[str, _Seen]] = {}
        self._swept: dict[str, int] = {}  # by call, the parts that `_sweep` forgot of its first receipt's source
        self._sweep_at = _SWEEP_EVERY
        self._files: list[str | None] = []  # by batch. None for a backend, which may hold any part of a call
        self._marked: set[str | None] = set()  # the files that have start marks

    def add(self, batch: list[SpanData], number: int) -> None:
        name = self._calls.sources.current
        self._files.append(None if is_url(name) else name)
        for span in batch:
            get = span.attributes.get
            if span.name == codec.RECEIPT or (attr.VERDICT in span.attributes and get(attr.SCHEMA)):  # or renamed
                self._add_receipt(span, number)
                continue
            source = get(attr.SOURCE)
            if source is None and span.name != codec.STARTED and (span.name != codec.CALL or not get(attr.CALL_ID)):
                continue  # the application's, or a quality score
            try:
                call_id = get(attr.CONVERSATION_ID) or get(attr.CALL_ID)
                if type(call_id) is not str or type(source) is not str:
                    call_id, source = call_of(span) or span.trace_id, str(source or "")
                sources = self._seen.get(call_id) or self._seen.setdefault(call_id, {})
                if (seen := sources.get(source)) is None:
                    seen = sources[source] = _Seen(span.trace_id, span.end_ns, span.service, number)
                seen.last_batch = number
                if span.end_ns > seen.time_ns:
                    seen.time_ns = span.end_ns
                if (sequence := get(attr.SEQUENCE)) is not None:
                    seen.note_event(int(sequence))
                if (sequence := get(attr.END_SEQUENCE)) is not None:
                    seen.note_event(int(sequence))
                if span.name in MARKS:
                    seen.parts |= MARKS[span.name]
                    seen.labels = seen.labels or read_labels(span)
                    if span.name == codec.STARTED:
                        self._marked.add(name)
            except (TypeError, ValueError, OverflowError):
                raise InputError(f"a {span.name[:60]!r} span has damaged attributes") from None
        if len(self._seen) > self._sweep_at:
            self._sweep()
            self._sweep_at = 2 * len(self._seen) + _SWEEP_EVERY

    def _add_receipt(self, span: SpanData, number: int) -> None:
        if (call_id := call_of(span)) is None:
            raise InputError(f"a receipt has no {attr.CALL_ID}")
        receipt = self._summarize(call_id, span)
        first = self._receipts.setdefault(call_id, receipt)
        first.last_batch = number
        if first is not receipt and (first.packed != receipt.packed or first.profile is not receipt.profile):
            by_source = self._more.get(call_id) or self._more.setdefault(call_id, {_origin(first): first})
            origin = _origin(receipt)
            by_source[origin] = _latest([by_source.get(origin, receipt), receipt])

    def _sweep(self) -> None:
        """Forget the spans that their own source's receipt covers."""
        for call_id in [call_id for call_id in self._seen if call_id in self._receipts]:
            receipt, sources = self._receipts[call_id], self._seen[call_id]
            receipt.last_batch = max(receipt.last_batch, *(seen.last_batch for seen in sources.values()))
            details = receipt.details
            if details.source in sources and sources[details.source].count <= details.count:
                parts = self._swept.get(call_id, 0) | sources.pop(details.source).parts
                self._swept[call_id] = ALL if has_all(parts, details.count) else parts
                if not sources:
                    del self._seen[call_id]

    def settle(self) -> None:
        self._sweep()
        calls, doubtful = self._calls, {}
        for call_id, receipt in self._receipts.items():
            if call_id not in self._more and call_id not in self._seen:
                standing, unseen = [receipt] if self._selected(receipt) else [], False
            else:
                standing, unseen = self._weigh(call_id, list(self._more.get(call_id, {"": receipt}).values()))
            if not standing:
                calls.left_out += 1
                continue
            if cut := next((each for each in standing if self._is_cut(each, receipt)), None):
                calls.cut.append(cut)
            if unseen:
                doubtful[call_id] = len(calls.summaries), standing
            calls.summaries.append(summary := reduce(worse, standing))
            summary.last_batch = receipt.last_batch
        for call_id, sources in self._seen.items():
            if call_id not in self._receipts:
                owners = [seen for source, seen in sources.items() if not _joined(source)]
                self._note_unfinished(call_id, owners or list(sources.values()), owned=bool(owners))

        positions = {call_id: self._receipts[call_id].last_batch for call_id in doubtful}
        for evidence in _gather(calls.sources, positions):
            index, standing = doubtful.pop(evidence.call_id)
            calls.summaries[index] = reduce(worse, (self._judge_again(receipt, evidence) for receipt in standing))
            calls.summaries[index].last_batch = positions[evidence.call_id]
            calls.judged_again += 1
        if doubtful:
            raise InputError("the sources changed while they were being read")

    def _selected(self, receipt: CallSummary) -> bool:
        return self._matches(receipt.profile.labels) and self._calls.selection.includes(receipt.id, receipt.time_ns)

    def _is_cut(self, receipt: CallSummary, first: CallSummary) -> bool:
        """`first` is the call's first receipt."""
        file, seen = self._files[first.last_batch], self._seen.get(first.id, {})
        marked, swept = file in self._marked, self._swept.get(first.id, 0)
        if file is None or (receipt is first and swept == ALL) or not (seen or swept or marked):
            return False
        details = receipt.details
        parts = swept if details.source == first.details.source else 0
        parts |= seen[details.source].parts if details.source in seen else 0
        return bool(details.source) and is_cut(parts, details.count, marked=marked)

    def _weigh(self, call_id: str, receipts: list[CallSummary]) -> tuple[list[CallSummary], bool]:
        """The receipts that stand, and whether the sources hold events that they have not seen."""
        seen = self._seen.get(call_id, {})
        told = [(receipt, receipt.details) for receipt in receipts]
        own = {details.source for receipt, details in told if self._selected(receipt)}
        chosen = [(r, d) for r, d in told if self._selected(r) or own.intersection(d.others)]
        standing = [receipt for receipt, details in chosen if details.source.startswith("live")]
        if retellings := [receipt for receipt, details in chosen if not details.source.startswith("live")]:
            best = _latest(retellings)
            covered = best.details.others
            standing = [best, *(r for r in standing if covered.get(r.details.source, -1) < r.details.count)]
            if not best.details.source:  # nothing says what it judged, so only its revision can place it
                standing = [_latest(standing)]

        accounted = {source for _, details in told for source in details.covers}
        orphans = [source for source in seen if source not in accounted and not _joined(source)]
        if "" in accounted or orphans == [""]:  # a receipt or a mark that does not name its source
            orphans = orphans[1:]
        self._note_unfinished(call_id, [seen[source] for source in orphans], owned=True)

        judged = {source: count for receipt in standing for source, count in receipt.details.covers.items()}
        counts = [(source, each.count) for source, each in seen.items()]
        counts += [pair for _, details in chosen for pair in details.covers.items()]
        return standing, any(
            count > judged.get(source, 0)
            for source, count in counts
            if _joined(source) or (source and source in judged)
        )

    def _note_unfinished(self, call_id: str, sources: list[_Seen], *, owned: bool) -> None:
        """Spans count unless their labels rule them out. A joiner's have none, and a backend may be showing one
        whose call is older than the time that was read, so there only its service can select it."""
        selection = self._calls.selection
        for seen in sources:
            if seen.labels:
                counts = self._matches(seen.labels)
            elif owned or self._files[seen.last_batch]:
                counts = selection.service in (None, seen.service)
            else:
                counts = self._matches(Labels(service=seen.service))
            if counts and selection.includes(call_id, seen.time_ns):
                self._calls.unfinished.append(Unfinished(call_id, seen.trace_id, seen.time_ns, seen.labels))
                return

    def _judge_again(self, receipt: CallSummary, evidence: Evidence) -> CallSummary:
        source = receipt.details.source
        tellings = evidence.tellings(prefer=source)
        mine = [tellings[source]] if source in tellings else list(tellings.values())
        if source in tellings and not tellings[source].added:
            return receipt  # the new events belong to another call with the same id
        return reduce(worse, (self._judge(receipt, telling) for telling in mine))

    def _judge(self, receipt: CallSummary, telling: Telling) -> CallSummary:
        events = telling.stream.events
        if not telling.whole:  # gaps can look like failures, so only what is plain in itself is kept
            events = [event for event in events if event["type"] in ("evidence.missing", "outcome.refuted")]
        labels = receipt.profile.labels
        attributes = codec.write_labels(
            receipt.id,
            labels.workflow,
            dict(labels.tags),
            receipt.policy,
            {attr.RUN_ID: labels.run} if labels.run else {},
        )
        attributes |= receipt_attributes(judge(events, receipt.policy)) | {attr.SOURCE: receipt.details.source}
        span = SpanData(codec.RECEIPT, receipt.trace_id, receipt.time_ns, receipt.time_ns, attributes, labels.service)
        again = self._summarize(receipt.id, span)
        return again if telling.whole else worse(receipt, again)


def _joined(source: str) -> bool:
    return bool(source) and not source.startswith(("live", "replay"))


def _origin(receipt: CallSummary) -> str:
    """Receipts of one origin replace one another. Those that name no source are kept apart by run."""
    return receipt.details.source or f"run {receipt.profile.labels.run}"


def _latest(receipts: list[CallSummary]) -> CallSummary:
    """The highest revision, or the worse on a tie."""
    highest = max(receipt.details.revision for receipt in receipts)
    return reduce(worse, (receipt for receipt in receipts if receipt.details.revision == highest))


def _gather(sources: Sources, last_batch: Mapping[str, int]) -> Iterator[Evidence]:
    """Each wanted call's evidence, as soon as its last span has gone by."""
    due: dict[int, list[str]] = {}
    for wanted, number in last_batch.items():
        due.setdefault(number, []).append(wanted)
    gathered: dict[str, Evidence] = {}
    for number, batch in enumerate(sources.again() if due else ()):
        for span in batch:
            if (call_id := call_of(span)) and call_id in last_batch:
                (gathered.get(call_id) or gathered.setdefault(call_id, Evidence(call_id))).add(span)
        yield from (gathered.pop(wanted) for wanted in due.pop(number, ()) if wanted in gathered)
        if not due:
            return
