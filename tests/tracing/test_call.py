import asyncio
import gc
import sys
import threading
import time
import weakref
from functools import wraps
from pathlib import Path

import pytest

import otel_callreceipt as cr
from otel_callreceipt.core.events import GATES
from otel_callreceipt.tracing import hub, threads, trace
from tests.tracing.agents import converse


def names(harness):
    return [span.name for span in harness.spans]


async def test_a_whole_call(callreceipt):
    async with cr.call("a") as call:
        assert cr.current_call() is call
        call.connected(answered_by="human")
        callreceipt.caller_speaks(2)
        with call.turn():
            call.expect("booked", verify=lambda: asyncio.sleep(0, True))
            callreceipt.agent_speaks(3, after=0.6)
    assert cr.current_call() is None
    assert (call.receipt.verdict, call.receipt.response_ms, call.receipt.answered_by) == ("healthy", [600], "human")
    spans = {span.name: span for span in callreceipt.spans}
    assert spans["playback"].parent.span_id == spans["turn"].context.span_id
    assert spans["turn"].parent.span_id == spans["call_receipt"].parent.span_id == spans["call"].context.span_id
    assert spans["response"].end_time - spans["response"].start_time == 600_000_000
    assert {"call.started", "user_speech", "verify_outcome booked"} <= spans.keys()


async def test_cancelling_playback_records_the_stop(callreceipt):
    async def speak():
        with call.playback():
            await asyncio.Event().wait()

    async with cr.call("a") as call:
        task = asyncio.create_task(speak())
        await asyncio.sleep(0)
        callreceipt.advance(1)
        with call.user_speech():
            callreceipt.advance(0.25)
            call.interrupted()
            task.cancel()
            await asyncio.wait([task])
            callreceipt.advance(1)
    assert call.receipt.interrupt_stop_ms == [250]


def test_overlapping_blocks_are_one_sound_and_hanging_up_stops_it(callreceipt):
    with cr.call("a") as call:
        call.connected(), call.no_outcome()
        callreceipt.caller_speaks(1)
        callreceipt.advance(0.5)
        with call.playback():
            callreceipt.agent_speaks(1)
            callreceipt.advance(1)
            call.status("completed")
            callreceipt.advance(1)
    [playback] = [span for span in callreceipt.spans if span.name == "playback"]
    assert (playback.end_time - playback.start_time, call.receipt.verdict) == (2_000_000_000, "healthy")


@pytest.mark.parametrize(("stops_after", "verdict"), [(0.2, "healthy"), (3, "barge_in_failed")])
@pytest.mark.parametrize("music_goes_on", [False, True])
async def test_a_reply_that_starts_over_hold_music_can_be_interrupted(callreceipt, stops_after, verdict, music_goes_on):
    async def hold():
        with call.playback(interruptible=False):
            await asyncio.Event().wait()

    async with cr.call("a") as call:
        call.connected(), call.no_outcome()
        music = asyncio.create_task(hold())
        await asyncio.sleep(0)
        callreceipt.advance(1)
        callreceipt.caller_speaks(2)  # over the music, which need not stop
        callreceipt.advance(1)
        if not music_goes_on:
            music.cancel()  # its block ends at the next await, which is inside the reply's
        with call.playback():
            await asyncio.sleep(0)
            callreceipt.advance(1)
            call.record("user.speech.started")
            callreceipt.advance(stops_after)
        callreceipt.advance(1)
        call.record("user.speech.stopped")
    music.cancel()
    assert (call.receipt.verdict, call.receipt.interrupt_stop_ms) == (verdict, [stops_after * 1000])


def test_an_attempt_that_is_marked_after_the_close_and_never_returns_is_exported(callreceipt):
    with cr.call("a") as call:
        converse(call)
    call.record("tool.attempted", operation_id="1", action="book")
    assert callreceipt.receipt.gates["tool_effect"].reason == "unreconciled"


def test_an_error_fails_the_call_unless_a_terminal_status_was_given(callreceipt):
    for status in (None, "completed", "busy"):
        with pytest.raises(KeyError), cr.call(str(status)) as call:
            converse(call)
            if status:
                call.status(status)
            raise KeyError
    assert [receipt.verdict for receipt in callreceipt.receipts] == ["call_failed", "healthy", "unreachable"]


async def test_cancellation_leaves_at_once_and_the_call_closes_in_the_background(callreceipt):
    release = asyncio.Event()

    async def agent():
        async with cr.call("a") as call:
            converse(call)
            call.expect("booked", verify=release.wait)
            await asyncio.Event().wait()

    task = asyncio.create_task(agent())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    [call] = callreceipt.calls
    assert task.cancelled() and call.receipt is None
    release.set()
    receipt = await call.closed()
    assert (receipt.verdict, receipt.gates["outcome"].status) == ("call_failed", "pass")


async def test_plain_with_on_a_loop_does_not_block_it(callreceipt):
    loop = asyncio.get_running_loop()

    async def on_our_loop():
        return asyncio.get_running_loop() is loop

    with cr.call("a") as call:
        converse(call)
        call.expect("booked", verify=on_our_loop)
    assert call.receipt is None
    assert (await call.closed()).healthy


def broken():
    raise ConnectionError


@pytest.mark.parametrize(
    ("verify", "expected"),
    [
        (lambda: True, ("pass", None)),
        (lambda: False, ("fail", "refuted")),
        (lambda: asyncio.sleep(0, False), ("fail", "refuted")),
        (lambda: asyncio.sleep(0, asyncio.sleep(0, True)), ("pass", None)),
        (lambda: {"id": 1}, ("unknown", "check_failed")),
        (lambda: 1, ("unknown", "check_failed")),
        (lambda: None, ("unknown", "check_failed")),
        (broken, ("unknown", "check_failed")),
        (True, ("unknown", "check_failed")),
        (None, ("fail", "not_verified")),
    ],
)
def test_only_a_boolean_settles_an_outcome(callreceipt, verify, expected):
    with cr.call("a") as call:
        converse(call)
        call.expect("booked", verify=verify)
    assert call.receipt.gates["outcome"][:2] == expected


def test_a_librarys_own_boolean_is_named_in_full(callreceipt, caplog):
    with cr.call("a") as call:
        call.expect("booked", verify=type("bool", (), {"__module__": "numpy"}))
    assert "numpy.bool" in caplog.text


async def exits():
    sys.exit(1)


async def cancels_itself():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("verify", "name"),
    [
        (sys.exit, "SystemExit"),
        (exits, "SystemExit"),
        (lambda: next(iter(())), "StopIteration"),
        (cancels_itself, "CancelledError"),
    ],
)
def test_a_check_that_raises_what_a_loop_cannot_carry_is_tried_again_and_holds_up_no_call(callreceipt, verify, name):
    tries = []

    async def place_calls():  # on a loop, so that a call that never closes fails the test and does not hang it
        for call in calls:
            call.close()

    calls = [cr.call("broken"), cr.call("next")]
    calls[0].expect("booked", verify=lambda: tries.append(1) or verify())
    converse(calls[1])
    asyncio.run(place_calls())
    assert [receipt.gates["outcome"].reason for receipt in callreceipt.receipts] == ["check_failed", None]
    [check] = [span for span in callreceipt.spans if span.name == "verify_outcome booked"]
    assert check.attributes["error.type"] == name and len(tries) > 1


def test_an_outcome_promised_while_another_is_being_checked_is_checked_too(callreceipt):
    with cr.call("a") as call:
        converse(call)
        call.expect("booked", verify=lambda: call.expect("texted", verify=lambda: False) is None)
    assert (call.receipt.gates["outcome"].reason, call.receipt.gates["outcome"].subject) == ("refuted", "texted")


def test_a_call_that_is_shut_down_before_its_effects_are_looked_for_is_not_healthy(callreceipt):
    converse(call := cr.call("a"))
    call.hub.loop.stop()
    call.hub.loop.stop = lambda: None
    assert call.close().gates["tool_effect"].reason == "not_observed"


@pytest.mark.parametrize(("within", "status"), [(30, "pass"), (10, "fail")])
def test_a_record_that_appears_late_is_polled_for(callreceipt, within, status):
    with cr.call("a") as call:
        converse(call)
        call.expect("booked", verify=lambda: callreceipt.clock.monotonic() > 20, within=within)
    assert call.receipt.gates["outcome"].status == status
    assert call.receipt.gates["turn_timing"].status == "pass"


def test_a_check_that_hangs_is_unchecked_at_the_deadline():
    cr.configure(close_timeout=1, file="spans.jsonl")
    release = threading.Event()
    with cr.call("a") as call:
        converse(call)
        call.expect("booked", verify=release.wait, within=0)
    release.set()
    assert call.receipt.gates["outcome"][:2] == ("unknown", "check_failed")


def test_a_later_outcome_is_pending_and_late_evidence_gives_no_second_receipt(callreceipt):
    with cr.call("a") as call:
        converse(call)
        call.expect("booked", later=True)
    assert (call.receipt.gates["outcome"].reason, call.receipt.final) == ("pending", False)
    with cr.join("a") as joined:
        joined.expect("booked", verify=lambda: True)
    assert names(callreceipt).count("call_receipt") == 1
    assert callreceipt.spans[-1].attributes["callreceipt.source"].startswith("join-")
    assert "verify_outcome booked" in names(callreceipt)


@pytest.mark.parametrize(
    ("who", "reason"), [("human", None), ("voicemail", "refuted"), (None, "not_verified"), ("person", "check_failed")]
)
def test_a_transfer_needs_proof_of_who_answered(callreceipt, who, reason):
    with cr.call("a") as call:
        converse(call)
        call.transferred(answered_by=who)
    assert call.receipt.gates["outcome"].reason == reason


def test_join_from_another_thread_adds_evidence_without_ending_the_call(callreceipt):
    def webhook():
        with cr.join("a") as joined:
            joined.record("call.answered", answered_by="voicemail")

    with cr.call("a") as call:
        (thread := threading.Thread(target=webhook)).start()
        thread.join()
        converse(call)
    assert (call.receipt.gates["reachability"].reason, call.receipt.terminal_status) == ("voicemail", "completed")


@pytest.mark.parametrize("ledger", [None, ":memory:"])
def test_joining_another_processs_call_needs_a_shared_ledger(ledger):
    cr.configure(ledger=ledger)
    with pytest.raises(cr.ConfigError, match="shared ledger"):
        cr.join("elsewhere")


@pytest.mark.parametrize(
    ("mistake", "gate"),
    [
        (lambda call: call.status("hung-up"), "reachability"),
        (lambda call: call.interrupted(at=time.time()), "interruption"),
        (lambda call: call.interrupted(at="now"), "interruption"),
        (lambda call: call.interrupted(at=float("nan")), "interruption"),
        (lambda call: call.record("tool.returned"), "tool_effect"),
        (lambda call: call.record(None), "outcome"),
        (lambda call: call.expect(""), "outcome"),
    ],
)
def test_a_bad_mark_never_raises_and_never_passes(callreceipt, mistake, gate):
    with cr.call("a") as call:
        converse(call)
        mistake(call)
    assert call.receipt.gates[gate][:2] == ("unknown", "not_observed")


@pytest.mark.parametrize("options", [{"id": None}, {"id": "a", "tags": ["eu"]}, {"id": "a", "policy": "absent.toml"}])
def test_a_call_that_was_started_wrongly_goes_on_and_proves_nothing(callreceipt, options):
    with cr.call(**options) as call:
        converse(call)
    assert call.receipt.verdict == "insufficient_evidence"


def test_a_step_in_the_wall_clock_moves_nothing(callreceipt, monkeypatch):
    with cr.call("a") as call:
        call.connected(), call.no_outcome()
        callreceipt.caller_speaks(1)
        monkeypatch.setattr(callreceipt.clock, "time", lambda: 1e9)
        callreceipt.agent_speaks(1, after=0.7)
    assert (call.receipt.verdict, call.receipt.response_ms) == ("healthy", [700])
    assert all(span.end_time >= span.start_time > 1.5e18 for span in callreceipt.spans)


async def test_an_abandoned_generator_that_holds_a_call_closes_it(callreceipt, caplog):
    async def stream():
        async with cr.call("a") as call:
            converse(call)
            with call.turn():
                yield

    generator = stream()
    await asyncio.create_task(_first(generator))
    await generator.aclose()
    assert (await callreceipt.calls[0].closed()).verdict == "call_failed"
    assert cr.current_call() is None and not caplog.records


async def _first(generator):
    await anext(generator)


def test_a_misspelt_workflow_is_pointed_out(caplog):
    Path("callreceipt.toml").write_text("[workflow.booking]\nmax_silence_ms = 1")
    cr.configure(file="spans.jsonl")
    for workflow in ("Booking", "bookng", "bookng", "billing"):
        cr.call(workflow, workflow=workflow).close()
    assert [record.message for record in caplog.records] == [
        "The workflow 'bookng' has no policy of its own; did you mean 'booking'?"
    ]


def test_marks_exactly_a_limit_apart_pass_wherever_they_fall_within_a_microsecond(callreceipt):
    callreceipt.advance(5432.1)
    for number in range(50):
        with cr.call(str(number)) as call:
            callreceipt.advance(20 + number * 137e-6 + 500e-9)
            converse(call, 1200)
        assert call.receipt.response_ms == [1200]


def test_callbacks_only(callreceipt):
    call = cr.call("a")
    converse(call)
    assert call.close().healthy
    assert call.close("failed").healthy and names(callreceipt).count("call_receipt") == 1


def test_closing_an_activated_call_leaves_it_so_the_threads_next_job_is_not_in_its_name(callreceipt):
    cr.call("a").activate().close()
    assert cr.current_call() is None
    with cr.call("outer") as outer:
        cr.call("inner").activate().close()
        outer.activate().close()
        assert cr.current_call() is outer
    assert cr.current_call() is None


def test_a_worker_that_activates_one_call_after_another_keeps_none_of_the_earlier_ones():
    cr.configure(file="spans.jsonl")
    calls = []

    def work():
        for number in range(20):
            calls.append(weakref.ref(cr.call(str(number)).activate()))
            threads.in_thread(calls[-1]().close).result()  # the hang-up arrives on another thread
        gc.collect()
        return [call() for call in calls[:10]]

    assert threads.in_thread(work).result() == [None] * 10


async def test_entrypoint(callreceipt):
    @cr.entrypoint(id=lambda request: request["sid"], workflow="booking")
    async def handle(request, retries=0):
        converse(cr.current_call())
        return retries

    @cr.entrypoint(id="sid")
    def handle_sync(sid):
        return cr.current_call().id

    assert await handle({"sid": "a"}, retries=2) == 2
    assert await asyncio.to_thread(handle_sync, "a") == callreceipt.calls[0].id
    assert callreceipt.receipts[0].healthy


@pytest.mark.parametrize(
    ("id", "function"), [("call_sid", lambda sid: None), ("ctx.room.name", lambda ctx: None), ("sid", lambda: None)]
)
def test_entrypoint_never_gives_every_caller_the_same_id(id, function):
    with pytest.raises(TypeError, match="names no parameter"):
        cr.entrypoint(id=id)(function)


async def test_entrypoint_over_a_sync_decorator_lasts_until_the_coroutine_ends(callreceipt):
    async def handle(sid):
        converse(cr.current_call())
        return sid

    pending = cr.entrypoint(id="sid")(wraps(handle)(lambda sid: handle(sid)))("a")
    assert cr.current_call() is None
    assert await pending == "a" and callreceipt.receipt.healthy


def test_entrypoint_says_why_it_found_no_id(callreceipt, caplog):
    cr.entrypoint(id=lambda request: request["SECRET"])(lambda request: converse(cr.current_call()))({})
    assert not callreceipt.receipt.healthy
    assert "KeyError" in caplog.text and "SECRET" not in caplog.text


def test_calls_that_never_end_are_closed_and_are_not_healthy(callreceipt, monkeypatch):
    monkeypatch.setattr(hub, "MAX_OPEN_CALLS", 2)
    for name in "abc":
        converse(call := cr.call(name))
    callreceipt.calls[0].finished.result(10)
    assert call.receipt is None
    callreceipt.advance(25 * 3600)
    call.hub.close_stale_calls()
    assert [(r.verdict, r.terminal_status) for r in callreceipt.receipts] == [("insufficient_evidence", None)] * 3


def test_evidence_past_the_limit_is_dropped_and_said_to_be(callreceipt, monkeypatch):
    monkeypatch.setattr(trace, "_ROOM", 20)
    with cr.call("a") as call:
        converse(call)
        for _ in range(100):
            cr.tool(lambda: None)()
    assert [call.receipt.gates[gate].reason for gate in GATES] == ["not_observed"] * 5
    assert (call.receipt.terminal_status, call.receipt.revision) == ("completed", 26)


def test_a_four_hour_call(callreceipt):
    with cr.call("a") as call:
        call.connected(), call.no_outcome()
        for _ in range(1440):
            callreceipt.caller_speaks(4)
            callreceipt.agent_speaks(5, after=0.5)
            callreceipt.advance(0.5)
    assert (call.receipt.verdict, call.receipt.response_ms) == ("healthy", [500] * 1440)
