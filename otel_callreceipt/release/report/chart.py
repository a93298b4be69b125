"""One call laid out on lanes. The page and the terminal both draw this, and decide nothing of their own."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from math import inf
from typing import Literal, NamedTuple

from ...core.evaluate import Lanes
from ...core.events import Event, Gate
from ...core.gates import tool_effect
from ...core.receipt import GateResult, GateStatus, Receipt, Sample
from ...core.timeline import Sound

Lane = Literal["call", "caller", "assistant", "tool", "outcome"]
Tone = Literal["plain", "good", "bad", "doubt"]
LANES: tuple[Lane, ...] = ("call", "caller", "assistant", "tool", "outcome")

_CLOSE_UP_PAST_MS = 30_000  # on a longer chart, a late reply is a sliver
_CONTEXT_MS = 4_000
_RESENT = ("blind_retry", "duplicate")
_ENDINGS = {"fail": "The call ended as failed.", "unknown": "Nothing shows how the call ended."}
_OUTCOMES: Mapping[str, tuple[str, Tone]] = {
    "outcome.expected": ("expected", "plain"),
    "outcome.pending": ("pending", "doubt"),
    "outcome.verified": ("verified", "good"),
    "outcome.refuted": ("refuted", "bad"),
    "outcome.unchecked": ("could not be checked", "doubt"),
    "outcome.none": ("nothing promised", "plain"),
}


class Mark(NamedTuple):
    """A stretch of time on a lane, or a moment if `start` equals `stop`. Milliseconds from the first event."""

    lane: Lane
    start: int
    stop: int
    label: str
    tone: Tone = "plain"


class Flag(NamedTuple):
    """The interval behind a gate's `fail` or `unknown`."""

    gate: Gate
    start: int
    stop: int
    failed: bool
    partial: bool = False  # the gate added up several waits, and this is the last


class View(NamedTuple):
    """A stretch of the call to draw."""

    start: int
    stop: int
    step: int  # between ticks on the axis


class Chart(NamedTuple):
    marks: list[Mark]  # by start. One that is later than the first view is drawn at that view's end
    flags: list[Flag]  # in the order of the gates. A finding about the whole call has none
    views: list[View]  # the whole call, and then close-ups of the flags if it is long


def chart(events: Iterable[Event], receipt: Receipt) -> Chart:
    """`receipt` is what `judge` made of these events."""
    events = list(events)
    origin = min((event["t_ms"] for event in events), default=0)
    lanes = Lanes(events, receipt.policy)
    end = lanes.timeline.end

    def placed(start: float, stop: float) -> tuple[int, int]:
        """The length is rounded, not the stop, so that it agrees with the sentence about it."""
        return round(start - origin), round(start - origin) + round(stop - start)

    raw = _marks(lanes, events, receipt)
    marks = [Mark(lane, *placed(start, stop), label, tone) for lane, start, stop, label, tone in raw]
    marks.sort(key=lambda mark: mark.start)
    flags = [
        Flag(gate, *placed(*interval), result.status == "fail", _is_partial(result, interval))
        for gate, result in receipt.gates.items()
        if result.reason and (interval := _interval(gate, result, lanes))
    ]
    # An outcome that is settled the next day must not squeeze the call into one pixel.
    length = round(end - origin)
    horizon = length + max(length // 4, 3_000)
    length = max(length, 1_000, *(mark.stop for mark in marks if mark.stop <= horizon))
    if any(mark.stop > horizon for mark in marks):
        length += length // 12
    return Chart(marks, flags, [_view(0, length), *_close_ups(flags, length)])


def explain(gates: Mapping[Gate, GateResult], terminal: GateStatus, advisory: Iterable[str]) -> dict[str, str]:
    """A sentence for each gate that failed or is unknown, and under `terminal` for the end of the call."""
    sentences: dict[str, str] = {}
    for gate, result in gates.items():
        if result.status in ("fail", "unknown"):
            text = result.describe()
            sentences[gate] = f"{text[0].upper()}{text[1:]}." + (" This gate is advisory." if gate in advisory else "")
    return sentences | ({"terminal": _ENDINGS[terminal]} if terminal in _ENDINGS else {})


def round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, 50... that is at least `least`."""
    return next(step for power in count() for factor in (1, 2, 5) if (step := factor * int(10**power)) >= least)


_Raw = tuple[Lane, float, float, str, Tone]


def _marks(lanes: Lanes, events: list[Event], receipt: Receipt) -> Iterator[_Raw]:
    timeline = lanes.timeline
    for event in lanes.statuses:
        status, who = event.get("status", "answered"), event.get("answered_by")
        label = ("connected" if status == "in-progress" else status) + (f": {who}" if who else "")
        yield _moment("call", event, label, "bad" if status in ("busy", "failed", "no-answer", "canceled") else "plain")
    yield from (_moment("call", event, "transferred") for event in events if event["type"] == "call.transferred")
    for turn, utterance in enumerate(timeline.utterances, 1):
        yield _sound("caller", utterance, f"turn {turn}")
    for playback in timeline.playbacks:
        yield _sound("assistant", playback, "audio" if playback.interruptible else "audio, not interruptible")
    if not timeline.utterances:
        for event in lanes.reported:
            wait = event["latency_ms"]
            yield "assistant", event["t_ms"], event["t_ms"] + wait, f"reported wait of {wait:.0f} ms", "doubt"
    for time, _ in timeline.declarations:
        yield "call", time, time, "interrupted", "plain"
    yield from _tools(lanes.tools, timeline.end, receipt.gates["tool_effect"])
    for event in lanes.outcomes:
        word, tone = _OUTCOMES[event["type"]]
        yield _moment("outcome", event, f"{event['name']}: {word}" if "name" in event else word, tone)
    outcome = receipt.gates["outcome"]
    if outcome.reason == "not_verified":
        label = f"{outcome.subject}: never checked" if outcome.subject else "never checked"
        yield "outcome", timeline.end, timeline.end, label, "bad"
    yield from _also_over(receipt.responses, receipt.gates["turn_timing"], "also late")
    yield from _also_over(receipt.interruptions, receipt.gates["interruption"], "also slow to stop")


def _also_over(samples: Iterable[Sample], finding: GateResult, label: str) -> Iterator[_Raw]:
    """A gate names only its first failure."""
    for start, value, limit, _, _ in samples:
        if value > limit and (start, value) != (finding.at_ms, finding.measured_ms):
            yield "call", start, start + value, label, "bad"


def _moment(lane: Lane, event: Event, label: str, tone: Tone = "plain") -> _Raw:
    return lane, event["t_ms"], event["t_ms"], label, tone


def _sound(lane: Lane, sound: Sound, label: str) -> _Raw:
    if sound.start_basis and sound.stop_basis:
        return lane, sound.start, sound.stop, label, "plain"
    return lane, sound.start, sound.stop, f"{label}, {'end' if sound.start_basis else 'start'} not recorded", "doubt"


def _tools(events: list[Event], end: float, finding: GateResult) -> Iterator[_Raw]:
    returns = {(event["operation_id"], event["t_ms"]): event for event in events if event["type"] == "tool.returned"}
    attempts = iter(tool_effect.runs(events))
    actions: dict[str, str] = {}
    for event in events:
        kind, key = event["type"], event["operation_id"]
        action = actions.setdefault(key, event["action"]) if "action" in event else actions.get(key, "tool")
        if kind == "tool.attempted":
            start, stop = next(attempts)
            word, tone = _result(returns.get((key, stop)), event.get("read_only", False))
            if finding.reason in _RESENT and (finding.at_ms, finding.subject) == (start, action):
                word, tone = f"sent again, {word}", "bad"
            yield "tool", start, max(start, end) if stop == inf else stop, f"{action}: {word}", tone
        elif kind == "tool.reconciled":
            tone = "bad" if (finding.reason, finding.at_ms) == ("contradicted", event["t_ms"]) else "plain"
            yield _moment("tool", event, f"{action}: found {'applied' if event['applied'] else 'not applied'}", tone)
        elif kind == "tool.replayed":
            yield _moment("tool", event, f"{action}: repeat not sent")
        elif key not in actions:
            yield _moment("tool", event, f"{event['response']}, attempt not recorded", "doubt")


def _result(returned: Event | None, read_only: bool) -> tuple[str, Tone]:
    if returned is None:
        return "no result", "doubt"
    if returned["response"] != "ok":
        return returned["response"], "plain" if returned["response"] == "rejected" else "doubt"
    if read_only:
        return "ok", "plain"
    return ("confirmed", "good") if returned.get("receipt") else ("ok, no reference", "doubt")


def _interval(gate: Gate, result: GateResult, lanes: Lanes) -> tuple[float, float] | None:
    start, end = result.at_ms, lanes.timeline.end
    if result.reason == "not_observed":
        return None
    if result.reason == "not_verified":
        return end, end
    if start is None:
        unsettled = _unsettled_since(lanes.tools, result) if gate == "tool_effect" else None
        return None if unsettled is None else (unsettled, max(unsettled, end))
    if result.reason == "no_response":  # the measurement adds up waits, and this is the last of them
        return start, next((each.start for each in lanes.timeline.utterances if each.start > start), end)
    return start, start + (result.measured_ms or 0)


def _is_partial(result: GateResult, interval: tuple[float, float]) -> bool:
    return (result.measured_ms or 0) - (interval[1] - interval[0]) >= 1


def _unsettled_since(events: list[Event], result: GateResult) -> float | None:
    """When the operation that the finding is about was first attempted."""
    operations: dict[str, list[Event]] = {}
    for event in events:
        operations.setdefault(event["operation_id"], []).append(event)
    for own in operations.values():
        if any(found[:2] == result[:2] and found.subject == result.subject for found in tool_effect.judge(own)[0]):
            return own[0]["t_ms"]
    return None


def _close_ups(flags: list[Flag], length: int) -> list[View]:
    if length <= _CLOSE_UP_PAST_MS:
        return []
    views: list[View] = []
    for flag in sorted(flags, key=lambda flag: flag.start):
        start, stop = max(flag.start - _CONTEXT_MS, 0), min(flag.stop + _CONTEXT_MS, length)
        sliver = flag.stop - flag.start < length / 25 and flag.gate != "outcome" and start < stop
        if sliver and not (views and flag.stop <= views[-1].stop):
            views.append(_view(start, stop))
    return views


def _view(start: int, stop: int) -> View:
    least = max((stop - start) / 8, 100)
    return View(start, stop, 60_000 * round_step(least / 60_000) if least > 20_000 else round_step(least))
