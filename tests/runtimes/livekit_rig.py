"""A real LiveKit `AgentSession` with scripted services and the room's own audio sink, but no room, server or cloud."""

import asyncio
import json
import time
import uuid

from livekit import rtc
from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, AgentSession, inference, llm, stt, tts
from livekit.agents.voice import io
from livekit.agents.voice.room_io._output import _ParticipantAudioOutput
from livekit.agents.voice.transcription import TranscriptSynchronizer

from tests.runtimes.caller import DONE

RATE, OUTPUT_RATE = 16000, 24000


class STT(stt.STT):
    def __init__(self, caller):
        super().__init__(capabilities=stt.STTCapabilities(streaming=False, interim_results=False))
        self.caller = caller

    async def _recognize_impl(self, buffer, **options):
        await asyncio.sleep(0.1)
        words = stt.SpeechData(language="en", text=self.caller.cue.text if self.caller.cue.heard else "")
        return stt.SpeechEvent(stt.SpeechEventType.FINAL_TRANSCRIPT, alternatives=[words])


class LLM(llm.LLM):
    def __init__(self, caller):
        super().__init__()
        self.caller = caller

    def chat(self, *, chat_ctx, tools=None, conn_options=DEFAULT_API_CONNECT_OPTIONS, **options):
        return Answer(self, chat_ctx=chat_ctx, tools=tools or [], conn_options=conn_options)


class Answer(llm.LLMStream):
    async def _run(self):
        cue = self._llm.caller.cue
        await asyncio.sleep(cue.thinking)
        delta = llm.ChoiceDelta(role="assistant", content=DONE)
        if self._chat_ctx.items[-1].type != "function_call_output":
            delta.content = cue.reply or None
            if cue.tool:
                arguments = json.dumps(cue.arguments)
                delta.tool_calls = [llm.FunctionToolCall(name=cue.tool, arguments=arguments, call_id=uuid.uuid4().hex)]
        self._event_ch.send_nowait(llm.ChatChunk(id=uuid.uuid4().hex, delta=delta))


class TTS(tts.TTS):
    def __init__(self, caller):
        super().__init__(capabilities=tts.TTSCapabilities(streaming=False), sample_rate=OUTPUT_RATE, num_channels=1)
        self.caller = caller

    def synthesize(self, text, *, conn_options=DEFAULT_API_CONNECT_OPTIONS):
        return Speech(tts=self, input_text=text, conn_options=conn_options)


class Speech(tts.ChunkedStream):
    async def _run(self, emitter):
        cue = self._tts.caller.cue
        await asyncio.sleep(0.15)
        emitter.initialize(request_id=uuid.uuid4().hex, sample_rate=OUTPUT_RATE, num_channels=1, mime_type="audio/pcm")
        emitter.push(cue.voice(self.input_text.strip(), OUTPUT_RATE))
        emitter.flush()


class Microphone(io.AudioInput):
    def __init__(self):
        super().__init__(label="caller")
        self._frames, self._loop = asyncio.Queue(), asyncio.get_running_loop()

    async def send(self, pcm):
        self._loop.call_soon_threadsafe(self._frames.put_nowait, rtc.AudioFrame(pcm, RATE, 1, len(pcm) // 2))

    async def __anext__(self):
        return await self._frames.get()


def new_session(caller, **interruption):
    # Left to its defaults, turn handling can select LiveKit's hosted inference.
    turns = {"turn_detection": "vad", "interruption": {"mode": "vad", **interruption}}
    services = {"stt": STT(caller), "llm": LLM(caller), "tts": TTS(caller), "vad": inference.VAD(model="silero")}
    return AgentSession(**services, turn_handling=turns, aec_warmup_duration=None, user_away_timeout=None)


async def place_call(caller, start, **interruption):
    """`start(session)` is the application: it attaches and starts the session. Gives what it returns."""
    session, microphone = new_session(caller, **interruption), Microphone()
    options = rtc.TrackPublishOptions()
    sink = _ParticipantAudioOutput(None, sample_rate=OUTPUT_RATE, num_channels=1, track_publish_options=options)
    sink._subscribed_fut.set_result(None)  # in place of publishing a track
    sink._forwarding_task = asyncio.create_task(sink._forward_audio())
    chain = TranscriptSynchronizer(next_in_chain_audio=sink, next_in_chain_text=None)  # as a room builds it

    async def listen():
        track = rtc.LocalAudioTrack.create_audio_track("agent", sink._audio_source)
        stream = rtc.AudioStream(track, sample_rate=OUTPUT_RATE, num_channels=1)
        try:
            async for event in stream:
                caller.hear(event.frame.data, OUTPUT_RATE, time.monotonic())
        finally:
            await stream.aclose()

    session.input.audio, session.output.audio = microphone, chain.audio_output
    session.output.transcription = chain.text_output
    try:
        result = await start(session)
        await caller.on_own_thread(caller.call(microphone.send, listen, RATE, OUTPUT_RATE))
    finally:
        await session.aclose()
        await chain.aclose()
        await sink.aclose()
    return result
