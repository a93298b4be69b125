"""The last few seconds of one line, and when each sample was captured.

A *position* is seconds of audio since the first sample. A *time* is on the clock that stamped the frames.
"""

from collections import deque

import numpy as np

from .samples import MAX_RATE, MIN_RATE, Floats, Samples

KEEP_SECONDS = 5


class Tape:
    def __init__(self, rate: int) -> None:
        if not MIN_RATE <= rate <= MAX_RATE:
            raise ValueError(f"the sample rate must be from {MIN_RATE} to {MAX_RATE}")
        self.rate = rate
        self._frames: deque[tuple[bytes, int, float]] = deque()  # each with the count of samples at its end
        self._count = 0

    @property
    def end(self) -> float:
        return self._count / self.rate

    def add(self, pcm: bytes, at: float) -> None:
        """Keep a mono frame whose last sample arrived at `at`."""
        frames, oldest = self._frames, self._count - KEEP_SECONDS * self.rate
        while frames and frames[0][1] < oldest:
            frames.popleft()
        self._count += len(pcm) // 2
        frames.append((pcm, self._count, at))

    def between(self, start: float, stop: float) -> tuple[Samples, float]:
        """What is kept of the samples between two positions, and the position of the first."""
        samples = np.frombuffer(b"".join([frame[0] for frame in self._frames]), np.int16)
        kept_from = self._count - len(samples)
        first = max(round(start * self.rate), kept_from)
        return samples[first - kept_from : max(round(stop * self.rate) - kept_from, 0)], first / self.rate

    def time_of(self, position: float) -> float:
        ends, origins = self._clock()
        return position + float(origins[min(int(np.searchsorted(ends, position)), len(ends) - 1)])

    def position_of(self, time: float) -> float:
        ends, origins = self._clock()
        index = min(int(np.searchsorted(ends + origins, time)), len(ends) - 1)
        return max(time - float(origins[index]), float(ends[index - 1]) if index else -np.inf)

    def _clock(self) -> tuple[Floats, Floats]:
        """Each frame's end, and the time of position 0 as that frame sees it.

        Frames arrive late but never early, so the promptest of the frames that follow dates a sample best. That
        takes out jitter and stalls of the event loop, and still follows a stream from which frames were dropped.
        """
        ends = np.array([frame[1] for frame in self._frames]) / self.rate
        origins = np.array([frame[2] for frame in self._frames]) - ends
        return ends, np.minimum.accumulate(origins[::-1])[::-1]
