"""A booking agent for Twilio calls, on Pipecat, in which every call gets a receipt.

    pip install ".[pipecat]" "pipecat-ai[websocket]" uvicorn
    OPENAI_API_KEY=... python examples/pipecat_booking.py

Then point a Twilio number's <Connect><Stream> at /stream on port 8765, through a tunnel of your own.
"""

import uvicorn
from fastapi import FastAPI, WebSocket
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.runner.utils import parse_telephony_websocket
from pipecat.serializers.twilio import TwilioFrameSerializer
from pipecat.services.llm_service import FunctionCallParams
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner

import otel_callreceipt as cr
from otel_callreceipt.integrations.pipecat import ReceiptObserver

INSTRUCTIONS = "You book visits at a clinic, by phone. Offer the free slots, and book the one the caller picks."
calendar = dict.fromkeys(["Tuesday 10:00", "Wednesday 14:00"])  # stands for your own system: slot -> booking id


async def free_slots(params: FunctionCallParams):
    """List the slots that are free."""
    await params.result_callback({"slots": [slot for slot, booking in calendar.items() if booking is None]})


def find_booking(operation: cr.Operation):
    return {"id": operation.id} if operation.id in calendar.values() else None


@cr.effect(
    "calendar",
    rejects=lambda result: "error" in result,
    receipt=lambda result: result["id"],
    reconcile=find_booking,
    settle=5,
)
async def book(params: FunctionCallParams, slot: str):
    """Book a visit.

    Args:
        slot: One of the free slots, exactly as listed.
    """
    if calendar.get(slot, "no such slot") is not None:
        await params.result_callback({"error": "That slot is not free."})
        return
    calendar[slot] = booking = cr.operation_id()
    cr.current_call().expect("booked", verify=lambda: calendar[slot] == booking)
    await params.result_callback({"id": booking})


async def take_call(websocket, stt, llm, tts):
    _, details = await parse_telephony_websocket(websocket)
    keep_line = TwilioFrameSerializer.InputParams(auto_hang_up=False)  # so that no Twilio credentials are needed
    serializer = TwilioFrameSerializer(details.stream_id, params=keep_line)
    transport = FastAPIWebsocketTransport(
        websocket, FastAPIWebsocketParams(audio_in_enabled=True, audio_out_enabled=True, serializer=serializer)
    )
    turns = UserTurnStrategies(stop=[SpeechTimeoutUserTurnStopStrategy()])
    context = LLMContextAggregatorPair(
        LLMContext([{"role": "developer", "content": INSTRUCTIONS}], tools=[free_slots, book]),
        user_params=LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer(), user_turn_strategies=turns),
    )
    pipeline = Pipeline([transport.input(), stt, context.user(), llm, tts, transport.output(), context.assistant()])
    phone_audio = PipelineParams(audio_in_sample_rate=8000, audio_out_sample_rate=8000)

    observer = ReceiptObserver(details.call_id, workflow="booking")
    worker = PipelineWorker(pipeline, params=phone_audio, observers=[observer], enable_rtvi=False)
    observer.call.no_outcome()  # a caller may only ask; a booking overrides this

    @transport.event_handler("on_client_disconnected")
    async def hang_up(transport, client):
        await worker.cancel()

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()
    return observer.call


app = FastAPI()


@app.websocket("/stream")
async def stream(websocket: WebSocket):
    from pipecat.services.openai.llm import OpenAILLMService
    from pipecat.services.openai.stt import OpenAISTTService
    from pipecat.services.openai.tts import OpenAITTSService

    await websocket.accept()
    await take_call(websocket, OpenAISTTService(), OpenAILLMService(), OpenAITTSService(sample_rate=24000))


if __name__ == "__main__":
    cr.configure(file="calls.jsonl")
    uvicorn.run(app, host="127.0.0.1", port=8765)
