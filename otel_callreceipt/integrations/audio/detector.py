"""The starts and stops of speech on one line: a voice detector finds them, and the samples place them."""

from math import inf
from typing import NamedTuple

import numpy as np

from .refine import refine
from .samples import Samples
from .silero import WINDOW_SECONDS, Silero
from .tape import Tape

_START, _CONTINUE = 0.5, 0.3  # probabilities of speech
_LEAST_WINDOWS = 3  # fewer make a click
_SILENT_WINDOWS = 10  # this many end the speech
_REACH, _HINT_REACH = 0.4, 0.6  # seconds by which Silero's edge, and a runtime's, may be off


class Edge(NamedTuple):
    time: float  # seconds, on the clock that stamped the frames
    started: bool
    from_samples: bool = True  # False: a runtime's rough time, which the samples could not improve


class Refiner:
    """Keeps recent audio, to refine the edges that another voice detector finds. Edges alternate, in time order."""

    def __init__(self, rate: int) -> None:
        self.tape = Tape(rate)
        self.speaking = False
        self._position = self._time = -inf  # of the last edge

    def retune(self, rate: int) -> None:
        """The frames that follow have another sample rate."""
        self.tape, self._position = Tape(rate), -inf

    def hint(self, time: float, *, started: bool) -> list[Edge]:
        if started == self.speaking:
            return []
        position = None
        if self.tape.end:
            rough = self.tape.position_of(time)
            position = refine(self.tape, rough, start=started, reach=_HINT_REACH, after=self._position)
        return [self._edge_at(position) if position is not None else self._edge(time, from_samples=False)]

    def finish(self, time: float) -> list[Edge]:
        """The line closed at `time`."""
        if not self.speaking:
            return []
        stop = self.hint(time, started=False)[0]
        return [stop._replace(time=min(stop.time, time))]

    def _edge_at(self, position: float) -> Edge:
        self._position = position
        return self._edge(self.tape.time_of(position), from_samples=True)

    def _edge(self, time: float, *, from_samples: bool) -> Edge:
        self.speaking, self._time = not self.speaking, max(time, self._time + 0.001)
        return Edge(self._time, self.speaking, from_samples)


class SpeechDetector(Refiner):
    """Finds the edges itself. Each is reported up to a second after it happened, with its true time."""

    def __init__(self, rate: int) -> None:
        super().__init__(rate)
        self._silero = Silero(rate)
        self._window = 0  # the next to be scored
        self._first = self._last = self._voiced = 0  # windows of the speech in progress, and how many had voice

    def feed(self, samples: Samples, at: float) -> list[Edge]:
        """Take the next mono samples, the last of which arrived at `at`."""
        self.tape.add(samples.tobytes(), at)
        return self._advance(self._silero.scores(samples))

    def finish(self, time: float) -> list[Edge]:
        edges = self._advance(self._silero.scores(np.zeros(0, np.int16), last=True))
        if self.speaking:
            edges.append(self._refined(self._last + 1))
        return [edge._replace(time=min(edge.time, time)) for edge in edges]

    def _advance(self, scores: list[float]) -> list[Edge]:
        edges = []
        for window, score in enumerate(scores, self._window):
            if score >= (_CONTINUE if self._voiced else _START):
                self._first = self._first if self._voiced else window
                self._last, self._voiced = window, self._voiced + 1
                if self._voiced == _LEAST_WINDOWS:
                    edges.append(self._refined(self._first))
            elif self._voiced and window - self._last >= _SILENT_WINDOWS:
                self._voiced = 0
                if self.speaking:
                    edges.append(self._refined(self._last + 1))
        self._window += len(scores)
        return edges

    def _refined(self, window: int) -> Edge:
        rough = window * WINDOW_SECONDS
        position = refine(self.tape, rough, start=not self.speaking, reach=_REACH, after=self._position)
        return self._edge_at(rough if position is None else position)
