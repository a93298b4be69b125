"""A real Pipecat pipeline with scripted services. Nothing here leaves the machine."""

import asyncio
import uuid
from dataclasses import fields

from loguru import logger
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.serializers.twilio import TwilioFrameSerializer
from pipecat.services.llm_service import LLMService
from pipecat.services.settings import LLMSettings, STTSettings, TTSSettings
from pipecat.services.stt_service import SegmentedSTTService
from pipecat.services.tts_service import TTSService
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.turns.user_start import MinWordsUserTurnStartStrategy
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from tests.runtimes.caller import DONE
from tests.runtimes.phone import RATE, STREAM, ring

logger.disable("pipecat")


def blank(settings):
    return settings(**{field.name: None for field in fields(settings) if field.name != "extra"})


class STT(SegmentedSTTService):
    def __init__(self, caller):
        super().__init__(settings=blank(STTSettings), ttfs_p99_latency=0.3)
        self.caller = caller

    async def start(self, frame):
        await super().start(frame)
        self.caller.answered = True

    async def run_stt(self, audio):
        await asyncio.sleep(0.1)
        if self.caller.cue.heard:
            yield frames.TranscriptionFrame(self.caller.cue.text, "caller", "")


class LLM(LLMService):
    def __init__(self, caller):
        super().__init__(settings=blank(LLMSettings))
        self.caller = caller

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if not isinstance(frame, frames.LLMContextFrame):
            await self.push_frame(frame, direction)
            return
        cue, context = self.caller.cue, frame.context
        await self.push_frame(frames.LLMFullResponseStartFrame())
        await asyncio.sleep(cue.thinking)
        if context.messages[-1]["role"] != "user":
            await self.push_frame(frames.LLMTextFrame(DONE))
        else:
            if cue.reply:
                await self.push_frame(frames.LLMTextFrame(cue.reply))
            if cue.tool:
                wanted = frames.FunctionCallFromLLM(cue.tool, uuid.uuid4().hex, cue.arguments, context)
                await self.run_function_calls([wanted])
        await self.push_frame(frames.LLMFullResponseEndFrame())


class TTS(TTSService):
    def __init__(self, caller):
        super().__init__(settings=blank(TTSSettings), push_start_frame=True, push_stop_frames=True)
        self.caller = caller

    async def run_tts(self, text, context_id):
        cue = self.caller.cue
        await asyncio.sleep(0.15)
        audio = frames.TTSAudioRawFrame(cue.voice(text.strip(), RATE), RATE, 1, context_id=context_id)
        audio.interruptible = cue.interruptible
        yield audio


def twilio_transport(websocket):
    # By default the serializer hangs up through Twilio's REST API.
    serializer = TwilioFrameSerializer(STREAM, params=TwilioFrameSerializer.InputParams(auto_hang_up=False))
    params = FastAPIWebsocketParams(audio_in_enabled=True, audio_out_enabled=True, serializer=serializer)
    return FastAPIWebsocketTransport(websocket, params)


async def place_call(caller, call_id, observers, *, tools=(), min_words=None, vad=True, prepare=None):
    """`observers()` runs where an application would build them. Gives them, and the model's context."""
    caller.answered = False
    vad = await asyncio.to_thread(SileroVADAnalyzer) if vad else None

    async def answer(websocket):
        transport, context = twilio_transport(websocket), LLMContext(tools=list(tools)) if tools else LLMContext()
        start = [MinWordsUserTurnStartStrategy(min_words=min_words)] if min_words else None
        turns = UserTurnStrategies(start=start, stop=[SpeechTimeoutUserTurnStopStrategy()])
        pair = LLMContextAggregatorPair(
            context, user_params=LLMUserAggregatorParams(vad_analyzer=vad, user_turn_strategies=turns)
        )
        services = [STT(caller), pair.user(), LLM(caller), TTS(caller)]
        watching = observers()
        worker = PipelineWorker(
            Pipeline([transport.input(), *services, transport.output(), pair.assistant()]),
            params=PipelineParams(audio_in_sample_rate=RATE, audio_out_sample_rate=RATE),
            observers=list(watching),
            enable_rtvi=False,
        )

        @transport.event_handler("on_client_disconnected")
        async def hang_up(transport, client):
            await worker.cancel()

        if prepare:
            prepare(worker, transport)
        await run(worker)
        return watching, context

    return await ring(caller, call_id, answer)


async def run(worker):
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()
