"""A loopback stand-in for the Realtime API, which sends what a test tells it to."""

import asyncio
import base64
import itertools
import json
from contextlib import asynccontextmanager, suppress

import websockets
from agents.realtime import RealtimeAgent, RealtimeRunner
from openai import AsyncOpenAI

SERVER_VAD = {"type": "server_vad", "prefix_padding_ms": 300, "silence_duration_ms": 500, "interrupt_response": True}
SEMANTIC_VAD = {"type": "semantic_vad", "interrupt_response": True}


class Server:
    def __init__(self, detection, audio_format):
        self._input = {"format": {"type": audio_format}, "turn_detection": detection}
        self._numbers, self._inbox, self._open = itertools.count(), asyncio.Queue(), asyncio.Event()

    async def handle(self, socket):
        self._socket = socket
        self._open.set()
        audio = {"input": self._input, "output": {"format": self._input["format"]}}
        await self.send("session.created", session={"type": "realtime", "audio": audio})
        with suppress(websockets.ConnectionClosedError):
            async for text in socket:
                if (event := json.loads(text))["type"] != "input_audio_buffer.append":
                    self._inbox.put_nowait(event)

    async def send(self, kind, **fields):
        await self._open.wait()
        await self._socket.send(json.dumps({"type": kind, "event_id": f"event_{next(self._numbers)}", **fields}))

    async def drop(self, code=None):
        if code:
            await self._socket.close(code)
        else:
            self._socket.transport.abort()

    async def speech_started(self, offset_ms):
        await self.send("input_audio_buffer.speech_started", audio_start_ms=offset_ms, item_id="item")

    async def speech_stopped(self, offset_ms):
        await self.send("input_audio_buffer.speech_stopped", audio_end_ms=offset_ms, item_id="item")

    async def audio(self, data):
        name = f"item_{next(self._numbers)}"
        place = {"item_id": name, "response_id": name, "output_index": 0, "content_index": 0}
        await self.send("response.output_audio.delta", delta=base64.b64encode(data).decode(), **place)

    async def ask(self, name, **arguments):
        """The model asks for a tool, under a new id each time."""
        number = next(self._numbers)
        item = {"type": "function_call", "id": f"item_{number}", "call_id": f"call_{number}", "status": "completed"}
        item |= {"name": name, "arguments": json.dumps(arguments)}
        await self.send("response.output_item.done", item=item, response_id="response", output_index=0)

    async def next(self, kind):
        async with asyncio.timeout(30):
            while (event := await self._inbox.get())["type"] != kind:
                pass
        return event

    async def output(self):
        return (await self.next("conversation.item.create"))["item"]["output"]

    async def use(self, name, **arguments):
        await self.ask(name, **arguments)
        return await self.output()

    def connection(self):
        client = AsyncOpenAI(api_key="none", base_url=self.url.replace("ws", "http", 1), websocket_base_url=self.url)
        return client.realtime.connect(model="scripted", websocket_connection_options={"proxy": None})

    async def session(self, *tools):
        runner = RealtimeRunner(RealtimeAgent(name="Reception", tools=list(tools)), config={"tracing_disabled": True})
        return await runner.run(model_config={"url": self.url, "api_key": "none"})


@asynccontextmanager
async def realtime_api(detection=SERVER_VAD, audio_format="audio/pcm"):
    server = Server(detection, audio_format)
    async with websockets.serve(server.handle, "127.0.0.1", 0) as listening:
        server.url = f"ws://127.0.0.1:{listening.sockets[0].getsockname()[1]}"
        yield server
