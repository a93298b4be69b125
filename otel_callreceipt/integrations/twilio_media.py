"""Twilio Media Streams, for a bridge that handles the socket itself. Needs the `audio` extra."""

from base64 import b64decode
from collections import deque
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from math import inf
from typing import Any, Unpack

import msgspec

from ..core.events import CallStatus
from ..tracing.call import assigned
from .audio import AUDIO_GATES, DEAF_SECONDS, AgentAudio, CallerAudio, from_mulaw
from .sockets import Attachment, Options, message_in, methods_of, phone_lines, read_message, without_model
from .twilio_playout import MARK_PREFIX, RATE, Playout

_DRIFT = 0.0002  # seconds a second by which Twilio's clock may fall behind ours
_FRAME = 0.02
_interruptible: ContextVar[bool] = ContextVar("callreceipt_interruptible", default=True)


def attach(websocket: Any, call_id: str | None = None, **options: Unpack[Options]) -> "MediaStream":
    """Record the call on an accepted Starlette, FastAPI, aiohttp or `websockets` socket. Use with `async with`.

    Entering waits for Twilio's `start`, which names the call; the bridge still receives every message. Give
    `call_id` only if the bridge has already read `start`. Leaving ends the call and waits for its receipt.
    """
    return MediaStream(websocket, call_id, options)


class MediaStream(Attachment):
    def __init__(self, websocket: Any, call_id: str | None, options: Options) -> None:
        super().__init__(call_id, options)
        self._socket, self._methods = websocket, methods_of(websocket)
        self._read_ahead: deque[Any] = deque()
        self._echoes: list[tuple[str, float]] = []  # marks that came back since the last frame
        self._origin, self._framed_at = inf, -inf  # when the stream began, and when its latest frame ended
        self._position = 0.0  # of that end, by Twilio's timestamps
        self._ended = self._hanging_up = self._had_gap = False

    def uninterruptible(self) -> AbstractContextManager[None]:
        """A `with` block for sending audio that the caller is not meant to stop, such as a notice or hold music."""
        return assigned(_interruptible, False)

    async def _attach(self) -> None:
        start = await self._read_start() if self._call_id is None else {}
        call_id = start.get("callSid") or self._call_id or ""
        await self._enter_call(call_id)
        self._caller = phone_lines[self.call] = CallerAudio(self.call)
        self._undo.callback(phone_lines.pop, self.call, None)
        self._playout = Playout(AgentAudio(self.call))
        self._at_the_end(lambda: self._end(None))
        self._receive = self._replace(self._socket, self._methods[0], self._receiving)
        self._send = self._replace(self._socket, self._methods[1], self._sending)
        self._close = self._replace(self._socket, "close", self._closing)
        if call_id:
            self.call.connected()
        with self._guard:
            audio = start.get("mediaFormat", {})
            if (audio.get("encoding", "audio/x-mulaw"), int(audio.get("sampleRate", RATE))) != ("audio/x-mulaw", RATE):
                raise ValueError("Twilio sends only 8 kHz mu-law")

    async def _read_start(self) -> dict[str, Any]:
        """Read as far as `start`. Empty if something else comes in its place."""
        while True:
            try:
                self._read_ahead.append(await getattr(self._socket, self._methods[0])())
            except Exception:
                if getattr(self._socket, "close_code", None) is None:
                    raise
                return {}  # the bridge's own read will find the socket closed
            message = read_message(self._read_ahead[-1])
            if message.get("event") != "connected" or len(self._read_ahead) > 2:
                return message["start"] if isinstance(message.get("start"), dict) else {}

    async def _receiving(self, *args: Any, **kwargs: Any) -> Any:
        if self._read_ahead:
            return self._read_ahead.popleft()
        while True:
            try:
                raw = await self._receive(*args, **kwargs)
            except Exception:
                self._check_closed(None)
                raise
            ours = False
            with self._guard:
                if message := read_message(raw):
                    ours = message.get("event") == "mark" and message["mark"]["name"].startswith(MARK_PREFIX)
                    self._received(message, ours)
                else:
                    self._check_closed(raw)
            if not ours:
                return raw

    def _received(self, message: dict[str, Any], ours: bool) -> None:
        if message.get("event") == "stop":
            self._end("completed")
        elif self._ended or self._guard.tripped:
            return
        elif ours:
            self._echoes.append((message["mark"]["name"], self._now()))
        elif message.get("event") == "media" and message["media"].get("track", "inbound").startswith("inbound"):
            samples = from_mulaw(b64decode(message["media"]["payload"]))
            self._date(message["media"].get("timestamp"), len(samples) / RATE)
            self._caller.feed(samples, RATE, at=self._framed_at)
            if self._echoes:
                self._acknowledge(self._framed_at + _FRAME)

    def _date(self, timestamp: str | None, length: float) -> None:
        """Date a frame by Twilio's clock, since a busy bridge may read it long after it arrived."""
        now = self._now()
        if timestamp is None:
            self._had_gap |= -inf < self._framed_at < now - DEAF_SECONDS
            self._framed_at = now
        else:
            position = float(timestamp) / 1000 + length
            self._had_gap |= position - length - self._position > DEAF_SECONDS
            self._position = position
            self._origin = min(self._origin + length * _DRIFT, now - position)
            self._framed_at = self._origin + position

    def _acknowledge(self, latest: float) -> None:
        """Marks carry no time, but each came back before the frame that follows it."""
        for name, at in self._echoes:
            self._playout.returned(name, min(at, latest))
        self._echoes.clear()

    async def _sending(self, *args: Any, **kwargs: Any) -> Any:
        raw = message_in(args, kwargs)
        message: dict[str, Any] = {}
        with self._guard:
            if not (self._ended or self._guard.tripped):
                message = read_message(raw)
                if message.get("event") == "media":
                    self._playout.media(b64decode(message["media"]["payload"]), self._now(), _interruptible.get())
                elif message.get("event") == "clear":
                    self._playout.clear(self._now())
                    self._caller.interrupted()
        result = await self._send(*args, **kwargs)
        if message.get("event") in ("media", "clear") and (name := self._playout.next_mark(self._now())):
            mark = {"event": "mark", "streamSid": message.get("streamSid"), "mark": {"name": name}}
            text = msgspec.json.encode(mark).decode()
            with suppress(Exception):  # the socket has closed, which the bridge will find out for itself
                await self._send({"type": "websocket.send", "text": text} if isinstance(raw, dict) else text)
        return result

    async def _closing(self, *args: Any, **kwargs: Any) -> Any:
        self._hanging_up = True
        return await self._close(*args, **kwargs)

    def _check_closed(self, raw: object) -> None:
        """A socket that closes with no `stop`, and not in an orderly way, has dropped the call."""
        asgi = isinstance(raw, dict) and raw.get("type") == "websocket.disconnect"
        code = raw.get("code", 1005) if asgi and isinstance(raw, dict) else getattr(self._socket, "close_code", None)
        if code is not None:
            self._end(None if self._hanging_up and code != 1006 else "completed" if code == 1000 else "failed")

    def _end(self, status: CallStatus | None) -> None:
        if self._ended:
            return
        self._ended, at = True, self._now()
        with self._guard:
            self._acknowledge(at)
            self._caller.close(at)
            if not self._playout.close(at, self._framed_at) or self._had_gap or at - self._framed_at > DEAF_SECONDS:
                self.call.missing(*AUDIO_GATES)
        if not status and self.call in without_model:  # the bridge gave up, and the caller was still there
            status = "failed"
        if status:
            self.call.status(status, at=at)
