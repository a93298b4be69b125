import asyncio
import copy
import functools
import inspect
import pickle
import typing

import pytest

import otel_callreceipt as cr


@cr.tool
def plain(day: str, *, limit: int = 3) -> list[str]:
    """Free slots."""
    return [day] * limit


@cr.tool(name="renamed")
async def coroutine(day: str, *, limit: int = 3) -> list[str]:
    """Free slots."""
    return [day] * limit


@cr.tool
def generator(day: str, *, limit: int = 3) -> list[str]:
    """Free slots."""
    try:
        yield (yield day)
    except KeyError:
        yield "caught"
    return limit


@cr.tool
async def async_generator(day: str, *, limit: int = 3) -> list[str]:
    """Free slots."""
    try:
        yield (yield day)
    except KeyError:
        yield "caught"


@cr.effect("calendar", rejects=())
async def effect(day: str, *, limit: int = 3) -> list[str]:
    """Free slots."""


class Agent:
    @cr.tool
    def method(self, value):
        return self, value

    @cr.tool
    @classmethod
    def on_class(cls):
        return cls

    @cr.tool
    @staticmethod
    def static(value):
        return value


def responses(harness):
    tools = (span for span in harness.spans if span.name.startswith("execute_tool"))
    return [(s.attributes["gen_ai.tool.name"], s.attributes.get("callreceipt.operation.response")) for s in tools]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (plain, inspect.isfunction),
        (coroutine, inspect.iscoroutinefunction),
        (generator, inspect.isgeneratorfunction),
        (async_generator, inspect.isasyncgenfunction),
        (effect, inspect.iscoroutinefunction),
    ],
)
def test_a_tool_looks_pickles_and_copies_like_the_function(function, kind):
    assert kind(function) and function.__doc__ == "Free slots."
    assert str(inspect.signature(function)) == "(day: str, *, limit: int = 3) -> list[str]"
    assert typing.get_type_hints(function) == {"day": str, "limit": int, "return": list[str]}
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


async def test_results_pass_through_in_and_out_of_a_call(callreceipt):
    agent = Agent()
    for context in (cr.call("a"), asyncio.timeout(None)):
        async with context:
            assert plain("tue", limit=1) == await coroutine("tue", limit=1) == ["tue"]
            assert (agent.method(1), agent.on_class(), agent.static(2)) == ((agent, 1), Agent, 2)
    assert responses(callreceipt) == [(name, "ok") for name in ("plain", "renamed", "method", "on_class", "static")]
    assert pickle.loads(pickle.dumps(agent.method))(3)[1] == 3


async def test_generators_keep_send_throw_and_return(callreceipt):
    async with cr.call("a"):
        sync, other = generator("tue"), async_generator("tue")
        assert [next(sync), sync.send("sent"), sync.throw(KeyError())] == ["tue", "sent", "caught"]
        assert [await anext(other), await other.asend("sent"), await other.athrow(KeyError())] == [
            "tue",
            "sent",
            "caught",
        ]
        with pytest.raises(StopIteration, match="3"):
            next(sync)
        assert await anext(other, None) is None
    assert responses(callreceipt) == [("generator", "ok"), ("async_generator", "ok")]


async def test_an_abandoned_generator_is_not_a_running_tool(callreceipt):
    async with cr.call("a") as call:
        call.connected(), call.no_outcome()
        callreceipt.caller_speaks(1)
        kept, dropped = async_generator("tue"), generator("tue")
        await anext(kept), next(dropped)
        callreceipt.agent_speaks(1, after=0.5)
        callreceipt.advance(30)  # the caller thinks
        del dropped
    assert call.receipt.healthy
    assert responses(callreceipt) == [("generator", "cancelled"), ("async_generator", "cancelled")]
    await kept.aclose()


class ReadTimeout(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "response"),
    [(ValueError(), "error"), (ReadTimeout(), "timeout"), (asyncio.CancelledError(), "cancelled")],
)
async def test_the_tools_own_exception_comes_back_and_only_its_class_is_recorded(callreceipt, error, response):
    @cr.tool
    async def failing():
        raise error

    async with cr.call("a"):
        with pytest.raises(type(error)) as caught:
            await failing()
    [span] = [span for span in callreceipt.spans if span.name == "execute_tool failing"]
    assert caught.value is error and responses(callreceipt) == [("failing", response)]
    assert (span.attributes["error.type"], span.status.is_ok, span.events) == (type(error).__name__, False, ())


async def test_a_sync_decorator_in_between_does_not_shorten_the_span(callreceipt):
    async def slow():
        callreceipt.advance(2)

    async with cr.call("a"):
        await cr.tool(functools.wraps(slow)(lambda: slow()))()
    [span] = [span for span in callreceipt.spans if span.name == "execute_tool slow"]
    assert span.end_time - span.start_time == 2_000_000_000


def test_an_object_that_would_skip_the_wrapper_is_refused():
    with pytest.raises(TypeError, match="directly above `def`"):
        cr.tool(Agent())
