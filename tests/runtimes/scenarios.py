"""Real-time calls that both runtimes must judge alike. `place(script, ...)` makes one and gives it when it is over."""

import asyncio

import pytest

from tests.runtimes.caller import LONG
from tests.runtimes.clinic import BOOK, SLOT, Calendar, until

ASK = "Can I book a visit next week"
OBJECT = "Wait a moment I meant the week after that one"
PASS, SKIPPED, UNSEEN = ("pass", None), ("skipped", None), ("unknown", "not_observed")


def near(intervals):
    """Only tells one edge from another. Accuracy is for the benchmark."""
    return pytest.approx([(stop - start) * 1000 for start, stop in intervals], abs=700)


async def one_turn(caller):
    await caller.say(ASK)
    await caller.reply()


async def barge_in(caller):
    await caller.say(ASK, reply=LONG)
    await caller.reply(1)
    await caller.say(OBJECT)
    await asyncio.sleep(4)


async def a_healthy_call(place):
    async def script(caller):
        await caller.say(ASK, reply=LONG)
        await caller.reply(1)
        await caller.say(OBJECT, reply="", **BOOK)
        await caller.reply()

    placed = await place(script)
    assert placed.receipt.verdict == "healthy", placed.receipt.gates
    assert all(placed.gate(name) == PASS for name in placed.receipt.gates)
    assert placed.receipt.response_ms == near(placed.caller.responses())
    assert placed.receipt.interrupt_stop_ms == near(placed.caller.barge_ins())
    assert [span.name for span in placed.spans("execute_tool")] == ["execute_tool book"]


async def a_slow_reply(place):
    async def script(caller):
        await caller.say(ASK, thinking=6)
        await caller.reply(0.5)

    placed = await place(script)
    assert (placed.receipt.verdict, placed.gate("turn_timing")) == ("slow_response", ("fail", "slow"))


async def a_voice_that_opens_with_silence(place):
    async def script(caller):
        await caller.say(ASK, leading_silence=5.5)
        await caller.reply(0.5)

    placed = await place(script)
    assert (placed.receipt.verdict, placed.gate("turn_timing")) == ("slow_response", ("fail", "slow"))
    assert placed.receipt.response_ms == near(placed.caller.responses())


async def an_ignored_barge_in(place):
    """Also pipecat-ai/pipecat#3191: a minimum-words rule lets the agent talk on."""
    placed = await place(barge_in, min_words=50)
    assert (placed.receipt.verdict, placed.gate("interruption")) == ("barge_in_failed", ("fail", "slow_stop"))


async def a_backchannel(place):
    async def script(caller):
        await caller.say(ASK, reply=LONG)
        await caller.reply(1)
        await caller.say("Yeah")
        await asyncio.sleep(2.5)

    placed = await place(script, min_words=3)
    assert (placed.receipt.verdict, placed.gate("interruption")) == ("healthy", SKIPPED), placed.receipt.gates
    assert len(placed.spans("user_speech")) == 2


def hang_up_during(calendar):
    async def script(caller):
        await one_turn(caller)
        await caller.say("Please book it", reply="", **BOOK)
        await calendar.touched()

    return script


async def a_hang_up_during_a_tool(place):
    calendar = Calendar(seconds=3)
    placed = await place(hang_up_during(calendar), calendar=calendar)
    assert (placed.receipt.verdict, placed.receipt.terminal_status) == ("healthy", "completed"), placed.receipt.gates
    assert placed.gate("tool_effect") == placed.gate("outcome") == PASS


async def a_hang_up_during_a_tool_that_times_out(place):
    calendar = Calendar(seconds=2, error=TimeoutError(SLOT))
    placed = await place(hang_up_during(calendar), calendar=calendar)
    assert (placed.receipt.verdict, placed.gate("tool_effect")) == ("uncertain_tool_effect", ("fail", "unreconciled"))


async def an_interrupted_booking_that_the_model_asks_for_again(place):
    """Also livekit/agents#3702."""

    async def attempt(effect):
        calendar = Calendar(seconds=4)

        async def script(caller):
            await caller.say(ASK, reply=LONG, **BOOK)
            await calendar.touched()
            await caller.reply(0.7)
            await caller.say(OBJECT, reply="", **BOOK)
            await caller.reply(0.3, patience=30)
            if not effect:  # the first reply may be about the first booking
                await until(lambda: len(calendar.bookings) == 2)
            await asyncio.sleep(2)

        placed = await place(script, calendar=calendar, effect=effect)
        start, stop = placed.caller.barge_ins()[0]
        return placed, calendar.bookings, stop - start

    for _ in range(3):  # a stall of the machine can delay one stop, but waiting for the tool would delay each by 1 s
        (bare, twice, bare_stop), (safe, once, safe_stop) = await asyncio.gather(attempt(False), attempt(True))
        assert (twice, once) == ([SLOT, SLOT], [SLOT])
        if safe_stop <= bare_stop + 0.3:
            break
    assert safe_stop <= bare_stop + 0.3
    assert "reference-1" in safe.told[-1]
    assert safe.receipt.verdict == "healthy", safe.receipt.gates
    assert (safe.receipt.operations.confirmed, safe.receipt.operations.replayed) == (1, 1)
    assert (bare.gate("tool_effect"), bare.gate("outcome")) == (SKIPPED, ("fail", "refuted"))
    assert len(bare.spans("execute_tool book")) == 2


async def a_stall_in_mid_call(place):
    async def script(caller):
        await one_turn(caller)
        await caller.stall(7)
        await one_turn(caller)

    placed = await place(script)
    assert (placed.receipt.verdict, placed.gate("interruption")) == ("insufficient_evidence", UNSEEN)


async def the_example(place):
    async def script(caller):
        await caller.say(ASK, reply="", tool="free_slots")
        await caller.reply()
        await caller.say("The first one please", reply="", tool="book", arguments={"slot": "Tuesday 10:00"})
        await caller.reply()

    placed = await place(script, example=True)
    assert placed.receipt.verdict == "healthy", placed.receipt.gates
    assert placed.gate("tool_effect") == placed.gate("outcome") == PASS
    assert [span.name for span in placed.spans("execute_tool")] == ["execute_tool free_slots", "execute_tool book"]


COMMON = [
    an_interrupted_booking_that_the_model_asks_for_again,
    a_stall_in_mid_call,
    a_healthy_call,
    a_slow_reply,
    a_voice_that_opens_with_silence,
    an_ignored_barge_in,
    a_backchannel,
    a_hang_up_during_a_tool,
    a_hang_up_during_a_tool_that_times_out,
    the_example,
]


def assert_quiet_and_content_free(run):
    """Also open-telemetry/opentelemetry-python#2606: spans here start and end in different tasks."""
    assert not [record.getMessage() for record in run.logs if record.name.startswith(("otel_call", "opentelemetry"))]
    exported = "".join(span.to_json() for span in run.spans)
    assert "call_receipt" in exported
    assert not [secret for secret in (SLOT, "reference-", ASK, '"CA') if secret in exported]
    receipts = [span.attributes["callreceipt.call.id"] for span in run.spans if span.name == "call_receipt"]
    assert sorted(receipts) == sorted({span.attributes["gen_ai.conversation.id"] for span in run.spans})
