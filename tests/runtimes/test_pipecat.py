"""Tools, and a call's start and end, in a real Pipecat worker with no audio."""

import asyncio
import functools
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

import pytest

pytest.importorskip("pipecat")

from pipecat.adapters.llm.schemas.direct_function import DirectFunctionWrapper, tool_options
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import FunctionCallParams
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import BaseTransport, TransportParams

import otel_callreceipt as cr
from otel_callreceipt.integrations.audio import CallerAudio
from otel_callreceipt.integrations.pipecat import ReceiptObserver, tools
from tests.runtimes import pipecat_rig as rig
from tests.runtimes.clinic import SLOT, Calendar, exported, protected, responses, spans_of, until


class Line(BaseTransport):
    """A transport with Daily's telephony events, and nobody at the other end."""

    def __init__(self):
        super().__init__()
        self._input, self._output = BaseInputTransport(TransportParams()), BaseOutputTransport(TransportParams())
        self._input._transport = self
        for event in ("client_disconnected", "dialout_connected", "dialout_answered", "dialout_error"):
            self._register_event_handler("on_" + event, sync=True)

    def input(self):
        return self._input

    def output(self):
        return self._output


class Agent:
    def __init__(self, observer, *between, transport=True, **handlers):
        self.call, self.line, self.llm, self.told = observer.call, Line(), rig.LLM(None), {}
        for name, handler in handlers.items():
            self.llm.register_function(name, handler)
        self.llm.add_event_handler("on_after_push_frame", self._pushed)
        inner = [*between, self.llm]
        pipeline = Pipeline([self.line.input(), *inner, self.line.output()] if transport else inner)
        self.worker = PipelineWorker(pipeline, observers=[observer], enable_rtvi=False)

    def _pushed(self, llm, frame):
        if isinstance(frame, frames.FunctionCallResultFrame):
            self.told[frame.tool_call_id] = frame.result

    @asynccontextmanager
    async def running(self):
        started = asyncio.Event()
        self.worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
        task = asyncio.create_task(rig.run(self.worker))
        await started.wait()
        try:
            yield self
        finally:
            await self.worker.cancel()
            await task

    async def begin(self, name="book", **arguments):
        id = uuid.uuid4().hex
        await self.llm.run_function_calls([frames.FunctionCallFromLLM(name, id, arguments, LLMContext())])
        return id

    async def ask(self, name="book", **arguments):
        id = await self.begin(name, **arguments)
        await until(lambda: id in self.told)
        return self.told[id]

    async def push(self, frame):
        """From the transport, and wait until it has been through."""
        seen = []
        self.line.output().add_event_handler("on_after_push_frame", lambda _, pushed: seen.append(pushed))
        await self.line.input().push_frame(frame)
        await until(lambda: frame in seen)


def agent(*between, **handlers):
    return Agent(ReceiptObserver("CA1"), *between, **handlers).running()


def handler_for(calendar):
    async def book(params: FunctionCallParams) -> None:
        await params.result_callback(await calendar.create(params.arguments["slot"]))

    return book


@pytest.mark.parametrize("ours", [protected, cr.tool])
@pytest.mark.parametrize("outermost", [True, False])
def test_schema_and_options_are_unchanged(ours, outermost):
    async def book(params: FunctionCallParams, slot: str, people: int = 1):
        """Book a visit.

        Args:
            slot: When.
        """

    expected, options = DirectFunctionWrapper(book).to_function_schema(), tool_options(timeout_secs=3)
    decorated = ours(options(book)) if outermost else options(ours(book))
    assert DirectFunctionWrapper(decorated).to_function_schema().to_default_dict() == expected.to_default_dict()
    assert decorated._pipecat_timeout_secs == 3


def test_a_decorator_that_would_be_skipped_is_an_error():
    async def book(params): ...

    with pytest.raises(TypeError, match="directly above `def`"):
        protected(DirectFunctionWrapper(book))


async def test_a_repeat_is_answered_through_the_callback_and_recorded_once(spans):
    calendar = Calendar()
    async with agent(book=protected(handler_for(calendar))) as running:
        assert [await running.ask(slot=SLOT), await running.ask(slot=SLOT)] == [{"id": "reference-1"}] * 2
        assert await running.ask(slot="another") == {"id": "reference-2"}
    assert (await exported(spans, running.call)).operations == (2, 2, 0, 1)
    assert len(spans_of(spans, running.call, "execute_tool")) == 2


async def test_a_handler_with_bound_arguments_is_still_identified_by_the_models(spans):
    calendar = Calendar()

    @protected
    async def book(params, clinic):
        await handler_for(calendar)(params)

    async with agent(book=functools.partial(book, clinic="north")) as running:
        for slot in ("monday", "tuesday", "monday"):
            await running.ask(slot=slot)
    assert calendar.bookings == ["monday", "tuesday"]


async def test_a_result_is_replayed_from_the_ledger_after_a_restart(spans):
    calendar = Calendar()
    for _ in range(2):
        cr.configure(exporter=type(spans)())
        async with agent(book=protected(handler_for(calendar))) as running:
            assert await running.ask(slot=SLOT) == {"id": "reference-1"}
        await running.call.closed()
    assert calendar.bookings == [SLOT]


async def test_rejects_sees_the_callbacks_result(spans):
    answers = [{"error": "taken"}, {"id": "second"}]

    @cr.effect("calendar", rejects=lambda result: "error" in result, receipt=lambda result: result["id"], key="slot")
    async def book(params):
        await params.result_callback(answers.pop(0))

    async with agent(book=book) as running:
        assert [await running.ask(slot=SLOT), await running.ask(slot=SLOT)] == [{"error": "taken"}, {"id": "second"}]
    assert (await running.call.closed()).gates["tool_effect"].status == "pass"


async def test_an_interruption_is_not_held_up_and_the_result_is_kept(spans):
    sent, respond = [], asyncio.Event()

    @protected
    async def book(params):
        sent.append(params.arguments["slot"])
        await respond.wait()
        await params.result_callback({"id": "first"})

    async with agent(book=book) as running:
        cancelled = await running.begin(slot=SLOT)
        await until(lambda: sent)
        [task] = running.llm._function_call_tasks
        await running.push(frames.InterruptionFrame())
        assert task.done() and task.cancelling() == 1  # Pipecat cancels a second time if it is kept waiting
        respond.set()
        reworded = await running.ask(slot="Tuesday at 10")
        assert (reworded["sent"], reworded["earlier_result"]) == (False, {"id": "first"})
        assert await running.ask(slot=SLOT) == {"id": "first"}
    assert sent == [SLOT] and cancelled not in running.told


@pytest.mark.parametrize("place", ["on the handler", "below it", "below it, with @tool"])
async def test_the_model_is_told_of_an_unknown_effect(spans, caplog, place):
    calendar = Calendar(error=TimeoutError(SLOT))
    book = handler_for(calendar)
    if place == "on the handler":
        book = protected(book)
    else:
        calendar.create = protected(calendar.create)
    async with agent(book=cr.tool(book) if "@tool" in place else book) as running:
        assert "may or may not" not in str(await running.ask(slot=SLOT))
        assert "may or may not have gone through" in (await running.ask(slot=SLOT))["message"]
    assert calendar.bookings == [SLOT]
    assert (await exported(spans, running.call)).gates["tool_effect"].reason == "unreconciled"
    assert SLOT not in caplog.text + "".join(span.to_json() for span in spans.get_finished_spans())


async def test_a_late_callback_counts_and_a_missing_one_is_unknown(spans, monkeypatch):
    monkeypatch.setattr(tools, "LATE_RESULT_SECONDS", 1)
    later = []

    @protected
    async def book(params):
        if params.arguments["slot"] == SLOT:
            later.append(asyncio.create_task(params.result_callback({"id": "late"})))

    async with agent(book=book) as running:
        assert [await running.ask(slot=SLOT), await running.ask(slot=SLOT)] == [{"id": "late"}] * 2
        await running.begin(slot="never answered")
        assert (await running.ask(slot="never answered"))["sent"] is False
    assert (await running.call.closed()).operations == (2, 1, 1, 1)


async def test_updates_are_not_the_result_and_a_later_error_does_not_undo_it(spans):
    @tool_options(cancel_on_interruption=False)
    @protected
    async def book(params):
        await params.result_callback("working", properties=frames.FunctionCallResultProperties(is_final=False))
        await params.result_callback({"id": "final"})
        raise RuntimeError

    errors = []
    async with agent(book=book) as running:
        running.llm.add_event_handler("on_error", lambda _, frame: errors.append(type(frame.exception)))
        await running.begin(slot=SLOT)
        await until(lambda: errors)
        assert await running.ask(slot=SLOT) == {"id": "final"}
    assert errors == [RuntimeError]


def test_a_handler_is_refused_if_the_integration_was_not_imported():
    program = """
import asyncio, otel_callreceipt as cr
params = type("FunctionCallParams", (), {"__module__": "pipecat.services.llm_service", "arguments": {}})()
@cr.effect("calendar", rejects=())
async def book(params): print("sent")
with cr.call("CA1"): asyncio.run(book(params))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert not result.stdout and "needs `import otel_callreceipt.integrations.pipecat`" in result.stderr


async def test_undecorated_tools_get_spans_and_are_not_judged(spans):
    async def works(params):
        await params.result_callback(SLOT)

    async def breaks(params):
        raise RuntimeError(SLOT)

    async def hangs(params):
        await asyncio.Event().wait()

    async with agent(works=works, breaks=breaks, hangs=hangs, marked=cr.tool(works, name="marked")) as running:
        await running.begin("hangs")
        for name in ("works", "breaks", "marked"):
            await running.ask(name)
    assert (await exported(spans, running.call)).gates["tool_effect"].status == "skipped"
    assert responses(spans, running.call) == [
        ("breaks", "error"),
        ("hangs", "cancelled"),
        ("marked", "ok"),
        ("works", "ok"),
    ]


async def test_a_cancellation_that_overtakes_its_tool_leaves_nothing_running(spans):
    """pipecat-ai/pipecat#5779, #3661 and #4165."""
    async with agent() as running:
        await running.llm.push_frame(frames.FunctionCallCancelFrame("book", "1"))
        await running.llm.push_frame(frames.FunctionCallInProgressFrame("book", "1", {}))
    await exported(spans, running.call)
    assert responses(spans, running.call) == []


async def test_calls_built_in_one_task_do_not_mix(spans):
    """pipecat-ai/pipecat#2202."""

    async def whose(params):
        await params.result_callback(cr.current_call().id)

    first, second = (Agent(ReceiptObserver(id), whose=whose) for id in ("CA1", "CA2"))
    async with second.running():
        async with first.running():
            assert [await first.ask("whose"), await second.ask("whose")] == [first.call.id, second.call.id]
        await exported(spans, first.call)
        assert await second.ask("whose") == second.call.id
    await exported(spans, second.call)
    assert [len(responses(spans, each.call)) for each in (first, second)] == [1, 2]


async def test_the_applications_call_is_used_and_left_open(spans):
    async with cr.call("CA1") as call:
        async with agent() as running:
            await running.push(frames.ClientConnectedFrame())
        call.expect("booked", verify=lambda: True)
    assert running.call is call and cr.current_call() is None
    assert (call.receipt.terminal_status, call.receipt.gates["outcome"].status) == ("completed", "pass")
    cr.shutdown()
    assert len(spans_of(spans, call, "call_receipt")) == 1


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([], "canceled"),
        (["dialout_connected"], "no-answer"),
        (["dialout_connected", "dialout_error"], "failed"),
        (["dialout_connected", "dialout_answered", "client_disconnected"], "completed"),
    ],
)
async def test_a_call_that_was_not_answered_is_unreachable(spans, events, status):
    async with agent() as running:
        for event in events:
            await running.line._call_event_handler("on_" + event, {})
    receipt = await running.call.closed()
    assert (receipt.terminal_status, receipt.verdict == "unreachable") == (status, status != "completed")


@pytest.mark.parametrize("seconds", [0, 0.01, 0.19, 0.21, 0.5])
async def test_a_pipeline_has_a_receipt_however_soon_it_is_cancelled(spans, seconds):
    async with agent() as running:
        if seconds:
            await asyncio.sleep(seconds)
    assert (await exported(spans, running.call)).terminal_status == "canceled"


async def test_a_pipeline_that_never_ran_has_a_receipt(spans):
    observers = []

    async def application():
        observers.append(ReceiptObserver("CA1"))
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await asyncio.create_task(application())
    assert (await observers[0].call.closed()).gates["reachability"][:2] == ("fail", "failed")


async def test_a_service_that_breaks_for_good_fails_the_call(spans):
    async with agent() as running:
        await running.push(frames.ClientConnectedFrame())
        seen = []
        running.worker.add_event_handler("on_pipeline_error", lambda *_: seen.append(True))
        await running.llm.push_error("no credit", force_treat_as_permanent=True)
        await until(lambda: seen)
    assert (await running.call.closed()).dropped


class Passing(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)


async def test_voicemail_is_unreachable(spans):
    detector = type("VoicemailDetector", (Passing,), {})()
    detector._register_event_handler("on_voicemail_detected", sync=True)
    async with agent(detector) as running:
        await running.push(frames.ClientConnectedFrame())
        await detector._call_event_handler("on_voicemail_detected")
    assert (await running.call.closed()).gates["reachability"][:2] == ("fail", "voicemail")


async def test_a_transfer_that_nobody_confirms_is_not_verified(spans):
    async with agent() as running:
        running.call.no_outcome()
        await running.push(frames.ClientConnectedFrame())
        await running.line.output().push_frame(type("DailySIPReferFrame", (frames.DataFrame,), {})())
    outcome = (await running.call.closed()).gates["outcome"]
    assert (outcome.reason, outcome.subject) == ("not_verified", "transfer")


async def test_without_a_transport_the_runtimes_own_edges_are_used(spans):
    turn = [
        frames.ClientConnectedFrame,
        frames.VADUserStartedSpeakingFrame,
        frames.VADUserStoppedSpeakingFrame,
        frames.BotStartedSpeakingFrame,
        frames.BotStoppedSpeakingFrame,
    ]
    async with agent(transport=False) as running:
        for kind in turn:
            await running.worker.queue_frame(kind())
            await asyncio.sleep(0.1)
    receipt = await running.call.closed()
    assert (len(receipt.responses), receipt.basis) == (1, "runtime")


@pytest.mark.parametrize(
    ("steps", "judged"),
    [
        ("connect 4 backlog 4 backlog 4", True),
        ("audio 3 audio 3 audio", False),
        pytest.param("audio 0.021 " * 100, True, id="a little loss"),
        pytest.param("audio 0.04 " * 100, False, id="read at half speed"),
        ("audio 0.4 audio 0.4 audio backlog 0.4 audio", True),
        ("audio 6", False),
        ("audio 6 audio", False),
        ("connect 6 audio", False),
        ("6 audio", True),
        ("audio end 6", True),
        ("audio 6 end", False),
        ("audio leave 6", True),
        ("audio leave 6 audio", False),
    ],
)
async def test_a_line_that_went_deaf_is_not_judged(spans, wait, steps, judged):
    async with agent() as running:
        actions = {
            "connect": lambda: running.push(frames.ClientConnectedFrame()),
            "audio": lambda: running.push(frames.InputAudioRawFrame(bytes(320), 8000, 1)),
            "backlog": lambda: running.push(frames.InputAudioRawFrame(bytes(4 * 16000), 8000, 1)),
            "end": lambda: running.line.input().push_frame(frames.EndFrame(), FrameDirection.UPSTREAM),
            "leave": lambda: running.line._call_event_handler("on_client_disconnected"),
        }
        for step in steps.split():
            await actions[step]() if step in actions else wait(float(step))
    assert (await running.call.closed()).gates["interruption"].reason == (None if judged else "not_observed")


async def test_an_error_of_ours_never_reaches_the_call(spans, monkeypatch, caplog):
    def broken(*details, **more):
        raise RuntimeError(SLOT)

    monkeypatch.setattr(CallerAudio, "feed", broken)
    async with agent(book=protected(handler_for(Calendar()))) as running:
        await running.push(frames.InputAudioRawFrame(bytes(320), 8000, 1))
        assert await running.ask(slot=SLOT) == {"id": "reference-1"}
    receipt = await running.call.closed()
    assert (receipt.verdict, receipt.terminal_status) == ("insufficient_evidence", "completed")
    assert {gate.status for gate in receipt.gates.values()} == {"unknown"}
    assert "RuntimeError" in caplog.text and SLOT not in caplog.text
