"""OpenAI Realtime, through the `openai` package, the Agents SDK or a plain websocket. Needs the `audio` extra."""

import threading
from base64 import b64decode
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any, Unpack

from ..core.events import MAX_EVENTS, Gate
from ..tracing.call import Call
from .audio import AUDIO_GATES, DEAF_SECONDS, AgentAudio, CallerAudio, from_alaw, from_mulaw
from .audio.samples import Pcm
from .sockets import Attachment, Options, message_in, methods_of, phone_lines, read_message, without_model

_STARTED = "input_audio_buffer.speech_started"
_PCM: tuple[Callable[[bytes], Pcm], int] = (bytes, 24000)
_FORMATS = {
    "audio/pcm": _PCM, "audio/pcmu": (from_mulaw, 8000), "audio/pcma": (from_alaw, 8000),
    "pcm16": _PCM, "g711_ulaw": (from_mulaw, 8000), "g711_alaw": (from_alaw, 8000),
}  # fmt: skip


def attach(connection: Any, call_id: str | None = None, **options: Unpack[Options]) -> "Realtime":
    """Record the call on an Agents SDK `RealtimeSession`, an `AsyncRealtimeConnection` or a websocket.

    Use with `async with`, before the first message. With no `call_id` it adds to the current call, such as the one
    from `twilio_media.attach`. With one it starts the call, and leaving ends it and waits for the receipt.
    """
    return Realtime(connection, call_id, options)


class Realtime(Attachment):
    def __init__(self, connection: Any, call_id: str | None, options: Options) -> None:
        super().__init__(call_id, options)
        self._connection = connection
        self._methods = None if hasattr(connection, "send_audio") else methods_of(connection)
        self._format: Any = "audio/pcm"
        self._detection: dict[str, Any] = {}  # the session's turn detection, once the server has stated it
        self._noticed: dict[str, float] = {}  # when the server noticed each item of speech not yet transcribed
        self._lock = threading.Lock()  # guards the agent's audio, which a sound device's thread may report
        self._playing_from: float | None = None  # by the server's output buffer
        self._appended_at = inf
        self._unheard: set[Gate] = set()
        self._connected = self._on_phone = self._has_samples = self._has_playback = self._ended = False

    def played(self, pcm: Pcm, rate: int = 24000, *, at: float | None = None, interruptible: bool = True) -> None:
        """Say that 16-bit audio was handed to the speaker, to play at `at` or behind what is queued there."""
        if not self._phone():
            with self._lock:
                self._has_playback = True
                self._note_gap(self._now())
                self._agent.play(pcm, rate, at=at, interruptible=interruptible)

    def cleared(self, *, at: float | None = None) -> None:
        """Say that the speaker fell silent, and that its queue was thrown away."""
        with self._lock:
            self._agent.cut(at)

    async def _attach(self) -> None:
        await self._enter_call(self._call_id)
        self._caller, self._agent, self._offsets = CallerAudio(self.call), AgentAudio(self.call), _Offsets(self.call)
        self.call.before_closing.append(self._fail_if_dropped)
        self._at_the_end(self._guard(self._end))
        self._phone()
        received, sent, raised = self._guard(self._received), self._guard(self._sent), self._guard(self._raised)
        if self._methods is None:
            from .openai_agents import SessionWatcher

            watcher = SessionWatcher(self.call, received, sent, self._guard(self._append), raised, self._dropped)
            watcher.send = self._replace(self._connection.model, "send_event", watcher.sending)
            self._connection.model.add_listener(watcher)
            self._undo.callback(self._connection.model.remove_listener, watcher)
            return

        async def watched(transfer: Awaitable[Any]) -> Any:
            try:
                return await transfer
            except Exception as error:
                raised(error)
                raise

        async def receiving(*args: Any, **kwargs: Any) -> Any:
            received(raw := await watched(receive(*args, **kwargs)))
            return raw

        def sending(name: str) -> None:
            async def method(*args: Any, **kwargs: Any) -> Any:
                sent(message_in(args, kwargs))
                return await watched(send(*args, **kwargs))

            send = self._replace(self._connection, name, method)

        receive = self._replace(self._connection, self._methods[0], receiving)
        sending(self._methods[1])
        if hasattr(self._connection, "send_raw"):
            sending("send_raw")

    def _phone(self) -> CallerAudio | None:
        """The caller's line, if a media stream supplies this call's audio edges."""
        line = phone_lines.get(self.call)
        self._on_phone = self._on_phone or line is not None
        return line

    def _raised(self, error: Any) -> None:
        """All three clients run on `websockets`. Only a close that began on this side is no fault."""
        kind = type(error).__name__
        broke = kind == "ConnectionClosedError" and not (error.sent and error.sent.code == 1000)
        if broke or (kind == "ConnectionClosedOK" and error.rcvd_then_sent):
            self._dropped()

    def _dropped(self) -> None:
        without_model.add(self.call)

    def _fail_if_dropped(self) -> None:
        """Without samples this is SIP, where an ordinary hang-up breaks the socket too."""
        if self._has_samples and not self._on_phone and self.call in without_model:
            self.call.status("failed")

    def _sent(self, raw: object) -> None:
        event = {} if self._phone() else read_message(raw)
        if event.get("type") == "input_audio_buffer.append":
            self._append(b64decode(event["audio"]))
        elif event.get("type") == "session.update":  # audio in the new format may be sent before the server agrees
            self._format = _input_settings(event["session"]).get("format") or self._format

    def _append(self, audio: bytes) -> None:
        if not (self._phone() or self._on_phone):
            self._note_gap(now := self._now())
            self._has_samples, self._appended_at = True, now
            decode, rate = _FORMATS[self._format["type"] if isinstance(self._format, dict) else self._format]
            self._caller.feed(decode(audio), rate)

    def _note_gap(self, now: float) -> None:
        """Turn detection needs a steady flow. A microphone that is off only during playback hides only barge-ins."""
        if self._detection and now - self._appended_at > DEAF_SECONDS:
            self._unheard.update(AUDIO_GATES if now - self._agent.busy_until > DEAF_SECONDS else ["interruption"])

    def _received(self, raw: object) -> None:
        event, now = read_message(raw), self._now()
        kind, line = event.get("type"), self._phone() or (self._caller if self._has_samples else None)
        if kind == "session.created":
            without_model.discard(self.call)
        if kind in ("session.created", "session.updated"):
            self._configured(_input_settings(event["session"]), new=kind == "session.created")
        elif line and kind == _STARTED:
            self._noticed[event["item_id"]] = now
            if self._detection.get("interrupt_response") is not False:
                line.interrupted()
        elif line and kind == "conversation.item.input_audio_transcription.completed":
            noticed = self._noticed.pop(event["item_id"], None)
            if noticed is not None and event["transcript"].strip():
                line.words(noticed)
        if self._on_phone:
            return
        if kind in (_STARTED, "input_audio_buffer.committed") and not self._connected:
            self._connected = True  # an open socket reaches only the model; this shows that a caller is there
            self.call.connected()
        if kind in (_STARTED, "input_audio_buffer.speech_stopped") and not line:
            self._offsets.add(event, self._detection, now)
        elif kind == "output_audio_buffer.started" and self._playing_from is None:
            self._has_playback, self._playing_from = True, now
        elif kind in ("output_audio_buffer.stopped", "output_audio_buffer.cleared"):
            self._buffer_stopped(now)

    def _configured(self, settings: dict[str, Any], *, new: bool) -> None:
        self._detection = settings.get("turn_detection") or {}
        if not new or self._format == "audio/pcm":  # a new session's default must not undo an update on its way
            self._format = settings.get("format") or self._format
        if new:  # a reconnection starts the offsets again
            self._offsets.record()

    def _buffer_stopped(self, at: float) -> None:
        if self._playing_from is not None:
            with self._lock:
                self._agent.sound(self._playing_from, at, basis="runtime")
        self._playing_from = None

    def _end(self) -> None:
        if self._ended or self._phone() or self._on_phone:
            return
        self._ended, at = True, self._now()
        self._note_gap(at)
        if self._unheard:
            self.call.missing(*sorted(self._unheard))
        self._buffer_stopped(at)
        self._caller.close(at)
        with self._lock:
            self._agent.close(at)
        if not self._has_samples:
            self._offsets.record(at)
        if not self._has_playback:  # audio deltas show generation, which runs seconds ahead of what is heard
            self.call.missing(*AUDIO_GATES)


def _input_settings(session: dict[str, Any]) -> dict[str, Any]:
    """`format` and `turn_detection`, from the current protocol or the beta."""
    current: dict[str, Any] | None = (session.get("audio") or {}).get("input")
    return current or {"format": session.get("input_audio_format"), "turn_detection": session.get("turn_detection")}


class _Offsets:
    """Caller speech from the server's notices, for SIP and WebRTC calls, whose audio never passes through here."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._edges: list[tuple[bool, float]] = []  # whether a start, and seconds into the input audio
        self._origin = inf  # when the input audio began, by the promptest notice
        self._lost = False

    def add(self, event: dict[str, Any], detection: dict[str, Any], at: float) -> None:
        padding, silence = detection.get("prefix_padding_ms"), detection.get("silence_duration_ms")
        if detection.get("type") != "server_vad" or padding is None or silence is None or len(self._edges) > MAX_EVENTS:
            self._lost = True  # semantic_vad waits as long as it sees fit, and does not say how long that was
        elif event["type"] == _STARTED:
            # At the very start there is no room for all of the padding.
            offset = event["audio_start_ms"]
            self._edges.append((True, (offset + padding if offset else 0) / 1000))
            self._origin = min(self._origin, at - self._edges[-1][1])
            if detection.get("interrupt_response") is not False:
                self._call.interrupted(at=at)
        else:
            self._edges.append((False, (event["audio_end_ms"] - silence) / 1000))
            self._origin = min(self._origin, at - event["audio_end_ms"] / 1000)

    def record(self, end: float | None = None) -> None:
        """Record the edges so far. Speech that is still going on stops at `end`."""
        if self._lost:
            self._call.missing(*AUDIO_GATES)
        else:
            at = -inf
            for started, position in self._edges:
                at = max(self._origin + position, at + 0.001)
                self._call.record("user.speech.started" if started else "user.speech.stopped", at=at)
            if end is not None and self._edges and self._edges[-1][0]:
                self._call.record("user.speech.stopped", at=end)
        self._edges, self._origin = [], inf
