"""Real sockets in real time. What the figures should be is settled on a fake clock, in test_stream.py."""

import asyncio
import json
from contextlib import suppress

import aiohttp.web
import pytest
import websockets

import otel_callreceipt as cr
from otel_callreceipt.integrations import twilio_media
from tests.runtimes.caller import LONG, Caller
from tests.runtimes.phone import ring
from tests.twilio_media.bridge import Bridge
from tests.twilio_media.line import MEDIA, START, STOP


async def test_a_fastapi_bridge_is_timed_as_the_caller_heard_it():
    async def script(caller):
        await caller.say("I would like to book a visit", reply=LONG, leading_silence=0.3)
        await caller.reply(listen_for=1)
        await caller.say("Wait that is the wrong day")
        await caller.reply()

    cr.configure(policy=cr.Policy(max_first_response_ms=3000, max_interrupt_stop_ms=1500))
    caller = Caller(script, noise=200)
    receipt = (await ring(caller, "CA1", Bridge(caller).answer)).receipt.to_dict()
    assert receipt["verdict"] == "healthy"
    assert receipt["response_ms"] == pytest.approx([(b - a) * 1000 for a, b in caller.responses()], abs=200)
    assert receipt["interrupt_stop_ms"] == pytest.approx([(b - a) * 1000 for a, b in caller.barge_ins()], abs=200)


async def twilio(port):
    async with websockets.connect(f"ws://127.0.0.1:{port}", proxy=None) as socket:
        for message in ({"event": "connected"}, START):
            await socket.send(json.dumps(message))
        assert json.loads(await socket.recv()) == MEDIA
        mark = json.loads(await socket.recv())
        assert (mark["event"], mark["streamSid"]) == ("mark", "MZ1")
        for message in (mark, STOP):
            await socket.send(json.dumps(message))


async def bridge(socket, send, text_of, done):
    seen = []
    async with twilio_media.attach(socket) as stream:
        await send()
        async for message in socket:
            seen.append(json.loads(text_of(message))["event"])
    done.set_result((seen, stream.call.receipt.terminal_status))


async def test_the_websockets_library():
    done = asyncio.Future()

    async def answer(socket):
        await bridge(socket, lambda: socket.send(message=json.dumps(MEDIA)), str, done)

    async with websockets.serve(answer, "127.0.0.1", 0) as server:
        await twilio(server.sockets[0].getsockname()[1])
        assert await done == (["connected", "start", "stop"], "completed")


async def test_aiohttp():
    done = asyncio.Future()

    async def answer(request):
        socket = aiohttp.web.WebSocketResponse()
        await socket.prepare(request)
        await bridge(socket, lambda: socket.send_json(MEDIA), lambda message: message.data, done)
        return socket

    runner = aiohttp.web.ServerRunner(aiohttp.web.Server(answer))
    await runner.setup()
    try:
        await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
        await twilio(runner.addresses[0][1])
        assert await done == (["connected", "start", "stop"], "completed")
    finally:
        await runner.cleanup()


@pytest.mark.parametrize("code", [1000, 1011])
async def test_a_socket_that_closes_before_start_ends_the_bridges_own_loop(code):
    done = asyncio.Future()

    async def answer(socket):
        seen = []
        try:
            async with twilio_media.attach(socket) as stream:
                with suppress(websockets.ConnectionClosedError):
                    async for message in socket:
                        seen.append(message)
            done.set_result((seen, stream.call.receipt.verdict))
        except websockets.ConnectionClosed as error:
            done.set_exception(error)

    async with websockets.serve(answer, "127.0.0.1", 0) as server:
        async with websockets.connect(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", proxy=None) as socket:
            await socket.send(connected := json.dumps({"event": "connected"}))
            await socket.close(code)
        assert await done == ([connected], "insufficient_evidence" if code == 1000 else "unreachable")
