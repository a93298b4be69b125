"""What the integrations for agent runtimes share: one call's voices, its undecorated tools, and its end."""

import asyncio
from collections.abc import Mapping
from math import inf
from time import monotonic, time
from typing import NamedTuple

from .. import runtime
from ..core.events import MAX_LABEL, CallStatus, Response
from ..core.policy import Policy
from ..effects.conventions import Convention, ambient
from ..tracing.call import active
from ..tracing.threads import running_loop
from ..tracing.tool import ToolRun
from ..tracing.wrapping import is_recorded
from .audio import AUDIO_GATES, DEAF_SECONDS, AgentAudio, CallerAudio
from .audio.samples import Pcm
from .borrowing import borrow
from .guard import Guard

_BATCH = 50  # frames. One at a time, with the processor's caches cold, each costs several times as much.
_RECOVERY = 1.25  # audio that flows makes up for earlier gaps, so that short ones far apart do not add up
_GAP, _MOST_BEHIND = 0.5, 1  # seconds
_LOSS = 1.1  # a line may lose this share of its frames without counting as behind
_TRAILING_AUDIO = 1  # seconds of frames that may still arrive from a caller who has left


def from_wall_clock(moment: float) -> float:
    """A recent `time.time()` value as a `time.monotonic()` one."""
    return moment - time() + monotonic()


class Parting(NamedTuple):
    at: float
    status: CallStatus | None
    certain: bool


class Watch:
    """Opens the call, or borrows it from an application that already has. Only a call opened here is closed here."""

    def __init__(
        self,
        call_id: str,
        convention: Convention,
        workflow: str | None,
        policy: Policy | runtime.Path | None,
        tags: Mapping[str, str] | None,
    ) -> None:
        opened = borrow(str(call_id))
        self.call = opened or runtime.call(call_id, workflow=workflow, policy=policy, tags=tags)
        self.borrowed = self.call is opened
        self.guard = Guard(self.call)
        self.caller, self.agent = CallerAudio(self.call), AgentAudio(self.call)
        self.started = self.connected = self.over = False
        self.listening = True  # False once the application has turned the caller's audio off
        self._convention = convention
        self._heard: list[tuple[Pcm, int, int, float]] = []
        self._played: list[tuple[Pcm, int, int, float, bool]] = []
        self._runs: dict[str, ToolRun] = {}  # by the model's id for the tool call
        self._last_frame = self._counted = self._last_reply = -inf
        self._due = inf  # when the line will count as deaf, unless audio comes
        self._went_deaf = inf  # when it first did
        self._behind = 0.0  # seconds by which a steady flow of frames has fallen short of the clock
        self._left: Parting | None = None
        self.call.before_closing.append(self.flush)
        self.enter()
        if running_loop() and (task := asyncio.current_task()):
            task.add_done_callback(self._set_up_ended)
            self._set_up: asyncio.Task[object] | None = task
        else:
            self._set_up = None

    def enter(self) -> None:
        """Make the call current in this context, and in tasks started from it."""
        self.call.home = self.call.home or running_loop()
        active.set(self.call)
        ambient.set(self._convention)

    def start(self, *, own_detector: bool) -> None:
        """The runtime is running, and will say when the call ends."""
        self.started, self.caller = True, CallerAudio(self.call, detect=own_detector)
        if self._set_up:
            self._set_up.remove_done_callback(self._set_up_ended)
            self._set_up = None

    def _set_up_ended(self, task: asyncio.Task[object]) -> None:
        # Not `task.exception()`, which would stop asyncio from reporting the application's error.
        if not self.started and (task.cancelled() or getattr(task, "_exception", None)):
            self.end("canceled" if task.cancelled() else "failed")
            self.close()

    def connect(self) -> None:
        if not (self.connected or self.over):
            self.catch_up()
            self.connected = True
            self.call.connected()
            self._await_audio(monotonic())

    def listen(self, on: bool) -> None:
        """The application has turned the caller's audio on or off. None is owed while it is off."""
        if on != self.listening:
            self.catch_up()
            self.listening = on
            self._await_audio(monotonic())

    def _await_audio(self, now: float, received: float = inf) -> None:
        """Counts seconds of audio, not arrivals: on a busy server, late frames trickle into a gap and hide it."""
        if now > self._due:
            self._went_deaf = min(self._went_deaf, self._due)
        owed = self.listening and self.connected
        self._due = min(now + DEAF_SECONDS, self._due + received * _RECOVERY) if owed else inf

    def hear(self, pcm: Pcm, rate: int, channels: int) -> None:
        self._last_frame = now = monotonic()
        self._heard.append((pcm, rate, channels, now))
        if len(self._heard) >= _BATCH:
            self.catch_up()

    def _count(self, seconds: float, at: float) -> None:
        """Follow the flow of the caller's audio, by a frame of this length."""
        waited, self._counted = at - self._counted, at
        self._await_audio(at, seconds)
        if waited < _GAP:  # frames that keep coming, but too slowly, would date speech late and flatter the replies
            self._behind = max(self._behind + waited - seconds * _LOSS, 0)
            if self._behind > _MOST_BEHIND:
                self._went_deaf = min(self._went_deaf, at)

    def play(self, pcm: Pcm, rate: int, channels: int, interruptible: bool) -> None:
        self._played.append((pcm, rate, channels, monotonic(), interruptible))
        if len(self._played) >= _BATCH:
            self.catch_up()

    def catch_up(self) -> None:
        """Give `caller` and `agent` the frames that are waiting. Use this before anything that depends on them."""
        heard, played, self._heard, self._played = self._heard, self._played, [], []
        for pcm, rate, channels, at in heard:
            self._count(memoryview(pcm).nbytes / (2 * channels * rate), at)  # type: ignore[arg-type]
            self.caller.feed(pcm, rate, channels=channels, at=at)
        for pcm, rate, channels, at, interruptible in played:
            self.agent.play(pcm, rate, channels=channels, at=at, interruptible=interruptible)

    def words(self) -> None:
        """The runtime has words from the caller. If no speech explains them, that turn cannot be timed."""
        self.caller.words(monotonic(), since=self._last_reply)

    def replying(self) -> None:
        self._last_reply = monotonic()

    def tool_started(self, key: str, name: str, function: object) -> None:
        if not (is_recorded(function) or self.over or key in self._runs):
            self._runs[key] = ToolRun(self.call, name[:MAX_LABEL] or "unnamed")

    def tool_ended(self, key: str, response: Response) -> None:
        if run := self._runs.pop(key, None):
            run.end(response)

    def leave(self, status: CallStatus | None = None, *, certain: bool = False) -> None:
        """The call is over, though the runtime may go on for a while. Unless `certain`, more audio takes this back."""
        if not self.parting():
            self._left = Parting(monotonic(), status, certain)

    def parting(self) -> Parting | None:
        left = self._left
        return left if left and (left.certain or self._last_frame <= left.at + _TRAILING_AUDIO) else None

    def flush(self) -> None:
        """Record what is still held back. Whatever is sounding stops."""
        if self.over:
            return
        self.over, parting = True, self.parting()
        at = parting.at if parting else monotonic()
        with self.guard:
            self.catch_up()
            self.caller.close(at)
            self.agent.close(at)
            # A runtime that never gave a frame has only its own word for speech, and no line to lose.
            if self._last_frame > -inf and min(self._went_deaf, self._due) < at:
                self.call.missing(*AUDIO_GATES)
            for key in list(self._runs):
                self.tool_ended(key, "cancelled")

    def end(self, status: CallStatus | None = None) -> None:
        """The runtime has finished. `status` counts unless the way in which the caller left says more."""
        if not self.over:
            self.flush()
            at, parting, _ = self.parting() or (None, None, None)
            self.call.status(parting or status or ("completed" if self.connected else "canceled"), at=at)

    def close(self) -> None:
        if not self.borrowed:
            self.call.close()
