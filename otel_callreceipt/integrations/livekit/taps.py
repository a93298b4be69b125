"""The audio that enters a session, and the audio that its sink says was played."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from livekit import rtc
from livekit.agents.voice import io

from ...core.events import Basis
from ..audio import AUDIO_GATES
from ..audio.live import audible
from ..audio.samples import mono
from ..watch import Watch, from_wall_clock

_UNREPORTED_PAUSE = 1  # seconds by which playback may outlast its audio before a pause must have been missed


class InputTap(io.AudioInput):
    def __init__(
        self, source: io.AudioInput, listener: Callable[[rtc.AudioFrame], None], switched: Callable[[], None]
    ) -> None:
        super().__init__(label="callreceipt", source=source)
        self._listener, self._switched = listener, switched

    def on_attached(self) -> None:
        super().on_attached()
        self._switched()

    def on_detached(self) -> None:
        super().on_detached()
        self._switched()

    async def __anext__(self) -> rtc.AudioFrame:
        frame = await super().__anext__()
        self._listener(frame)
        return frame


class OutputTap:
    """A sink is handed a reply far ahead of time, and reports each stretch that played when that stretch ends."""

    def __init__(self, sink: io.AudioOutput, watch: Watch) -> None:
        self.sink, self._watch = sink, watch
        self._loud: deque[tuple[float, float]] = deque()  # in seconds from the start of the segment
        self._captured = 0.0
        self._began: float | None = None
        self._played_until: float | None = None
        self._changes, self._allowed = [-inf], [True]  # when interruptions were allowed or forbidden
        self._handlers: dict[Any, Callable[[Any], None]] = {
            "playback_started": watch.guard(self._started),
            "playback_progressed": watch.guard(self._progressed),
            "playback_finished": watch.guard(self._finished),
        }
        for event, handler in self._handlers.items():
            sink.on(event, handler)
        capture = sink.capture_frame

        async def capture_frame(frame: rtc.AudioFrame) -> None:
            await capture(frame)
            if self._handlers:
                with watch.guard:
                    self._capture(frame)

        sink.capture_frame = capture_frame  # type: ignore[method-assign]

    def release(self) -> None:
        if self._began is not None:  # what it was playing will never be reported
            self._began = None
            self._watch.call.missing(*AUDIO_GATES)
        while self._handlers:
            self.sink.off(*self._handlers.popitem())

    def allow_interruptions(self, allowed: bool) -> None:
        if allowed != self._allowed[-1]:
            self._changes.append(monotonic())
            self._allowed.append(allowed)

    def _capture(self, frame: rtc.AudioFrame) -> None:
        for start, stop in audible(mono(frame.data, frame.num_channels), frame.sample_rate):
            self._loud.append((self._captured + start, self._captured + stop))
        self._captured += frame.duration

    def _started(self, event: io.PlaybackStartedEvent) -> None:
        self._began = from_wall_clock(event.created_at)
        self._watch.replying()

    def _progressed(self, event: io.PlaybackProgressedEvent) -> None:
        self._played(from_wall_clock(event.started_at), event.offset, event.duration, "audio")

    def _played(self, began: float, offset: float, duration: float, basis: Basis) -> None:
        loud, end, shift = self._loud, offset + duration, began - offset
        while loud and loud[0][0] < end:
            start, stop = loud.popleft()
            if stop > end:
                loud.appendleft((end, stop))
            if stop > offset:
                start, stop = max(start, offset) + shift, min(stop, end) + shift
                allowed = self._allowed[bisect_right(self._changes, start) - 1]
                self._watch.agent.sound(start, stop, interruptible=allowed, basis=basis)
        self._played_until = began + duration

    def _finished(self, event: io.PlaybackFinishedEvent) -> None:
        call = self._watch.call
        if self._played_until is None and self._began is not None:  # this sink does not report its progress
            self._played(self._began, 0, event.playback_position, "runtime")
            if not event.interrupted and monotonic() - self._began > event.playback_position + _UNREPORTED_PAUSE:
                call.missing(*AUDIO_GATES)
        elif self._played_until is None and self._loud and self._loud[0][0] < event.playback_position:
            call.missing(*AUDIO_GATES)  # it was heard, and nothing says when
        # The session pauses first, and decides only when the caller's turn is over. The pause is the moment.
        if event.interrupted and self._played_until is not None and not self._watch.parting():
            call.interrupted(at=self._played_until)
        self._loud.clear()
        self._captured, self._began, self._played_until = 0.0, None, None
