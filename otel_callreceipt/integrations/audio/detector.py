"""The starts and stops of speech on one line: a voice detector finds them, and the samples place them."""

from collections import deque
from math import inf
from typing import NamedTuple

import numpy as np

from .refine import CONTEXT, refine
from .samples import Samples
from .silero import WINDOW_SECONDS, Silero
from .tape import Tape

_START, _CONTINUE = 0.5, 0.3  # probabilities of speech
_LEAST_WINDOWS = 3  # fewer make a click
_SILENT_WINDOWS = 10  # this many end the speech


class Edge(NamedTuple):
    time: float  # seconds, on the clock that stamped the frames
    started: bool
    from_samples: bool = True  # False: a runtime's rough time, which the samples could not improve


class Refiner:
    """Keeps recent audio, to refine the edges that another voice detector finds.

    Edges alternate, in time order. Each comes out about a second after it happened, once what follows is known.
    """

    reach = 0.6  # seconds by which a rough edge may be off. A sound that runs on for longer is something else.

    def __init__(self, rate: int) -> None:
        self.tape = Tape(rate)
        self.speaking = False  # by the rough edges
        self._rough: deque[tuple[float, Edge]] = deque()  # each with its position
        self._latest = -inf

    def add(self, pcm: bytes, at: float) -> list[Edge]:
        """Take the next mono frame, whose last sample arrived at `at`."""
        self.tape.add(pcm, at)
        return self._refine(self.tape.end - CONTEXT) if self._rough else []

    def hint(self, time: float, *, started: bool) -> list[Edge]:
        """Take a rough edge. A second start or stop in a row is ignored."""
        if started == self.speaking:
            return []
        position = self.tape.position_of(time) if self.tape.end else inf
        self._note(position, Edge(time, started, from_samples=False))
        return self._refine(inf) if position > self.tape.end else []  # the frames have stopped coming

    def retune(self, rate: int) -> list[Edge]:
        """The frames that follow have another sample rate."""
        edges, self.tape = self._refine(inf), Tape(rate)
        return edges

    def finish(self, time: float) -> list[Edge]:
        """The line closed at `time`."""
        last = max(time, self._latest)  # never before an edge that is already out
        edges = self.hint(time, started=False) + self._refine(inf)
        return [edge._replace(time=min(edge.time, last)) for edge in edges]

    def _note(self, position: float, rough: Edge) -> None:
        self.speaking = rough.started
        self._rough.append((position, rough))

    def _refine(self, until: float) -> list[Edge]:
        edges = []
        while self._rough and self._rough[0][0] <= until:
            rough, edge = self._rough.popleft()
            if rough < inf and (position := refine(self.tape, rough, start=edge.started)) is not None:
                if not edge.started and self._rough and position > self._rough[0][0]:
                    self._rough.popleft()  # the speech runs on into the next start, so it never stopped
                    continue
                if abs((time := self.tape.time_of(position)) - edge.time) <= self.reach:
                    edge = Edge(time, edge.started)
            self._latest = max(edge.time, self._latest + 0.001)
            edges.append(edge._replace(time=self._latest))
        return edges


class SpeechDetector(Refiner):
    """Finds the rough edges itself."""

    reach = 0.3

    def __init__(self, rate: int) -> None:
        super().__init__(rate)
        self._silero = Silero(rate)
        self._window = 0  # the next to be scored
        self._first = self._last = self._voiced = 0  # windows of the speech in progress, and how many had voice

    def feed(self, samples: Samples, at: float) -> list[Edge]:
        """Take the next mono samples, the last of which arrived at `at`."""
        self.tape.add(samples.tobytes(), at)
        self._advance(self._silero.scores(samples))
        return self._refine(self.tape.end - CONTEXT)

    def finish(self, time: float) -> list[Edge]:
        self._advance(self._silero.scores(np.zeros(0, np.int16), last=True))
        if self.speaking:
            self._found(self._last + 1)
        return super().finish(time)

    def _advance(self, scores: list[float]) -> None:
        for window, score in enumerate(scores, self._window):
            if score >= (_CONTINUE if self._voiced else _START):
                self._first = self._first if self._voiced else window
                self._last, self._voiced = window, self._voiced + 1
                if self._voiced == _LEAST_WINDOWS:
                    self._found(self._first)
            elif self._voiced and window - self._last >= _SILENT_WINDOWS:
                self._voiced = 0
                if self.speaking:
                    self._found(self._last + 1)
        self._window += len(scores)

    def _found(self, window: int) -> None:
        position = window * WINDOW_SECONDS
        self._note(position, Edge(self.tape.time_of(position), not self.speaking))
