"""Did an interruption stop the audio? t3 is the start of the overlap, t4 the end of the agent's audio."""

from bisect import bisect_right

from ..events import elapsed
from ..policy import Policy
from ..receipt import GateResult, Sample
from ..timeline import Sound, Timeline, weaker


def judge(timeline: Timeline, policy: Policy) -> tuple[list[GateResult], list[Sample]]:
    gate = _Gate(timeline, policy)
    overlapped: dict[int, float] = {}  # by an utterance's identity: the start of its first playback
    for turn, utterance in enumerate(timeline.utterances, 1):
        if (began := gate.utterance(utterance, turn)) is not None:
            overlapped[id(utterance)] = began
    for time, owner in timeline.declarations:
        began = overlapped.get(id(owner))
        if began is None or began > time:
            gate.bare_declaration(time)
    gate.samples.sort(key=lambda sample: sample.start_ms)
    return gate.findings, gate.samples


class _Gate:
    def __init__(self, timeline: Timeline, policy: Policy) -> None:
        self.timeline, self.policy = timeline, policy
        self.findings = list(timeline.lost)
        self.samples: list[Sample] = []
        self.interrupted_at: dict[int, float] = {}  # by playback index

    def utterance(self, utterance: Sound, turn: int) -> float | None:
        """Judge each playback that the utterance overlaps. Returns the start of the first, if any."""
        playbacks, policy = self.timeline.playbacks, self.policy
        index = max(bisect_right(self.timeline.playback_starts, utterance.start) - 1, 0)
        first: float | None = None
        barge_in = declared = False
        while index < len(playbacks) and playbacks[index].start < utterance.stop:
            playback = playbacks[index]
            index += 1
            if playback.stop <= utterance.start or not playback.interruptible or playback.start_basis is None:
                continue
            t3 = max(utterance.start, playback.start)
            covered = utterance.declared_at is not None and playback.start <= utterance.declared_at
            declared = declared or covered
            # If the first overlap is too short for a barge-in, the later ones are shorter still.
            barge_in = barge_in or covered or (first is None and utterance.lasts(t3, policy.min_barge_in_ms))
            first = playback.start if first is None else first
            if not barge_in:
                continue
            if utterance.stop_basis is None and not covered:
                self.findings.append(GateResult("unknown", "missing_speech_stop", t3, turn=turn))
                continue

            self.interrupted_at.setdefault(index - 1, t3)
            last = playback
            while index < len(playbacks) and self._resumes(last, playbacks[index], utterance):
                self.interrupted_at.setdefault(index, t3)
                last = playbacks[index]
                index += 1
            began_inside = playback.start > utterance.start
            onset = Sound(t3, t3, (playback if began_inside else utterance).start_basis, None)
            self._stop(onset, last, "cut_in" if began_inside else "slow_stop", declared, turn)
        return first

    def _resumes(self, stopped: Sound, following: Sound, utterance: Sound) -> bool:
        return (
            stopped.stop_basis is not None
            and following.start_basis is not None
            and following.interruptible
            and following.start < utterance.known_until
            and elapsed(stopped.stop, following.start) < self.policy.join_gap_ms
        )

    def bare_declaration(self, time: float) -> None:
        """The runtime declared an interruption, and no recorded speech overlaps the playback."""
        index = self.timeline.playing_at(time)
        if index is None or (index in self.interrupted_at and self.interrupted_at[index] <= time):
            return
        playback = self.timeline.playbacks[index]
        if playback.interruptible:
            self.interrupted_at[index] = time
            self._stop(Sound(time, time, "runtime", None), playback, "slow_stop", True, None)

    def _stop(self, onset: Sound, playback: Sound, reason: str, declared: bool, turn: int | None) -> None:
        t3, limit = onset.start, self.policy.max_interrupt_stop_ms
        if playback.stop_basis:
            value = elapsed(t3, playback.stop)
            self.samples.append(Sample(t3, value, limit, turn, weaker(onset.start_basis, playback.stop_basis)))
            if value > limit:
                self.findings.append(GateResult("fail", reason, t3, value, limit, turn))
        elif not declared:
            self.findings.append(GateResult("unknown", "missing_playback_stop", t3, turn=turn))
        elif not self.timeline.ended or elapsed(t3, self.timeline.end) > limit:
            self.findings.append(GateResult(self.policy.missing_stop, "missing_playback_stop", t3, turn=turn))
