"""Twilio and a network on a fake clock, behind a real Starlette `WebSocket`."""

import base64
import heapq
import itertools
import json
import random
from math import inf

from starlette.websockets import WebSocket

from tests.audio.voices import frames, to_mulaw

START = {"event": "start", "streamSid": "MZ1", "start": {"callSid": "CA1", "mediaFormat": {"sampleRate": 8000}}}
STOP = {"event": "stop", "streamSid": "MZ1", "stop": {"callSid": "CA1"}}
CLEAR = {"event": "clear", "streamSid": "MZ1"}


def media(mulaw):
    return {"event": "media", "streamSid": "MZ1", "media": {"payload": base64.b64encode(mulaw).decode()}}


MEDIA = media(b"\xff" * 160)


class Line:
    """Times are seconds at Twilio. `delay` is each way, and audio starts `buffer` after it reaches an idle line."""

    def __init__(self, clock, caller, *, delay=0, buffer=0, jitter=0, echoes=True, ending=(STOP,), code=1000):
        self._clock, self._began = clock, clock.monotonic()
        self._delay, self._buffer, self._jitter, self._echoes, self._code = delay, buffer, jitter, echoes, code
        self._random, self._order, self._due = random.Random(1), itertools.count(), []
        self._busy_until, self._length = -inf, len(caller) / 8000
        self.received = []
        self.schedule(0, {"event": "connected"})
        self.schedule(0, START)
        for frame, end in frames(caller, 8000):
            message = media(to_mulaw(frame))
            message["media"] |= {"track": "inbound", "timestamp": str(round(end * 1000 - len(frame) / 8))}
            self.schedule(end, message)
        for message in ending:
            self.schedule(self._length, message)

    @property
    def now(self):
        return self._clock.monotonic() - self._began

    async def accept(self):
        self._connected = False
        socket = WebSocket({"type": "websocket"}, self._receive, self._send)
        await socket.accept()
        return socket

    def schedule(self, at, message):
        heapq.heappush(self._due, (at, next(self._order), message))

    async def _receive(self):
        if not self._connected:
            self._connected = True
            return {"type": "websocket.connect"}
        if not self._due or self._due[0][0] > self._length:
            return {"type": "websocket.disconnect", "code": self._code}
        at, _, message = heapq.heappop(self._due)
        self._clock.advance(max(at + self._delay + self._random.random() ** 4 * self._jitter - self.now, 0))
        return {"type": "websocket.receive", "text": json.dumps(message)}

    async def _send(self, envelope):
        if envelope["type"] != "websocket.send":
            return
        message, at = json.loads(envelope["text"]), self.now + self._delay
        self.received.append(message)
        if message.get("streamSid") != "MZ1":
            return
        if message["event"] == "media":
            begin = self._busy_until if self._busy_until > at else at + self._buffer
            self._busy_until = begin + len(base64.b64decode(message["media"]["payload"])) / 8000
        elif message["event"] == "mark" and self._echoes:
            self.schedule(max(self._busy_until, at), message)
        elif message["event"] == "clear":
            self._busy_until, self.cleared_at = at, at
            self._due = [(min(due, at) if m["event"] == "mark" else due, n, m) for due, n, m in self._due]
            heapq.heapify(self._due)
