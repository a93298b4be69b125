"""Twilio's side of a media stream, on loopback, with a synthetic caller on the line."""

import asyncio
import audioop
import base64
import json
import socket
import time
from contextlib import asynccontextmanager, suppress

import uvicorn
import websockets
from fastapi import FastAPI, WebSocket

RATE = 8000
STREAM = "MZ00000000000000000000000000000000"


class Phone:
    """It plays a chunk on arrival or after the one before, and returns a mark when it is reached or cleared."""

    def __init__(self, caller, call_id):
        self._caller, self._call_id = caller, call_id
        self._busy_until = 0
        self._marks = {}
        self._sequence = self._chunks = 0

    async def dial(self, url):
        async with websockets.connect(url, proxy=None, compression=None) as self._socket:
            await self._socket.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
            audio = {"encoding": "audio/x-mulaw", "sampleRate": RATE, "channels": 1}
            ids = {"streamSid": STREAM, "callSid": self._call_id, "accountSid": "AC0"}
            await self._send("start", **ids, tracks=["inbound"], mediaFormat=audio, customParameters={})
            await self._caller.call(self._speak, self._listen, RATE, RATE)
            await self._send("stop", callSid=self._call_id, accountSid="AC0")

    async def _send(self, event, **body):
        self._sequence += 1
        message = {"event": event, "sequenceNumber": str(self._sequence), "streamSid": STREAM, event: body}
        with suppress(websockets.ConnectionClosed):
            await self._socket.send(json.dumps(message))

    async def _speak(self, pcm):
        payload = base64.b64encode(audioop.lin2ulaw(pcm, 2)).decode()
        self._chunks += 1
        position = {"chunk": str(self._chunks), "timestamp": str((self._chunks - 1) * 20)}
        await self._send("media", track="inbound", payload=payload, **position)

    async def _listen(self):
        async for text in self._socket:
            message, now = json.loads(text), time.monotonic()
            if message["event"] == "media":
                pcm = audioop.ulaw2lin(base64.b64decode(message["media"]["payload"]), 2)
                start = max(now, self._busy_until)
                self._caller.hear(pcm, RATE, start)
                self._busy_until = start + len(pcm) / 2 / RATE
            elif message["event"] == "mark":
                name = message["mark"]["name"]
                self._marks[asyncio.create_task(self._reach(name, self._busy_until))] = name
            elif message["event"] == "clear":
                self._caller.drop(now)
                self._busy_until = now
                for name in [name for task, name in self._marks.items() if task.cancel()]:
                    await self._send("mark", name=name)
                self._marks.clear()

    async def _reach(self, name, at):
        await asyncio.sleep(at - time.monotonic())
        self._marks.pop(asyncio.current_task())
        await self._send("mark", name=name)


@asynccontextmanager
async def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        running = asyncio.create_task(server._serve([listener]))  # `serve` would take over the signal handlers
        try:
            yield f"ws://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            await running


async def ring(caller, call_id, answer):
    """Place one call to `answer(websocket)`, and give what that returns."""
    app, answered = FastAPI(), asyncio.get_running_loop().create_future()

    @app.websocket("/")
    async def stream(websocket: WebSocket):
        await websocket.accept()
        try:
            answered.set_result(await answer(websocket))
        except Exception as error:
            answered.set_exception(error)

    async with serving(app) as url:
        dialled = caller.on_own_thread(Phone(caller, call_id).dial(url))
        return (await asyncio.gather(answered, dialled))[0]
