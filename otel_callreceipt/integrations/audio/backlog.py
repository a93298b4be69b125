"""Frames that were held up, as by a blocked event loop, arrive all at once. Only the last of them is on time."""

from math import inf
from typing import NamedTuple

_LATE = 0.5  # seconds. The tape corrects a shorter delay before any edge is placed.
_CATCHING_UP = 1  # seconds that the frames behind a late one get to arrive
_MOST = 10  # seconds of audio


class Frame(NamedTuple):
    pcm: bytes  # mono
    rate: int
    at: float

    @property
    def seconds(self) -> float:
        return len(self.pcm) / 2 / self.rate


class Backlog:
    """Keeps a late frame and those behind it, until their true times are known."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of audio kept
        self._frames: list[Frame] = []
        self._latest = inf

    def add(self, frame: Frame) -> list[Frame]:
        """Gives the frames that can now be dated."""
        waited, self._latest = frame.at - self._latest, frame.at
        if not self._frames and waited <= _LATE + frame.seconds:
            return [frame]
        self._frames.append(frame)
        self.seconds += frame.seconds
        return self.release() if frame.at - self._frames[0].at >= _CATCHING_UP or self.seconds > _MOST else []

    def release(self) -> list[Frame]:
        """No frame can have ended after the next began."""
        dated, limit = [], inf
        for frame in reversed(self._frames):
            dated.append(frame._replace(at=min(frame.at, limit)))
            limit = dated[-1].at - frame.seconds
        self._frames, self.seconds = [], 0.0
        return dated[::-1]
