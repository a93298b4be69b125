"""Tools, and a call's start and end, in a real `AgentSession` with no speech. Rooms and jobs are stand-ins."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

pytest.importorskip("livekit.agents")

from livekit import rtc
from livekit.agents import (
    Agent,
    AgentSession,
    CloseReason,
    RunContext,
    UserInputTranscribedEvent,
    function_tool,
    llm,
    telemetry,
)
from livekit.agents.voice import io
from livekit.agents.voice.amd import AMDCategory
from opentelemetry.sdk.trace import TracerProvider

import otel_callreceipt as cr
from otel_callreceipt.integrations.audio import CallerAudio
from otel_callreceipt.integrations.livekit import attach
from otel_callreceipt.integrations.livekit import session as integration
from tests.runtimes import livekit_rig as rig
from tests.runtimes.caller import Cue
from tests.runtimes.clinic import SLOT, Calendar, exported, protected, responses, spans_of, until

REASON = rtc.DisconnectReason


class Session(AgentSession):
    def __init__(self):
        self.caller = SimpleNamespace()
        turns = {"turn_detection": "manual", "interruption": {"mode": "vad"}}
        super().__init__(llm=rig.LLM(self.caller), vad=None, turn_handling=turns)
        self.microphone = self.input.audio = rig.Microphone()

    @asynccontextmanager
    async def running(self, *tools, agent=None):
        await self.start(agent or Agent(instructions="", tools=list(map(function_tool, tools))), record=False)
        try:
            yield self
        finally:
            await self.aclose()

    async def ask(self, name="book", **arguments):
        self.caller.cue = Cue(reply="", thinking=0, tool=name, arguments=arguments)
        await self.generate_reply(user_input="Please")
        return [item.output for item in self.history.items if item.type == "function_call_output"][-1]

    async def hear(self):
        await self.microphone.send(bytes(640))
        await asyncio.sleep(0.01)
        await until(self.microphone._frames.empty)


class Job:
    def __init__(self):
        self.room, self.callbacks, self.transfer = rtc.EventEmitter(), [], asyncio.get_running_loop().create_future()
        self.add_shutdown_callback = self.callbacks.append

    def is_fake_job(self):
        return False

    def transfer_sip_participant(self, participant, transfer_to):
        return self.transfer

    def phone(self, status, reason=None, identity="caller"):
        kind, attributes = rtc.ParticipantKind.PARTICIPANT_KIND_SIP, {"sip.callStatus": status}
        participant = SimpleNamespace(identity=identity, kind=kind, attributes=attributes, disconnect_reason=reason)
        if status == "hangup":
            self.room.emit("participant_disconnected", participant)
        else:
            self.room.emit("participant_attributes_changed", attributes, participant)

    async def shut_down(self):
        await asyncio.gather(*(asyncio.create_task(each(), name="job_shutdown_callback") for each in self.callbacks))


@pytest.fixture
async def job(monkeypatch):
    job = Job()
    monkeypatch.setattr(integration, "get_job_context", lambda required: job)
    return job


@pytest.mark.parametrize("ours", [protected, cr.tool])
def test_the_schema_is_unchanged_and_the_wrong_order_is_an_error(ours):
    async def book(context: RunContext, slot: str, people: int = 1) -> dict:
        """Book a visit.

        Args:
            slot: When.
        """

    schema = llm.utils.build_legacy_openai_schema
    assert schema(function_tool(ours(book))) == schema(function_tool(book))
    with pytest.raises(TypeError, match="below the runtime's own decorator"):
        ours(function_tool(book))


async def test_a_repeat_is_replayed_and_recorded_once(spans):
    calendar = Calendar()

    class Clinic(Agent):
        @function_tool(name="reserve")
        @protected
        async def book(self, context: RunContext, slot: str) -> dict:
            return await calendar.create(slot)

        @function_tool
        async def breaks(self) -> None:
            raise RuntimeError(SLOT)

    call = attach(session := Session(), "CA1")
    async with session.running(agent=Clinic(instructions="")):
        assert [await session.ask("reserve", slot=SLOT) for _ in range(2)] == ["{'id': 'reference-1'}"] * 2
        await session.ask("breaks")
    assert (await exported(spans, call)).operations == (1, 1, 0, 1)
    assert responses(spans, call) == [("book", "ok"), ("breaks", "error")]


@pytest.mark.parametrize("place", ["on the tool", "below it"])
async def test_the_model_is_told_of_an_unknown_effect(spans, place):
    calendar, caught = Calendar(error=TimeoutError()), []
    create = protected(calendar.create) if place == "below it" else calendar.create

    async def book(slot: str) -> dict:
        try:
            return await create(slot)
        except cr.EffectUnknown as error:
            caught.append(error.operation_id)
            raise

    attach(session := Session(), "CA1")
    async with session.running(book if place == "below it" else protected(book)):
        assert "may or may not" not in await session.ask(slot=SLOT)
        assert "may or may not have gone through" in await session.ask(slot=SLOT)
    assert calendar.bookings == [SLOT]
    assert [id[:3] for id in caught] == (["op_"] if place == "below it" else [])


async def test_the_model_gets_an_earlier_result_and_tracebacks_do_not(spans):
    @cr.effect("calendar", rejects=(), receipt=lambda booking: booking["id"], key="slot")
    async def book(context: RunContext, slot: str, note: str) -> dict:
        return {"id": "reference-1"}

    call = attach(session := Session(), "CA1")
    async with session.running(book):
        await session.ask(slot=SLOT, note="one")
        told = await session.ask(slot=SLOT, note="another")
        with pytest.raises(cr.AlreadyApplied) as raised:
            await book(RunContext.__new__(RunContext), SLOT, "a third")
    assert "already gone through" in told and "reference-1" in told
    assert raised.value.result == {"id": "reference-1"} and "reference-1" not in repr(raised.value)
    await exported(spans, call)
    assert "reference-1" not in "".join(span.to_json() for span in spans.get_finished_spans())


@pytest.mark.parametrize("late", [False, True])
async def test_each_sessions_tools_have_its_call_wherever_it_was_attached(spans, late):
    async def whose() -> str:
        return cr.current_call().id

    async def attach_both():
        return [attach(session, id).id for session, id in zip(sessions, ("CA1", "CA2"), strict=True)]

    sessions = Session(), Session()
    ids = None if late else await asyncio.create_task(attach_both())
    async with sessions[0].running(whose), sessions[1].running(whose):
        ids = ids or await asyncio.create_task(attach_both())
        assert [await session.ask("whose") for session in sessions] == ids


async def test_the_applications_call_is_used_and_left_open(spans):
    async with cr.call("CA1") as call:
        session = Session()
        assert attach(session, "CA1") is call
        async with session.running():
            await session.hear()
        await asyncio.sleep(0.05)
        call.expect("booked", verify=lambda: True)
    assert (call.receipt.terminal_status, call.receipt.gates["outcome"].status) == ("completed", "pass")
    cr.shutdown()
    assert len(spans_of(spans, call, "call_receipt")) == 1


class Speaker(io.AudioOutput):
    """A sink that reports no progress, as an avatar's does."""

    def __init__(self):
        super().__init__(label="speaker", capabilities=io.AudioOutputCapabilities(pause=False))

    async def capture_frame(self, frame):
        await super().capture_frame(frame)

    def flush(self):
        super().flush()

    def clear_buffer(self): ...

    async def play(self):
        await self.capture_frame(rtc.AudioFrame(b"\x00\x10" * 800, 8000, 1, 800))
        self.flush()
        self.on_playback_started(created_at=time.time())


async def test_a_sink_that_reports_no_progress_gives_the_runtimes_word(spans):
    call = attach(session := Session(), "CA1")
    session.output.audio = speaker = Speaker()
    async with session.running():
        await speaker.play()
        await asyncio.sleep(0.1)
        speaker.on_playback_finished(playback_position=0.1, interrupted=False)
    await exported(spans, call)
    [playback] = spans_of(spans, call, "playback")
    assert (playback.end_time - playback.start_time) / 1e6 == pytest.approx(100, abs=1)
    assert "audio" not in playback.attributes.values()


@pytest.mark.parametrize(("position", "reason"), [(0.1, "not_observed"), (0, None)])
async def test_playback_whose_start_was_not_reported_is_not_passed_over(spans, position, reason):
    call = attach(session := Session(), "CA1")
    session.output.audio = speaker = Speaker()
    async with session.running():
        await session.hear()
        speaker.on_playback_started = lambda created_at: None
        await speaker.play()
        speaker.on_playback_finished(playback_position=position, interrupted=True)
    assert (await call.closed()).gates["interruption"].reason == reason


@pytest.mark.parametrize(
    ("steps", "judged"),
    [
        ("audio 4 audio", True),
        ("audio 6", False),
        ("audio 6 audio", False),
        ("audio off 60", True),
        ("audio off 60 on 4 audio", True),
        ("audio off on 6 audio", False),
        ("audio 6 off", False),
        ("audio replace 6", False),
    ],
)
async def test_a_line_that_went_deaf_is_not_judged(spans, wait, steps, judged):
    call = attach(session := Session(), "CA1")
    async with session.running():
        for step in steps.split():
            if step == "audio":
                await session.hear()
            elif step == "replace":
                session.input.audio = rig.Microphone()
            elif step.isdigit():
                wait(int(step))
            else:
                session.input.set_audio_enabled(step == "on")
    assert (await call.closed()).gates["interruption"].reason == (None if judged else "not_observed")


async def test_a_call_closed_during_playback_is_not_judged_on_what_came_before(spans):
    session = Session()
    session.output.audio = speaker = Speaker()
    call = attach(session, "CA1")
    async with session.running():
        await session.hear()
        await speaker.play()
        call.close()
    assert (await call.closed()).gates["interruption"][:2] == ("unknown", "not_observed")


async def test_a_transcript_with_no_speech_behind_it_cannot_be_timed(spans):
    """livekit/agents#5669."""
    call = attach(session := Session(), "CA1")
    async with session.running():
        await session.hear()
        session.emit("user_input_transcribed", UserInputTranscribedEvent(transcript="Hello", is_final=True))
    assert (await call.closed()).gates["interruption"][:2] == ("unknown", "not_observed")


async def test_a_session_that_never_started_has_a_receipt(spans):
    call = attach(session := Session(), "CA1")
    await session.aclose()
    assert (await call.closed()).gates["reachability"][:2] == ("fail", "canceled")


async def test_a_session_that_closes_on_an_error_fails_the_call(spans):
    call = attach(session := Session(), "CA1")
    async with session.running():
        await session.hear()
        await session._aclose_impl(reason=CloseReason.ERROR)
    assert (await call.closed()).dropped


@pytest.mark.parametrize(
    ("statuses", "reason", "ending", "reached"),
    [
        (["dialing"], REASON.USER_REJECTED, "busy", "fail"),
        (["dialing", "ringing"], REASON.USER_UNAVAILABLE, "no-answer", "fail"),
        (["dialing"], REASON.SIP_TRUNK_FAILURE, "failed", "fail"),
        (["dialing"], REASON.CLIENT_INITIATED, "canceled", "fail"),
        (["dialing", "active"], REASON.CLIENT_INITIATED, "completed", "pass"),
        (["active"], REASON.MEDIA_FAILURE, "failed", "pass"),
    ],
)
async def test_the_phones_status_decides_reachability(spans, job, statuses, reason, ending, reached):
    call = attach(Session(), "CA1")
    for status in statuses:
        job.phone(status)
    job.phone("active", identity="someone else")
    job.phone("hangup", reason)
    await job.shut_down()
    assert (call.receipt.terminal_status, call.receipt.gates["reachability"].status) == (ending, reached)


async def test_an_answering_machine_is_unreachable(spans):
    call = attach(session := Session(), "CA1")
    async with session.running():
        session._amd = detector = rtc.EventEmitter()
        await session.hear()
        detector.emit("amd_prediction", SimpleNamespace(category=AMDCategory.MACHINE_VM))
        session._amd = None
    assert (await call.closed()).gates["reachability"][:2] == ("fail", "voicemail")


@pytest.mark.parametrize("accepted", [True, False])
async def test_a_transfer_must_be_verified(spans, job, accepted):
    call = attach(Session(), "CA1")
    call.no_outcome()
    job.phone("active")
    assert job.transfer_sip_participant("caller", "tel:100") is job.transfer
    job.transfer.set_result(None) if accepted else job.transfer.set_exception(ConnectionError())
    await job.shut_down()
    outcome = (await exported(spans, call)).gates["outcome"]
    assert (outcome.reason, outcome.subject) == ("not_verified", "transfer")
    assert len(spans_of(spans, call, "call.transferred")) == accepted


async def test_an_outcome_checked_in_a_shutdown_callback_is_on_the_receipt(spans, job):
    """livekit/agents#4416."""

    async def check():
        await asyncio.sleep(0.1)
        call.expect("booked", verify=lambda: True)

    call = attach(session := Session(), "CA1")
    job.add_shutdown_callback(check)
    async with session.running():
        await session.hear()
    await asyncio.sleep(0.1)
    await job.shut_down()
    assert call.receipt.gates["outcome"].status == "pass"


async def test_livekits_own_tracing_cannot_take_or_split_the_calls_spans(spans, monkeypatch):
    """livekit/agents#4057 and #6453."""

    async def look_up() -> str:
        return "found"

    call = attach(session := Session(), "CA1")
    monkeypatch.setattr(telemetry.tracer, "_tracer", TracerProvider().get_tracer("replaced"))
    async with session.running(look_up):
        await session.ask("look_up")
    await exported(spans, call)
    assert responses(spans, call) == [("look_up", "ok")]
    assert len({span.context.trace_id for span in spans.get_finished_spans()}) == 1


async def test_an_error_of_ours_never_reaches_the_call(spans, monkeypatch, caplog):
    def broken(*details, **more):
        raise TypeError(SLOT)  # the one kind that LiveKit's events do not catch

    async def look_up() -> str:
        return "found"

    monkeypatch.setattr(CallerAudio, "feed", broken)
    monkeypatch.setattr(integration, "tool_of", broken)
    call = attach(session := Session(), "CA1")
    async with session.running(look_up):
        await session.hear()
        await session.hear()
        assert await session.ask("look_up") == "found"
    call.expect("booked", verify=lambda: True)
    receipt = await call.closed()
    assert (receipt.verdict, receipt.terminal_status) == ("insufficient_evidence", "completed")
    assert "TypeError" in caplog.text and SLOT not in caplog.text
