"""When Twilio played the audio that a bridge sent, worked out from the marks that come back.

Twilio returns a mark when the audio before it has played, and equally when `clear` throws that audio away. So a
mark that is still out when `clear` is sent proves nothing, and one more mark, behind the `clear`, dates the stop.
"""

from collections import deque
from dataclasses import dataclass
from itertools import count
from math import inf

from ..core.events import Basis
from .audio import AgentAudio, audible, from_mulaw

RATE = 8000
MARK_PREFIX = "callreceipt:"
_MARK_EVERY = 0.5  # seconds of audio
_IDLE = 0.1  # seconds with nothing to play, after which audio counts as a new start
_OVERDUE = 3  # seconds after its audio could have ended by which a mark must be back
_LATE = 0.5  # the same while the socket is being read, beyond the time that the last mark took
_MAX_QUEUED = 100_000  # far more than the ten minutes that Twilio itself holds


@dataclass(slots=True)
class _Chunk:
    sent: float
    length: float
    sounds: list[tuple[float, float]]
    interruptible: bool
    first: bool  # nothing was queued before it


@dataclass(slots=True)
class _Clear:
    sent: float


@dataclass(slots=True)
class _Mark:
    name: str
    due: float
    void_from: float = inf  # when a `clear` was sent behind it, or a later mark came back


class Playout:
    """A moment is dated by when Twilio's word of it could reach the bridge, just as the caller's audio is."""

    def __init__(self, agent: AgentAudio) -> None:
        self._agent = agent
        self._queue: deque[_Chunk | _Clear | _Mark] = deque()  # sent, and not yet placed in time
        self._marks: dict[str, _Mark] = {}  # those that have not come back
        self._numbers = count(1)
        self._unmarked = 0.0  # seconds of audio since the last mark
        self._earliest_end = -inf  # of all that was sent, if there were no delay
        self._played_until = self._heard_until = -inf
        self._delay: float | None = None  # from sending audio to an idle line until it plays
        self._lag: float | None = None  # how long after it was due the last mark came back

    def media(self, mulaw: bytes, at: float, interruptible: bool) -> None:
        if len(self._queue) >= _MAX_QUEUED:
            raise OverflowError("no marks are coming back")
        first = at > self._earliest_end + _IDLE
        chunk = _Chunk(at, len(mulaw) / RATE, audible(from_mulaw(mulaw), RATE), interruptible, first)
        self._queue.append(chunk)
        self._unmarked += inf if first else chunk.length
        self._earliest_end = max(self._earliest_end, at) + chunk.length

    def clear(self, at: float) -> None:
        self._queue.append(_Clear(at))
        self._unmarked, self._earliest_end = inf, -inf
        for mark in self._marks.values():
            mark.void_from, mark.due = min(mark.void_from, at), min(mark.due, at)

    def next_mark(self, at: float) -> str | None:
        """The name of a mark to send now, if one is needed."""
        if self._unmarked < _MARK_EVERY:
            return None
        mark = _Mark(f"{MARK_PREFIX}{next(self._numbers)}", max(self._earliest_end, at))
        self._marks[mark.name], self._unmarked = mark, 0
        self._queue.append(mark)
        return mark.name

    def returned(self, name: str, at: float) -> None:
        mark = self._marks.pop(name, None)
        if mark is None or at >= mark.void_from:
            return
        self._lag = max(at - mark.due, 0)
        if not (chunks := self._take(mark, at)):
            return
        # The delay, from sending to playing, with which the last of these would end at `at`.
        end = -inf
        for chunk in chunks:
            end = max(end, chunk.sent) + chunk.length
        delay = max(at - end, 0)
        if chunks[-1].first:
            self._delay = delay
        self._place(chunks, delay, at, "acknowledged")

    def close(self, at: float, read_until: float) -> bool:
        """Place what is left. False if marks failed to come back, so that playback is not known."""
        owed = inf if self._lag is None else max(at - _OVERDUE, read_until - self._lag - _LATE)
        acknowledged = all(mark.due >= owed for mark in self._marks.values())
        chunks = self._take(None, at)
        self._place(chunks, self._delay or 0, at, "runtime" if self._delay is None else "acknowledged")
        self._agent.close(at)
        return acknowledged

    def _take(self, mark: _Mark | None, at: float) -> list[_Chunk]:
        """Empty the queue up to a mark that returned at `at`. Places what was cleared, and gives the rest."""
        chunks: list[_Chunk] = []
        while self._queue and (item := self._queue.popleft()) is not mark:
            if isinstance(item, _Chunk):
                chunks.append(item)
            elif isinstance(item, _Mark):
                item.void_from = min(item.void_from, at)  # still owed: Twilio may have ignored the message before it
            elif self._queue and self._queue[0] is mark:
                self._place(chunks, at - item.sent if self._delay is None else self._delay, at, "acknowledged")
            else:
                delay = self._delay or 0
                self._place(chunks, delay, min(item.sent + delay, at), "runtime")
        return chunks

    def _place(self, chunks: list[_Chunk], delay: float, until: float, basis: Basis) -> None:
        """Use the chunks up: each played after its delay and after the one before it, and none past `until`."""
        end = self._played_until
        for chunk in chunks:
            begin = max(chunk.sent + delay, end)
            end = begin + chunk.length
            for start, stop in chunk.sounds:
                start, stop = max(begin + start, self._heard_until), min(begin + stop, until)
                if stop > start:
                    self._agent.sound(start, stop, interruptible=chunk.interruptible, basis=basis)
                    self._heard_until = stop
        self._played_until = min(end, until)
        chunks.clear()
