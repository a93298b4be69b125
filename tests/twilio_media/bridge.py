"""A hand-written bridge with a scripted agent, for `tests.runtimes.phone.ring`."""

import asyncio
import base64
import time
from dataclasses import dataclass, field

import numpy as np

from otel_callreceipt.integrations import twilio_media
from otel_callreceipt.integrations.audio import from_mulaw
from tests.audio.voices import to_mulaw


@dataclass
class Bridge:
    """Answers as the caller's cue says. Its own detector is loudness: 6 frames start a turn and 25 end it.

    `own_response_ms` is what such a bridge would log: from its end of turn to the first audio that it sends.
    """

    caller: object
    clears: bool = True
    chunk_seconds: float = 0.2
    receipt: object = None
    own_response_ms: list = field(default_factory=list)

    async def answer(self, websocket):
        async with twilio_media.attach(websocket) as stream:
            stream.call.no_outcome()
            replying, speaking, loud, quiet = None, False, 0, 0
            async for message in websocket.iter_json():
                if message["event"] != "media":
                    continue
                samples = from_mulaw(base64.b64decode(message["media"]["payload"])).astype(float)
                voiced = np.sqrt(np.mean(samples**2)) > 1200
                quiet = 0 if voiced else quiet + 1
                loud = 0 if quiet > 10 else loud + voiced
                if loud >= 6 and not speaking:
                    speaking = True
                    if self.clears:
                        if replying:
                            replying.cancel()
                        await websocket.send_json({"event": "clear", "streamSid": message["streamSid"]})
                elif quiet >= 25 and speaking:
                    speaking = False
                    replying = asyncio.create_task(self._reply(websocket, message["streamSid"], self.caller.cue))
            if replying:
                replying.cancel()
        self.receipt = stream.call.receipt
        return self

    async def _reply(self, websocket, stream_sid, cue):
        began = time.monotonic()
        voice = await asyncio.to_thread(cue.voice, cue.reply, 8000)
        audio, size = to_mulaw(np.frombuffer(voice, np.int16)), round(self.chunk_seconds * 8000)
        await asyncio.sleep(began + cue.thinking - time.monotonic())
        self.own_response_ms.append((time.monotonic() - began) * 1000)
        for start in range(0, len(audio), size):
            payload = base64.b64encode(audio[start : start + size]).decode()
            await websocket.send_json({"event": "media", "streamSid": stream_sid, "media": {"payload": payload}})
