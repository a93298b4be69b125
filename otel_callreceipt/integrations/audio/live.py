"""Feeds the edges of a live call's two voices to its `Call`. Nothing here raises into that call.

Every time is a `time.monotonic()` value, and defaults to now. Use each object from one thread, and `close` it
before the call ends, as edges are recorded some time after they happen.
"""

from bisect import bisect_right
from collections import deque
from math import inf
from typing import NamedTuple

import numpy as np

from ...core.events import Basis, Gate
from ...tracing.call import Call
from ..guard import Guard
from .backlog import Backlog, Frame
from .detector import Edge, Refiner, SpeechDetector
from .samples import Pcm, Samples, mono

AUDIO_GATES: tuple[Gate, ...] = ("turn_timing", "interruption")
AUDIBLE = 300  # about -41 dBFS
HOLE_SECONDS = 0.35  # a shorter silence is part of the speech
DEAF_SECONDS = 5  # this long without the caller's audio leaves a part of the call unheard
_CUT_SECONDS = 3  # how late a cut may be reported
_BREAK_SECONDS = 1  # a line that delivers nothing for this long was muted, or is push-to-talk
NOTICE_SECONDS = 1  # how long after speech an interruption may be put down to it
_WORDS_SECONDS = 2  # and how long after it a transcript may come


def near_speech(edges: list[float], time: float, within: float = NOTICE_SECONDS) -> bool:
    """Whether a time falls in speech or just after it, given the times of its starts and stops in turn."""
    passed = bisect_right(edges, time)
    return passed % 2 == 1 or (passed > 0 and time - edges[passed - 1] <= within)


class _Voice:
    def __init__(self, call: Call) -> None:
        self._call, self._guard = call, Guard(call, *AUDIO_GATES)
        self._closed = False

    def _time(self, at: float | None) -> float:
        return self._call.hub.clock.monotonic() if at is None else at


class CallerAudio(_Voice):
    """The caller's line. With `detect=False` no model runs: `started` and `stopped` say where to look instead."""

    def __init__(self, call: Call, *, detect: bool = True) -> None:
        super().__init__(call)
        self._detect = detect
        self._line = Refiner(8000)  # empty, until a frame gives the rate
        self._fed_at = -inf
        self._backlog, self._taken = Backlog(), 0.0  # and the seconds of audio that have been through it
        self._hints: list[tuple[float, float, bool]] = []  # wait for the backlog: time, place in the audio, started
        self._times: list[float] = []  # of the edges so far
        self._declared: list[float] = []
        self._words: list[tuple[float, float]] = []  # each transcript's time, and how long ago its speech may be

    @property
    def spoke(self) -> bool:
        return bool(self._times or self._hints) or self._line.speaking

    def feed(self, pcm: Pcm, rate: int, *, channels: int = 1, at: float | None = None) -> None:
        """Take the next frame, whose last sample arrived at `at`."""
        with self._guard:
            if self._closed or not len(pcm):
                return
            samples = pcm if channels == 1 and isinstance(pcm, bytes) else mono(pcm, channels).tobytes()
            self._take(self._backlog.add(Frame(samples, rate, self._time(at))))

    def started(self, near: float, *, behind: float | None = None) -> None:
        """The runtime's detector says that speech began at about `near`, at most 4 s ago.

        If the detector is working on old audio, `behind` says how many seconds of audio have been fed since.
        """
        self._hint(near, behind, True)

    def stopped(self, near: float, *, behind: float | None = None) -> None:
        self._hint(near, behind, False)

    def interrupted(self, at: float | None = None) -> None:
        """Declare an interruption, provided that this line turns out to have carried speech just then.

        Without speech there is no onset to measure from, and the stop would look instant.
        """
        self._declared.append(self._time(at))

    def words(self, at: float | None = None, *, since: float = inf) -> None:
        """The runtime made out words, just before `at` or after `since`. With no speech there, a turn was missed."""
        at = self._time(at)
        self._words.append((at, max(at - since, _WORDS_SECONDS)))

    def close(self, at: float | None = None) -> None:
        with self._guard:
            if not self._closed:
                self._take(self._backlog.release())
                self._record(self._line.finish(end := self._time(at)))
                for time in self._declared:
                    if near_speech(self._times, time):
                        self._call.interrupted(at=time)
                if not all(near_speech(self._times, time, within) for time, within in self._words if time <= end):
                    self._call.missing(*AUDIO_GATES)
        self._closed = True
        self._line = Refiner(8000)  # drops the audio

    def _hint(self, near: float, behind: float | None, started: bool) -> None:
        with self._guard:
            place = inf if behind is None else self._taken + self._backlog.seconds - behind
            self._hints.append((near, place, started))
            self._take([])

    def _take(self, frames: list[Frame]) -> None:
        for frame in frames:
            (pcm, rate, at), seconds = frame, frame.seconds
            broke = self._detect and at - self._fed_at > _BREAK_SECONDS + seconds
            if broke or rate != self._line.tape.rate or not self._line.tape.end:
                self._restart(rate, at)
            self._fed_at, self._taken = at, self._taken + seconds
            if isinstance(self._line, SpeechDetector):
                self._record(self._line.feed(mono(pcm, 1), at))
            else:
                self._record(self._line.add(pcm, at))
            if self._hints:  # a backlog can be longer than the tape
                self._pass_hints(self._taken)
        if self._hints and not self._backlog.seconds:
            self._pass_hints(inf)

    def _pass_hints(self, until: float) -> None:
        while self._hints and self._hints[0][1] <= until:
            (near, place, started), tape = self._hints.pop(0), self._line.tape
            if tape.end:
                near = min(near, tape.time_of(tape.end - self._taken + place))
            self._record(self._line.hint(near, started=started))

    def _restart(self, rate: int, at: float) -> None:
        if self._detect:
            self._record(self._line.finish(at))
            self._line = SpeechDetector(rate)
        else:
            self._record(self._line.retune(rate))

    def _record(self, edges: list[Edge]) -> None:
        for edge in () if self._closed else edges:
            self._times.append(edge.time)
            kind = "user.speech.started" if edge.started else "user.speech.stopped"
            self._call.record(kind, at=edge.time, basis="audio" if edge.from_samples else "runtime")


def audible(samples: Samples, rate: int) -> list[tuple[float, float]]:
    """The stretches of clean, synthesized audio that can be heard, in seconds, split at every 20 ms of silence."""
    loud = (np.abs(samples) > AUDIBLE).nonzero()[0]
    if not len(loud):
        return []
    first, last, gap = int(loud[0]), int(loud[-1]), rate // 50
    if last - first + 1 - len(loud) < gap:
        return [(first / rate, (last + 1) / rate)]
    holes = (loud[1:] - loud[:-1] > gap).nonzero()[0]
    starts, stops = [first, *loud[holes + 1].tolist()], [*loud[holes].tolist(), last]
    return [(start / rate, (stop + 1) / rate) for start, stop in zip(starts, stops, strict=True)]


class _Sound(NamedTuple):
    start: float
    stop: float
    interruptible: bool
    basis: Basis


class AgentAudio(_Voice):
    """The agent's own audio. It is clean, so loudness finds its leading silence and its holes."""

    def __init__(self, call: Call, basis: Basis = "audio") -> None:
        super().__init__(call)
        self._basis = basis
        self.busy_until = -inf
        """When the audio given so far, silence included, will have played."""
        self._queued: deque[_Sound] = deque()  # may still be cut
        self._heard: _Sound | None = None  # the latest certain sound of a playback whose stop is not yet recorded

    def play(
        self, pcm: Pcm, rate: int, *, channels: int = 1, at: float | None = None, interruptible: bool = True
    ) -> None:
        """Take audio that starts to play at `at`, or when the audio before it has played, whichever is later."""
        with self._guard:
            samples, at = mono(pcm, channels), self._time(at)
            begin = max(at, self.busy_until)
            self.busy_until = begin + len(samples) / rate
            for start, stop in audible(samples, rate):
                self._queue(_Sound(begin + start, begin + stop, interruptible, self._basis))
            self._settle(min(at, self._time(None)) - _CUT_SECONDS)

    def sound(self, start: float, stop: float, *, interruptible: bool = True, basis: Basis | None = None) -> None:
        """Take a stretch that is already known to be audible, later than those before it."""
        with self._guard:
            self._queue(_Sound(start, stop, interruptible, basis or self._basis))
            self._settle(min(start, self._time(None)) - _CUT_SECONDS)

    def cut(self, at: float | None = None) -> None:
        """Nothing was heard after `at`, at most 3 s ago: the queue was cleared or paused. `play` may follow."""
        with self._guard:
            at = self._time(at)
            self.busy_until = min(self.busy_until, at)
            while self._queued and self._queued[-1].start >= at:
                self._queued.pop()
            if self._queued and self._queued[-1].stop > at:
                self._queued[-1] = self._queued[-1]._replace(stop=at)

    def close(self, at: float | None = None) -> None:
        self.cut(at)
        with self._guard:
            self._settle(inf)
        self._closed = True

    def _queue(self, sound: _Sound) -> None:
        if not self._closed and sound.stop > sound.start:
            self._queued.append(sound)

    def _settle(self, before: float) -> None:
        while self._queued and self._queued[0].stop < before:
            sound, heard = self._queued.popleft(), self._heard
            if not heard or sound.start - heard.stop >= HOLE_SECONDS or sound.interruptible != heard.interruptible:
                self._stop()
                self._call.record(
                    "assistant.audio.started", at=sound.start, basis=sound.basis, interruptible=sound.interruptible
                )
            self._heard = sound
        following = min(before, self._queued[0].start) if self._queued else before
        if self._heard and following - self._heard.stop >= HOLE_SECONDS:
            self._stop()

    def _stop(self) -> None:
        if self._heard:
            self._call.record("assistant.audio.stopped", at=self._heard.stop, basis=self._heard.basis)
            self._heard = None
