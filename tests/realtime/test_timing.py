"""The real clients over a real socket, on a fake clock."""

import base64
import json
import logging
from contextlib import asynccontextmanager, suppress

import pytest
import websockets

import otel_callreceipt as cr
from otel_callreceipt.integrations import openai_realtime, twilio_media
from tests.audio.voices import REPLY, frames, say, to_mulaw, track
from tests.realtime.server import SEMANTIC_VAD, SERVER_VAD, realtime_api
from tests.twilio_media.line import CLEAR, Line
from tests.twilio_media.test_stream import caller, speech

UNSEEN = {"status": "unknown", "reason": "not_observed"}


class Client:
    """One face on the three ways of talking to the API."""

    def __init__(self, clock, server, realtime, append, receive):
        self.clock, self.server, self.realtime, self.append, self._receive = clock, server, realtime, append, receive

    async def at(self, time, sending):
        """The event arrives at this time."""
        self.clock.advance(max(time - self.clock.monotonic(), 0))
        await sending
        await self.sync()

    async def sync(self):
        await self.server.send("input_audio_buffer.cleared")
        while await self._receive() != "input_audio_buffer.cleared":
            pass

    async def lose_the_model(self, code=None):
        """The application catches the error, as most bridges do."""
        await self.server.drop(code)
        with suppress(websockets.ConnectionClosed, StopAsyncIteration):
            while True:
                await self._receive()

    @property
    def receipt(self):
        return self.realtime.call.receipt.to_dict() | {"basis": self.realtime.call.receipt.basis}


@asynccontextmanager
async def connect(kind, clock, detection=SERVER_VAD, audio_format="audio/pcm", call_id="call-1"):
    def encoded(audio):
        return base64.b64encode(audio).decode()

    async with realtime_api(detection, audio_format) as server:
        if kind == "agents":
            opening = target = await server.session()
            events = aiter(target)

            async def receive():
                event = await anext(events)
                raw = event.type == "raw_model_event" and event.data.type == "raw_server_event"
                return raw and event.data.data["type"]

            async with openai_realtime.attach(target, call_id) as realtime, opening:
                await (client := Client(clock, server, realtime, target.send_audio, receive)).sync()
                realtime.call.no_outcome()
                yield client
            return

        async def append(audio):
            if kind == "openai":
                await target.input_audio_buffer.append(audio=encoded(audio))
            else:
                await target.send(json.dumps({"type": "input_audio_buffer.append", "audio": encoded(audio)}))

        async def receive():
            return (await target.recv()).type if kind == "openai" else json.loads(await target.recv())["type"]

        opening = server.connection() if kind == "openai" else websockets.connect(server.url, proxy=None)
        async with opening as target, openai_realtime.attach(target, call_id) as realtime:
            await (client := Client(clock, server, realtime, append, receive)).sync()
            realtime.call.no_outcome()
            yield client


@pytest.fixture(params=["openai", "agents", "websocket"])
def kind(request):
    return request.param


async def sip_call(client, padding=300, silence=500):
    """Speech from 1 to 3 s, a reply at 4.4 s, and a barge-in from 6 to 6.5 s that stops it at 6.25 s."""
    server = client.server
    await client.at(1.2, server.speech_started(1000 - padding))
    await client.at(3.02 + silence / 1000, server.speech_stopped(3000 + silence))
    await client.at(4.4, server.send("output_audio_buffer.started", response_id="r"))
    await client.at(6.2, server.speech_started(6000 - padding))
    await client.at(6.25, server.send("output_audio_buffer.cleared", response_id="r"))
    await client.at(6.3, server.send("output_audio_buffer.stopped", response_id="r"))
    await client.at(6.9 + silence / 1000, server.speech_stopped(6500 + silence))


@pytest.mark.parametrize(("padding", "silence"), [(300, 500), (500, 900)])
async def test_offsets_are_corrected_by_the_sessions_own_settings(kind, clock, padding, silence):
    """From the notices alone this reply would take 880 or 480 ms, and pass."""
    detection = SERVER_VAD | {"prefix_padding_ms": padding, "silence_duration_ms": silence}
    async with connect(kind, clock, detection) as client:
        await sip_call(client, padding, silence)
    assert client.receipt["response_ms"] == pytest.approx([1380], abs=1)  # 20 ms go to the promptest notice's trip
    assert client.receipt["interrupt_stop_ms"] == pytest.approx([230], abs=1)
    assert (client.receipt["verdict"], client.receipt["basis"]) == ("slow_response", "runtime")


async def test_semantic_vad_without_samples_gives_no_figure(kind, clock):
    async with connect(kind, clock, SEMANTIC_VAD) as client:
        await sip_call(client)
    assert client.receipt["response_ms"] == client.receipt["interrupt_stop_ms"] == []
    assert client.receipt["gates"]["turn_timing"]["status"] == "unknown"
    assert client.receipt["gates"]["interruption"] == UNSEEN


async def microphone_call(client, rate, encode, steps):
    question, barge_in = say("Six seats please", rate), say("No thanks", rate)
    line = track(7, rate, [(2 - len(question) / rate, question), (4, barge_in)], 100)
    for frame, end in frames(line, rate, 0.1):
        client.clock.advance(end - client.clock.monotonic())
        await client.append(encode(frame))
        if step := steps.get(round(end, 1)):
            await client.at(end, step())


@pytest.mark.parametrize(
    ("audio_format", "rate", "encode"), [("audio/pcm", 24000, bytes), ("audio/pcmu", 8000, to_mulaw)]
)
async def test_with_samples_and_a_speaker_any_turn_detection_is_timed(kind, clock, audio_format, rate, encode):
    async def play():
        client.realtime.played(bytes(9600) + say(REPLY, 24000).tobytes())

    async def clear():
        client.realtime.cleared()

    async with connect(kind, clock, SEMANTIC_VAD, audio_format) as client:
        steps = {1: lambda: client.server.speech_started(0), 2.5: play, 4.2: lambda: client.server.speech_started(3700)}
        await microphone_call(client, rate, encode, steps | {4.3: clear})
    assert client.receipt["response_ms"] == pytest.approx([700], abs=30)
    assert client.receipt["interrupt_stop_ms"] == pytest.approx([300], abs=30)
    assert client.receipt["basis"] == "audio"
    assert client.receipt["gates"]["reachability"]["status"] == "pass"


@pytest.mark.parametrize("resumes", [True, False])
@pytest.mark.parametrize(
    ("detection", "reply", "timing", "interruption"),
    [
        (SERVER_VAD, "Yes", "unknown", "unknown"),
        (SERVER_VAD, REPLY, "pass", "unknown"),
        (None, "Yes", "pass", "skipped"),
    ],
    ids=["the microphone dies", "it is off during the reply", "push to talk"],
)
async def test_a_long_gap_in_the_appended_audio(clock, detection, reply, timing, interruption, resumes):
    async with connect("websocket", clock, detection) as client:
        for frame, end in frames(track(2.5, 24000, [(0.5, say("Six seats please", 24000))], 100), 24000, 0.1):
            clock.advance(end - clock.monotonic())
            await client.append(bytes(frame))
        client.realtime.played(say(reply, 24000))
        clock.advance(8)
        if resumes:
            await client.append(bytes(4800))
    gates = client.receipt["gates"]
    assert (gates["turn_timing"]["status"], gates["interruption"]["status"]) == (timing, interruption)


async def test_generated_audio_is_not_taken_for_playback(kind, clock):
    async with connect(kind, clock) as client:
        steps = {1: lambda: client.server.speech_started(0), 2.5: lambda: client.server.audio(bytes(4800))}
        await microphone_call(client, 24000, bytes, steps)
    assert client.receipt["response_ms"] == []
    assert client.receipt["gates"]["interruption"] == UNSEEN


async def test_an_ordinary_next_turn_is_no_barge_in(clock):
    """The Agents SDK reports `audio_interrupted` for it."""
    async with connect("agents", clock) as client:
        server = client.server
        await client.at(1.2, server.speech_started(700))
        await client.at(2.5, server.speech_stopped(2500))
        await client.at(2.8, server.audio(bytes(4800)))
        await client.at(2.8, server.send("output_audio_buffer.started", response_id="r"))
        await client.at(2.9, server.send("output_audio_buffer.stopped", response_id="r"))
        await client.at(4.1, server.speech_started(3600))
    assert (client.receipt["verdict"], client.receipt["interrupt_stop_ms"]) == ("healthy", [])


async def test_a_socket_to_the_model_does_not_prove_a_caller(kind, clock):
    async with connect(kind, clock) as client:
        await client.server.send("error", error={"type": "invalid_request_error", "message": "No response"})
        await client.sync()
    assert client.receipt["gates"]["reachability"] == {"status": "unknown", "reason": "no_connect_event"}


async def test_a_bad_event_reaches_the_application_and_gives_unknown(clock, caplog):
    async with connect("websocket", clock) as client:
        with caplog.at_level(logging.INFO):
            await client.at(0.5, client.server.speech_stopped("secret"))
        await sip_call(client)
    assert client.receipt["gates"]["reachability"] == UNSEEN
    assert "TypeError" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("clears", [True, False])
async def test_with_twilio_the_phone_supplies_every_edge(kind, clock, clears):
    """The model takes a short "no thanks" for an interruption, so a bridge that does not clear fails."""
    line = Line(clock, caller((5, "No thanks"), seconds=7))
    socket = await line.accept()
    async with twilio_media.attach(socket) as phone, connect(kind, clock, call_id=None) as client:
        async for message in socket.iter_json():
            if message["event"] != "media":
                continue
            time = int(message["media"]["timestamp"]) + 20
            if time % 500 == 0:
                await client.append(bytes(4800))
            if time == 3500:
                await client.at(0, client.server.speech_stopped(3500))
                for each in speech():
                    await socket.send_json(each)
            elif time == 5200:
                await client.at(0, client.server.speech_started(4700))
                if clears:
                    await socket.send_json(CLEAR)
    assert client.realtime.call is phone.call
    assert client.receipt["response_ms"] == pytest.approx([500], abs=25)
    assert client.receipt["interrupt_stop_ms"] == pytest.approx([200 if clears else 2000], abs=40)
    assert client.receipt["verdict"] == ("healthy" if clears else "barge_in_failed")


@pytest.mark.parametrize(("transcript", "verdict"), [("Hello?", "insufficient_evidence"), (" ", "healthy")])
async def test_words_that_the_detector_did_not_hear_leave_timing_unknown(clock, transcript, verdict):
    async def play():
        client.realtime.played(say("Hello", 24000))

    async with connect("openai", clock) as client:
        await microphone_call(client, 24000, bytes, {2.5: play, 5.2: play})
        await client.at(7.5, client.server.speech_started(7000))
        done = "conversation.item.input_audio_transcription.completed"
        await client.at(8, client.server.send(done, item_id="item", transcript=transcript))
    assert client.receipt["verdict"] == verdict


@pytest.mark.parametrize(
    ("then", "verdict"), [("leaves", "call_failed"), ("reconnects", "healthy"), ("waits for stop", "healthy")]
)
@pytest.mark.parametrize("code", [None, 1000])
async def test_a_bridge_that_hangs_up_because_the_model_dropped_has_failed(kind, clock, code, then, verdict):
    line = Line(clock, caller(seconds=6))
    socket = await line.accept()
    async with twilio_media.attach(socket) as phone:
        async with connect(kind, clock, call_id=None) as client:
            while line.now < 3.5:
                await socket.receive_json()
            for each in speech("Hello"):
                await socket.send_json(each)
            while line.now < 5:
                await socket.receive_json()
            await client.lose_the_model(code)
        if then == "reconnects":
            async with connect(kind, clock, call_id=None):
                pass
        elif then == "waits for stop":
            async for _ in socket.iter_json():
                pass
    assert phone.call.receipt.verdict == verdict


@pytest.mark.parametrize(("audio", "status"), [(bytes(4800), "failed"), (None, "completed")], ids=["websocket", "sip"])
@pytest.mark.parametrize("code", [None, 1000, 1001])
async def test_a_dropped_socket_fails_the_call_whose_audio_it_carried(kind, clock, code, audio, status):
    """On SIP the same close is how an ordinary hang-up looks."""
    async with connect(kind, clock) as client:
        if audio:
            await client.append(audio)
        await client.lose_the_model(code)
    assert client.receipt["terminal_status"] == status


async def test_a_socket_that_the_application_closes_was_not_dropped(clock):
    async with (
        realtime_api() as server,
        server.connection() as connection,
        openai_realtime.attach(connection, "call-1") as realtime,
    ):
        await connection.input_audio_buffer.append(audio=base64.b64encode(bytes(4800)).decode())
        await connection.close()
        async for _ in connection:
            pass
    assert realtime.call.receipt.terminal_status == "completed"


@pytest.mark.parametrize(("reconnects", "status"), [(False, "failed"), (True, "completed")])
async def test_a_call_outlives_a_dropped_socket_only_if_it_gets_another(clock, reconnects, status):
    async with cr.call("call-1") as call:
        async with connect("websocket", clock) as client:
            await client.append(bytes(4800))
            await client.lose_the_model()
        if reconnects:
            async with connect("websocket", clock):
                pass
    assert call.receipt.terminal_status == status
