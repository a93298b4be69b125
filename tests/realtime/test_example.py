import asyncio
import runpy

import otel_callreceipt as cr
from tests.audio.voices import say, to_mulaw
from tests.realtime.server import realtime_api
from tests.runtimes.caller import LONG, Caller
from tests.runtimes.phone import Phone, serving
from tests.support import ROOT


async def test_the_example_bridge_books_once_and_stops_for_the_caller(monkeypatch, tmp_path):
    policy = cr.Policy(max_first_response_ms=4000, max_interrupt_stop_ms=2000)
    cr.configure(policy=policy)
    example, loop, calls = runpy.run_path(ROOT / "examples/twilio_bridge.py"), asyncio.get_running_loop(), []
    start = cr.runtime.call
    monkeypatch.setattr(cr.runtime, "call", lambda *a, **k: calls.append(start(*a, **k)) or calls[-1])

    async def model_books_and_says(text):
        await model.use("book", slot="tue-10", patient="Ada")
        await model.audio(to_mulaw(say(text)))

    async def script(caller):
        def model_does(work):
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

        await caller.say("Book me in on Tuesday at ten")
        await asyncio.sleep(0.4)
        await model_does(model_books_and_says(LONG))
        await caller.reply(listen_for=1)
        speaking = asyncio.create_task(caller.say("Did you book that"))
        await asyncio.sleep(0.3)
        await model_does(model.speech_started(4000))
        await speaking
        await asyncio.sleep(0.4)
        await model_does(model_books_and_says("Yes it is booked"))
        await caller.reply()

    caller = Caller(script)
    async with realtime_api(audio_format="audio/pcmu") as model, serving(example["app"]) as url:
        monkeypatch.setenv("REALTIME_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        await caller.on_own_thread(Phone(caller, "CA1").dial(url + "stream"))
        receipt = await calls[0].closed()
    assert (len(calls), example["calendar"]) == (1, {"tue-10": "Ada"})
    assert (receipt.verdict, receipt.operations.replayed) == ("healthy", 1)
    assert (len(receipt.responses), len(receipt.interruptions)) == (2, 1)
