"""Calls through a real Pipecat pipeline, over a loopback Twilio socket, in real time."""

import asyncio
import time

import pytest

pytest.importorskip("pipecat")

from pipecat.audio.mixers.base_audio_mixer import BaseAudioMixer
from pipecat.frames import frames
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.llm_service import FunctionCallParams

import otel_callreceipt as cr
from examples import pipecat_booking
from otel_callreceipt.integrations.pipecat import ReceiptObserver
from otel_callreceipt.integrations.pipecat.frames import processors_in
from tests.runtimes import pipecat_rig as rig
from tests.runtimes import scenarios as s
from tests.runtimes.caller import LONG, clip
from tests.runtimes.clinic import Calendar, new_id, protected, run_together
from tests.runtimes.phone import RATE, ring


async def place_example(caller):
    async def answer(websocket):
        services = rig.STT(caller), rig.LLM(caller), rig.TTS(caller)
        return await pipecat_booking.take_call(websocket, *services)

    caller.answered = False
    return await ring(caller, new_id(), answer), []


async def place(caller, *, calendar=None, effect=True, example=False, **options):
    if example:
        return await place_example(caller)
    calendar = calendar or Calendar()

    async def book(params: FunctionCallParams, slot: str):
        await params.result_callback(await calendar.create(slot))

    async def end_call(params: FunctionCallParams):
        cr.current_call().expect("booked", verify=lambda: bool(calendar.bookings), within=0)
        await params.llm.push_frame(frames.EndWorkerFrame(), FrameDirection.UPSTREAM)

    def observers():
        observer = ReceiptObserver(new_id())
        observer.call.no_outcome()
        return [observer]

    tools = [protected(book) if effect else book, end_call]
    [observer], context = await rig.place_call(caller, new_id(), observers, tools=tools, **options)
    return observer.call, [message["content"] for message in context.messages if message["role"] == "tool"]


def on_frame(processor, kind, action):
    async def handler(processor, frame):
        if isinstance(frame, kind):
            await action(frame)

    processor.add_event_handler("on_after_process_frame", handler)


async def soft_speech_that_the_detector_misses(place):
    """pipecat-ai/pipecat#5311 and #4927."""
    handles = []

    async def script(caller):
        await s.one_turn(caller)
        await caller.say("And another", gain=0)
        worker, loop = handles
        words = frames.TranscriptionFrame("And another", "caller", "", finalized=True)
        asyncio.run_coroutine_threadsafe(worker.queue_frame(words), loop)
        await caller.reply(0.3)

    placed = await place(script, prepare=lambda worker, _: handles.extend([worker, asyncio.get_running_loop()]))
    assert (placed.receipt.verdict, placed.gate("turn_timing")) == (
        "insufficient_evidence",
        ("unknown", "not_observed"),
    )


async def a_sink_that_plays_on_after_the_interruption(place):
    """pipecat-ai/pipecat#4151: the transport takes audio ahead of time, and does not clear it."""

    def buffer_everything(worker, transport):
        output = transport.output()
        write = output._write_frame

        async def never_clear(frame):
            return isinstance(frame, frames.InterruptionFrame) or await write(frame)

        output._write_audio_sleep, output._write_frame = lambda: asyncio.sleep(0), never_clear

    placed = await place(s.barge_in, prepare=buffer_everything)
    assert placed.gate("interruption") == ("fail", "slow_stop")
    assert placed.receipt.interrupt_stop_ms == s.near(placed.caller.barge_ins())


async def late_chunks_of_the_old_reply(place):
    """pipecat-ai/pipecat#1942 and #950."""

    def send_late(worker, transport):
        seen = []

        async def resume(frame):
            seen.append(frame)
            if len(seen) == 2:  # the first began the first turn
                await transport.output().queue_frame(frames.TTSAudioRawFrame(clip(LONG, RATE).tobytes(), RATE, 1))

        on_frame(transport.output(), frames.InterruptionFrame, resume)

    placed = await place(s.barge_in, prepare=send_late)
    assert placed.receipt.verdict == "barge_in_failed", placed.receipt.gates


async def speech_that_may_not_be_interrupted(place):
    async def script(caller):
        await caller.say(s.ASK, reply=LONG, interruptible=False)
        await caller.reply(1)
        await caller.say(s.OBJECT, interruptible=False)

    placed = await place(script)
    assert (placed.receipt.verdict, placed.gate("interruption")) == ("healthy", s.SKIPPED), placed.receipt.gates


async def a_tool_that_hangs_up_with_nothing_booked(place):
    """pipecat-ai/pipecat#4997 and #3141."""

    async def script(caller):
        await caller.say(s.ASK, reply=LONG)
        await caller.reply(1)
        await caller.say(s.OBJECT, reply="", tool="end_call")
        await asyncio.sleep(9)

    placed = await place(script)
    assert (placed.receipt.verdict, placed.receipt.terminal_status) == ("false_complete", "completed")
    assert len(placed.spans("call_receipt")) == len(placed.spans("execute_tool end_call")) == 1


async def a_long_goodbye_after_the_input_has_stopped(place):
    handles = []

    async def script(caller):
        await s.one_turn(caller)
        worker, loop = handles
        await asyncio.to_thread(clip, LONG, RATE)
        asyncio.run_coroutine_threadsafe(worker.queue_frames([frames.TTSSpeakFrame(LONG), frames.EndFrame()]), loop)
        await asyncio.sleep(7)

    placed = await place(script, prepare=lambda worker, _: handles.extend([worker, asyncio.get_running_loop()]))
    assert placed.receipt.verdict == "healthy", placed.receipt.gates


async def a_pipeline_with_no_detector_of_its_own(place):
    async def script(caller):
        await caller.say(s.ASK)
        worker, loop = handles
        asyncio.run_coroutine_threadsafe(worker.queue_frame(frames.TTSSpeakFrame(caller.cue.reply)), loop)
        await caller.reply()

    handles = []
    placed = await place(script, vad=False, prepare=lambda w, _: handles.extend([w, asyncio.get_running_loop()]))
    assert placed.receipt.verdict == "healthy", placed.receipt.gates
    assert placed.receipt.response_ms == s.near(placed.caller.responses())


async def a_detector_that_runs_seconds_behind(place):
    """On an overloaded server, its times would make a late reply look prompt."""

    def hold_up(worker, transport):
        stt = next(each for each in processors_in(worker.pipeline) if isinstance(each, rig.STT))
        arrived = {}
        transport.input().add_event_handler(
            "on_before_push_frame", lambda _, frame: arrived.setdefault(frame.id, time.monotonic())
        )

        async def wait(aggregator, frame):
            if isinstance(frame, frames.InputAudioRawFrame):
                await asyncio.sleep(arrived[frame.id] + 2 - time.monotonic())

        stt.next.add_event_handler("on_before_process_frame", wait)

    placed = await place(s.one_turn, prepare=hold_up)
    assert placed.receipt.response_ms == s.near(placed.caller.responses())


class Hum(BaseAudioMixer):
    async def start(self, sample_rate): ...
    async def stop(self): ...
    async def process_frame(self, frame): ...

    async def mix(self, audio):
        return b"\x00\x04" * (len(audio) // 2)


async def background_sound_is_no_reply(place):
    async def script(caller):
        await caller.say(s.ASK, thinking=6)
        await asyncio.sleep(14)

    placed = await place(script, prepare=lambda _, transport: setattr(transport._params, "audio_out_mixer", Hum()))
    assert (placed.gate("turn_timing"), placed.receipt.basis) == (("fail", "slow"), "runtime")


SCENARIOS = [
    *s.COMMON,
    soft_speech_that_the_detector_misses,
    a_sink_that_plays_on_after_the_interruption,
    late_chunks_of_the_old_reply,
    speech_that_may_not_be_interrupted,
    a_tool_that_hangs_up_with_nothing_booked,
    a_long_goodbye_after_the_input_has_stopped,
    a_pipeline_with_no_detector_of_its_own,
    a_detector_that_runs_seconds_behind,
    background_sound_is_no_reply,
]


@pytest.fixture(scope="module")
def run(espeak, tmp_path_factory):
    return run_together(SCENARIOS, place, tmp_path_factory.mktemp("pipecat"))


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_receipt_is_right_for(run, scenario):
    run.check(scenario)


def test_each_call_has_one_receipt_and_nothing_leaks(run):
    s.assert_quiet_and_content_free(run)
