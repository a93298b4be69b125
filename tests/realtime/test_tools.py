"""`@effect` and `@tool` under the Agents SDK, with a scripted model."""

import asyncio
import importlib
import json
from contextlib import asynccontextmanager

import pytest
from agents import RunContextWrapper, function_tool
from agents.tool_context import ToolContext

import otel_callreceipt as cr
from otel_callreceipt.integrations import openai_realtime
from tests.realtime.server import realtime_api


def protect(function):
    return cr.effect("calendar", rejects=(), receipt=lambda booking: booking["id"])(function)


def booking_tool(style, act):
    async def asynchronous(slot: str, seats: int = 1) -> dict:
        """Book a table.

        Args:
            slot: When.
        """
        return act(slot)

    def blocking(slot: str) -> dict:
        """Book a table."""
        return act(slot)

    async def with_context(context: RunContextWrapper, slot: str) -> dict:
        """Book a table."""
        return act(slot)

    def blocking_with_context(context: RunContextWrapper, slot: str) -> dict:
        """Book a table."""
        return act(slot)

    return locals()[style]


@pytest.fixture(params=["asynchronous", "blocking", "with_context", "blocking_with_context"])
def style(request):
    return request.param


class Calendar(list):
    def book(self, slot):
        self.append(slot)
        return {"id": f"booking-{len(self)}"}

    def book_and_time_out(self, slot):
        self.append(slot)
        raise TimeoutError


@asynccontextmanager
async def model_with(*functions, late=False):
    async with realtime_api() as server:
        session = await server.session(*(function_tool(each, name_override="book") for each in functions))
        attaching = openai_realtime.attach(session, "call-1")
        async with session if late else attaching, attaching if late else session:
            yield server
    server.receipt = attaching.call.receipt


@pytest.mark.parametrize("decorator", [protect, cr.tool])
def test_the_models_schema_is_unchanged(style, decorator):
    function = booking_tool(style, None)
    plain, decorated = function_tool(function), function_tool(decorator(function))
    for part in ("name", "description", "params_json_schema"):
        assert getattr(decorated, part) == getattr(plain, part)


@pytest.mark.parametrize("decorator", [protect, cr.tool])
def test_the_wrong_order_is_an_error(decorator):
    with pytest.raises(TypeError, match="below the runtime's own decorator"):
        decorator(function_tool(booking_tool("asynchronous", None)))


@pytest.mark.parametrize("late", [False, True])
async def test_a_model_that_asks_ten_times_books_once(style, late):
    """openai/openai-realtime-api-beta#31."""
    calendar = Calendar()
    async with model_with(protect(booking_tool(style, calendar.book)), late=late) as model:
        outputs = [json.loads(await model.use("book", slot="tue")) for _ in range(10)]
    assert calendar == ["tue"]
    assert outputs == [{"id": "booking-1"}] * 10
    assert (model.receipt.operations.confirmed, model.receipt.operations.replayed) == (1, 9)


@pytest.mark.parametrize(("decorator", "bookings"), [(protect, 1), (cr.tool, 2)])
@pytest.mark.parametrize("finished", [False, True])
async def test_a_barge_in_makes_the_model_ask_again(decorator, bookings, finished):
    """livekit/agents#3702 and #6100 after the booking has finished, and #2038 while it runs."""
    calendar, started, release = Calendar(), asyncio.Event(), asyncio.Event()

    async def book(slot: str) -> dict:
        booking = calendar.book(slot)
        started.set()
        await release.wait()
        return booking

    async with model_with(decorator(book)) as model:
        await model.ask("book", slot="tue")
        await started.wait()
        if finished:
            release.set()
            await model.output()
        await model.speech_started(700)
        await model.ask("book", slot="tue")
        await asyncio.sleep(0.1)
        release.set()
        for _ in range(1 if finished else 2):
            await model.output()
    assert len(calendar) == bookings


async def test_an_unknown_effect_reaches_the_model(style):
    """tonehq/tone#351, where a repeat after a timeout stayed unprotected."""
    calendar = Calendar()
    async with model_with(protect(booking_tool(style, calendar.book_and_time_out))) as model:
        await model.use("book", slot="tue")
        told = json.loads(await model.use("book", slot="tue"))
    assert calendar == ["tue"]
    assert told["sent"] is False
    assert "unknown" in told["message"] or "may" in told["message"]
    assert model.receipt.gates["tool_effect"].reason == "unreconciled"


async def test_already_applied_reaches_the_model_with_the_earlier_result(style):
    calendar = Calendar()
    keyed = cr.effect("calendar", rejects=(), receipt=lambda booking: booking["id"], key=lambda: "one a call")
    async with model_with(keyed(booking_tool(style, calendar.book))) as model:
        await model.use("book", slot="tue")
        told = json.loads(await model.use("book", slot="wed"))
    assert calendar == ["tue"]
    assert (told["sent"], told["earlier_result"]) == (False, {"id": "booking-1"})


async def test_a_tool_that_handles_a_refusal_from_below_keeps_its_own_words():
    send = protect(booking_tool("asynchronous", Calendar().book_and_time_out))

    async def book(slot: str) -> str:
        try:
            await send(slot)
        except cr.EffectUnknown:
            return "Someone will call back"
        return "Booked"

    async with model_with(book) as model:
        await model.use("book", slot="tue")
        assert await model.use("book", slot="tue") == "Someone will call back"


async def test_the_sdks_timeout_does_not_cut_the_booking_short():
    calendar, release = Calendar(), asyncio.Event()

    @function_tool(timeout=0.5)
    @protect
    async def book(slot: str) -> dict:
        await release.wait()
        return calendar.book(slot)

    async with realtime_api() as model:
        session = await model.session(book)
        async with openai_realtime.attach(session, "call-1") as realtime, session:
            assert "timed out" in await model.use("book", slot="tue")
            release.set()
            assert json.loads(await model.use("book", slot="tue")) == {"id": "booking-1"}
    assert calendar == ["tue"]
    assert realtime.call.receipt.gates["tool_effect"].status == "pass"


async def test_a_refusal_is_the_result_outside_a_realtime_session_too():
    importlib.import_module("otel_callreceipt.integrations.openai_agents")
    book = function_tool(protect(booking_tool("with_context", Calendar().book_and_time_out)))
    context = ToolContext(None, tool_name="book", tool_call_id="call", tool_arguments='{"slot": "tue"}')
    async with cr.call("call-1"):
        outputs = [await book.on_invoke_tool(context, context.tool_arguments) for _ in range(2)]
    assert json.loads(outputs[1])["sent"] is False
