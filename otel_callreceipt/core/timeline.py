"""Who was making sound when: audio edges paired into utterances and playbacks."""

from bisect import bisect_right
from dataclasses import dataclass, field

from .events import BASES, Basis, Event, elapsed
from .policy import Policy
from .receipt import GateResult


@dataclass(slots=True)
class Sound:
    """A playback, a burst of caller speech, or an utterance made of such bursts."""

    start: float
    stop: float
    start_basis: Basis | None  # None: the start was not recorded, and `start` is the stop's time
    stop_basis: Basis | None  # None: open, and `stop` is that party's next start or the end
    interruptible: bool = True
    bursts: list["Sound"] | None = None  # of an utterance that has several
    declared_at: float | None = None  # the runtime's latest `user.interrupted` for this utterance

    @property
    def known_until(self) -> float:
        """The last moment at which this was certainly sounding."""
        if self.stop_basis:
            return self.stop
        return self.bursts[-1].start if self.bursts else self.start

    def lasts(self, since: float, length_ms: float) -> bool:
        """Whether there is `length_ms` of sound from `since` on, leaving out the gaps."""
        total: float = 0
        for burst in reversed(self.bursts or (self,)):
            if burst.stop <= since or total >= length_ms:
                break
            total += elapsed(max(burst.start, since), burst.stop)
        return total >= length_ms


@dataclass(slots=True)
class Timeline:
    end: float
    ended: bool  # False when `end` is only the last event
    utterances: list[Sound]
    playbacks: list[Sound]
    playback_starts: list[float]
    lost: list[GateResult]  # edges that must have existed but were not recorded
    declarations: list[tuple[float, Sound | None]] = field(default_factory=list)  # each with its utterance

    def playing_at(self, time: float) -> int | None:
        """The index of the playback that is, or if open may be, sounding at `time`."""
        index = bisect_right(self.playback_starts, time) - 1
        if index < 0:
            return None
        playback = self.playbacks[index]
        return index if time < playback.stop or playback.stop_basis is None else None


def build(
    speech: list[Event], audio: list[Event], declarations: list[float], end: float, ended: bool, policy: Policy
) -> Timeline:
    """Pair the edges, which are in time order and none of them after `end`."""
    lost: list[GateResult] = []
    utterances = _join(_pair(speech, "user.speech.started", "speech", end, lost), policy.join_gap_ms)
    playbacks = _pair(audio, "assistant.audio.started", "playback", end, lost)
    timeline = Timeline(end, ended, utterances, playbacks, [playback.start for playback in playbacks], lost)
    if declarations:
        starts = [utterance.start for utterance in utterances]
        for time in declarations:
            index = bisect_right(starts, time) - 1
            owner = None
            if index >= 0 and elapsed(utterances[index].stop, time) <= policy.min_barge_in_ms:
                owner = utterances[index]
                owner.declared_at = time
            timeline.declarations.append((time, owner))
    return timeline


def _pair(edges: list[Event], start_type: str, party: str, end: float, lost: list[GateResult]) -> list[Sound]:
    sounds: list[Sound] = []
    sounding: Sound | None = None
    without_stop: list[float] = []
    without_start: list[float] = []
    starts = 0
    for edge in edges:
        time = edge["t_ms"]
        if edge["type"] == start_type:
            starts += 1
            if sounding:
                sounding.stop = time
                without_stop.append(sounding.start)
            sounding = Sound(time, end, edge.get("basis", "runtime"), None, edge.get("interruptible", True))
            sounds.append(sounding)
        elif sounding:
            sounding.stop, sounding.stop_basis = time, edge.get("basis", "runtime")
            sounding = None
        else:
            sounds.append(Sound(time, time, None, edge.get("basis", "runtime")))
            without_start.append(time)
    # A source may mark only the ends of speech, or only the starts of either party: then nothing was lost.
    if without_start and (starts or party == "playback"):
        lost.append(GateResult("unknown", f"missing_{party}_start", without_start[0]))
    if without_stop and starts < len(edges):
        lost.append(GateResult("unknown", f"missing_{party}_stop", without_stop[0]))
    return sounds


def _join(bursts: list[Sound], gap_ms: float) -> list[Sound]:
    utterances: list[Sound] = []
    last: Sound | None = None
    for burst in bursts:
        if last and last.stop_basis and elapsed(last.stop, burst.start) < gap_ms:
            if last.bursts is None:
                last.bursts = [Sound(last.start, last.stop, last.start_basis, last.stop_basis)]
            last.bursts.append(burst)
            last.stop, last.stop_basis = burst.stop, burst.stop_basis
        else:
            utterances.append(last := burst)
    return utterances


def weaker(first: Basis | None, second: Basis | None) -> Basis:
    """The weaker of two edges' bases. An edge with none rests on the runtime's word."""
    one, other = first or "runtime", second or "runtime"
    return one if one == other else max(one, other, key=BASES.index)
