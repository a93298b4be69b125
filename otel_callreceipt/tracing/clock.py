"""Time, injected so that tests can move it."""

import asyncio
import time


class Clock:
    """The real clocks, in seconds. Durations come from `monotonic`; `time` only places a call on the calendar."""

    def monotonic(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class FakeClock(Clock):
    """Stands still until it is advanced. Sleeping advances it at once."""

    def __init__(self) -> None:
        self._start = float(int(time.time()))
        self._elapsed = 0.0

    def advance(self, seconds: float) -> None:
        self._elapsed += seconds

    def monotonic(self) -> float:
        return self._elapsed

    def time(self) -> float:
        return self._start + self._elapsed

    async def sleep(self, seconds: float) -> None:
        self.advance(seconds)
        await asyncio.sleep(0)
