"""Calls through a real LiveKit `AgentSession`, in real time."""

import asyncio
import time

import pytest

pytest.importorskip("livekit.agents")

from livekit.agents import Agent, RunContext, UserStateChangedEvent, function_tool

from examples import livekit_booking
from otel_callreceipt.integrations.livekit import attach
from tests.runtimes import livekit_rig as rig
from tests.runtimes import scenarios as s
from tests.runtimes.caller import LONG, SHORT
from tests.runtimes.clinic import Calendar, new_id, protected, run_together, until


async def place(caller, *, calendar=None, effect=True, example=False, prepare=None, **interruption):
    if example:
        return await rig.place_call(caller, lambda session: livekit_booking.take_call(session, new_id())), []
    calendar = calendar or Calendar()

    async def book(context: RunContext, slot: str) -> dict:
        return await calendar.create(slot)

    async def look_up(context: RunContext) -> str:
        await asyncio.sleep(1)
        context.session.say(SHORT)
        await asyncio.sleep(2)
        return "found"

    async def read_terms(context: RunContext) -> None:
        context.session.say(LONG, allow_interruptions=False)

    async def start(session):
        call = attach(session, new_id())
        call.no_outcome()
        if prepare:
            prepare(session)
        tools = [function_tool(tool) for tool in (protected(book) if effect else book, look_up, read_terms)]
        await session.start(Agent(instructions="", tools=tools), record=False)
        return call, session

    call, session = await rig.place_call(caller, start, **interruption)
    return call, [item.output for item in session.history.items if item.type == "function_call_output"]


async def a_pause_that_resumes(place):
    async def script(caller):
        await caller.say(s.ASK, reply=LONG)
        await caller.reply(1)
        await caller.say(s.OBJECT, heard=False)
        await caller.reply(1.5)

    placed = await place(script)
    assert placed.receipt.interrupt_stop_ms == s.near(placed.caller.barge_ins())
    assert placed.receipt.response_ms == s.near(placed.caller.responses())  # the caller sat through the hole
    assert len(placed.receipt.response_ms) == 2


async def a_short_interruption_that_the_session_accepts(place):
    async def script(caller):
        await caller.say(s.ASK, reply=LONG)
        await caller.reply(1)
        await caller.say("No wait")
        await caller.reply(0.3)

    placed = await place(script, min_duration=0.1)
    assert placed.gate("interruption") == s.PASS
    assert placed.receipt.interrupt_stop_ms == s.near(placed.caller.barge_ins())


async def speech_that_may_not_be_interrupted(place):
    async def script(caller):
        await caller.say(s.ASK, reply="", tool="read_terms")
        await caller.reply(1)
        await caller.say(s.OBJECT)

    placed = await place(script)
    assert (placed.receipt.verdict, placed.gate("interruption")) == ("healthy", s.SKIPPED), placed.receipt.gates


async def speech_times_from_the_session_that_are_wrong(place):
    """livekit/agents#6093 and #5669: stale, or taken from a transcript's arrival. The samples decide."""

    def mislead(session):
        emit = session.emit

        def misleading(name, event):
            if name == "user_state_changed":
                age = 200 if event.new_state == "listening" else -1
                event = UserStateChangedEvent(**{**dict(event), "created_at": time.time() - age})
            emit(name, event)

        session.emit = misleading

    placed = await place(s.one_turn, prepare=mislead)
    assert placed.receipt.response_ms == s.near(placed.caller.responses())
    assert (placed.receipt.verdict, placed.receipt.basis) == ("healthy", "audio")


async def scripted_speech_from_a_tool(place):
    """livekit/agents#3824: only the silence counts, not the sum of the stages."""

    async def script(caller):
        await caller.say(s.ASK, reply="", tool="look_up")
        await caller.reply(3)

    placed = await place(script)
    assert placed.receipt.response_ms == s.near(placed.caller.responses())
    assert len(placed.receipt.response_ms) == len(placed.spans("execute_tool look_up")) == 1


async def a_speaking_state_with_a_silent_line(place):
    """livekit/agents#3418."""
    states = []

    async def script(caller):
        await caller.say(s.ASK, leading_silence=30)
        await until(lambda: "speaking" in states)
        await asyncio.sleep(1)

    placed = await place(
        script, prepare=lambda session: session.on("agent_state_changed", lambda event: states.append(event.new_state))
    )
    assert (placed.receipt.response_ms, placed.gate("turn_timing")) == ([], ("unknown", "no_playback"))


async def a_greeting_that_gets_no_answer(place):
    """livekit/livekit#4377: audio that left the server is no proof that anyone heard it."""

    def greet(session):
        session.once("agent_state_changed", lambda event: asyncio.get_running_loop().call_later(2, session.say, SHORT))

    placed = await place(lambda caller: caller.reply(), prepare=greet)
    assert (placed.receipt.verdict, placed.gate("turn_timing")[1]) == ("insufficient_evidence", "no_caller_speech")
    assert "acknowledged" not in placed.spans("playback")[0].attributes.values()


SCENARIOS = [
    *s.COMMON,
    a_pause_that_resumes,
    a_short_interruption_that_the_session_accepts,
    speech_that_may_not_be_interrupted,
    speech_times_from_the_session_that_are_wrong,
    scripted_speech_from_a_tool,
    a_speaking_state_with_a_silent_line,
    a_greeting_that_gets_no_answer,
]


@pytest.fixture(scope="module")
def run(espeak, tmp_path_factory):
    return run_together(SCENARIOS, place, tmp_path_factory.mktemp("livekit"))


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_receipt_is_right_for(run, scenario):
    run.check(scenario)


def test_each_call_has_one_receipt_and_nothing_leaks(run):
    s.assert_quiet_and_content_free(run)
