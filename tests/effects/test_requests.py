"""Every row of the request table, on every store, for sync and async tools."""

import asyncio
import threading

import pytest

import otel_callreceipt as cr
from tests.effects.clinic import Clinic, SlotTaken, call, fails

NOT_A_BOOKING = [{"reconcile": lambda _, v=value: v} for value in ([], 0, {"error": "not found"}, iter([]))]
pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def clinic():
    return Clinic()


async def test_a_repeat_returns_the_stored_object_and_sends_nothing(clinic, kind):
    book = clinic.tool(kind)
    async with call() as current:
        first = await book("tue")
        assert await book(slot="tue", note="") is first
    assert (len(clinic.sent), clinic.lookups, current.receipt.operations) == (1, [], (1, 1, 0, 1))


async def test_concurrent_repeats_share_the_running_attempt(clinic, kind):
    book = clinic.tool(kind, gate := threading.Event())
    async with call():
        requests = asyncio.gather(*(book("tue") for _ in range(5)))
        await clinic.reached()
        gate.set()
        assert len({id(booking) for booking in await requests}) == 1
    assert len(clinic.sent) == 1


async def test_the_wait_for_a_running_attempt_is_bounded(clinic, kind, location):
    cr.configure(ledger=cr.Ledger(location, wait=0.02), file="spans.jsonl")
    book = clinic.tool(kind, gate := threading.Event())
    async with call():
        first = asyncio.ensure_future(book("tue"))
        await clinic.reached()
        await fails(cr.EffectUnknown, book("tue"))
        gate.set()
        await first
    assert len(clinic.sent) == 1


async def test_a_timeout_after_a_commit_is_reconciled_not_resent(clinic, kind):
    book, clinic.faults = clinic.tool(kind), ["timeout"]
    async with call():
        await fails(TimeoutError, book("tue"))
        assert (await book("tue")).slot == "tue"
    assert len(clinic.sent) == 1
    assert clinic.lookups == [cr.Operation(clinic.sent[0], "book", {"slot": "tue", "note": "", "patient": "p1"})]


async def test_absent_proves_nothing_until_settle_and_then_the_same_id_is_resent(clinic, kind, clock):
    book, clinic.faults = clinic.tool(kind), ["lost"]
    async with call():
        await fails(TimeoutError, book("tue"))
        clock.advance(9.9)
        unknown = await fails(cr.EffectUnknown, book("tue"))
        clock.advance(0.2)
        await book("tue")
    assert clinic.sent == [unknown.operation_id] * 2 and clinic.slots == ["tue"]


async def test_a_step_in_the_wall_clock_does_not_shorten_settle(clinic, clock, monkeypatch):
    book, clinic.faults = clinic.tool(), ["lost"]
    async with call(gate=("pass", None)):
        await fails(TimeoutError, book("tue"))
        monkeypatch.setattr(clock, "time", lambda now=clock.time: now() + 3600)
        await fails(cr.EffectUnknown, book("tue"))


async def test_settle_is_counted_to_the_start_of_the_lookup(clinic, kind, clock):
    book, clinic.faults = clinic.tool(kind, reconcile=lambda _: clock.advance(60)), ["lost"]
    async with call():
        await fails(TimeoutError, book("tue"))
        await fails(cr.EffectUnknown, book("tue"))


@pytest.mark.parametrize(
    "options",
    [{"settle": None}, {"reconcile": None}, {"reconcile": lambda _: 1 / 0}, *NOT_A_BOOKING],
)
async def test_without_proof_an_unknown_stays_unknown(clinic, kind, clock, options):
    book, clinic.faults = clinic.tool(kind, **options), ["lost"]
    async with call(gate=("fail", "unreconciled")):
        await fails(TimeoutError, book("tue"))
        clock.advance(20 * 3600)
        await fails(cr.EffectUnknown, book("tue"))
        await fails(cr.EffectUnknown, book("Tuesday"))
    assert len(clinic.sent) == 1


async def test_reconcile_may_be_async_for_either_kind_of_tool(clinic, kind):
    loop = asyncio.get_running_loop()

    async def find(operation):
        assert asyncio.get_running_loop() is loop and cr.operation_id() == operation.id
        return clinic.find(operation)

    book, clinic.faults = clinic.tool(kind, reconcile=find), ["timeout"]
    async with call():
        await fails(TimeoutError, book("tue"))
        assert (await book("tue")).slot == "tue"


async def test_a_rejection_frees_the_request(clinic, kind):
    book, clinic.faults = clinic.tool(kind), ["reject", "reject"]
    async with call():
        await fails(SlotTaken, book("tue"))
        await fails(SlotTaken, book("wed"))
        await book("tue")
    assert clinic.slots == ["tue"]


async def test_other_arguments_outside_the_key_are_already_applied(clinic, kind):
    book = clinic.tool(kind, key=["slot"])
    async with call():
        first = await book("tue", "back pain")
        error = await fails(cr.AlreadyApplied, book("tue", "sore back"))
    assert error.result is first and "back" not in str(error) and len(clinic.sent) == 1


async def test_book_cancel_book_ends_with_one_booking(clinic, kind, clock):
    book = clinic.tool(kind)
    cancel = cr.effect("calendar", rejects=(), receipt=str, repeatable=True)(clinic.remove)
    async with call():
        for _ in range(2):
            await book("tue")
            cancel("tue")
            assert "undone" in str(await fails(cr.AlreadyApplied, book("tue")))
            clock.advance(11)
        await book("tue")
    assert clinic.slots == ["tue"] and len(set(clinic.sent)) == 3


async def test_a_cancelled_booking_does_not_hold_up_one_with_other_details(clinic, kind, clock):
    book = clinic.tool(kind, key=["slot"])
    async with call():
        await book("tue", "check-up")
        cr.effect("calendar", rejects=(), receipt=str)(clinic.remove)("tue")
        clock.advance(11)
        await book("tue", "a check-up")
    assert clinic.slots == ["tue"]


async def test_a_cancelled_booking_that_nobody_heard_of_does_not_hold_up_another(clinic, clock):
    book = clinic.tool("async", gate := threading.Event())
    async with call() as current:
        first = asyncio.create_task(book("tue"))
        await clinic.reached()
        first.cancel()
        await fails(asyncio.CancelledError, first)
        gate.set()
        while current.effects.requests:
            await asyncio.sleep(0.001)
        cr.effect("calendar", rejects=(), receipt=str)(clinic.remove)("tue")
        clock.advance(11)
        await book("wed")
    assert clinic.slots == ["wed"]


async def test_two_bookings_both_asked_again_stay_two(clinic, kind):
    book = clinic.tool(kind)
    async with call():
        assert [(await book(slot)).id for slot in ("tue", "wed", "tue", "wed")] == [1, 2, 1, 2]
    assert len(clinic.lookups) == 1


async def test_a_rejected_attempt_or_another_destination_does_not_end_replay(clinic, kind):
    book, clinic.faults = clinic.tool(kind, reconcile=None), [None, "reject"]
    text = cr.effect("sms", rejects=(), receipt=str)(lambda body: "sm1")
    async with call():
        first = await book("tue")
        await fails(SlotTaken, book("wed"))
        text("booked")
        assert await book("tue") is first


async def test_address_a_b_a_ends_at_a_and_two_coffees_are_two(clinic, kind):
    request = clinic.tool(kind, repeatable=True)
    async with call():
        for value in ("a", "b", "a", "coffee", "coffee"):
            await request(value)
        await asyncio.gather(request("tea"), request("tea"))
    assert clinic.slots == ["a", "b", "a", "coffee", "coffee", "tea", "tea"] and len(set(clinic.sent)) == 7


async def test_an_unknown_still_blocks_a_repeatable_tool(clinic, kind):
    order, clinic.faults = clinic.tool(kind, repeatable=True), ["timeout"]
    async with call():
        await fails(TimeoutError, order("coffee"))
        await order("coffee")
        assert clinic.slots == ["coffee"]
        await order("coffee")
    assert clinic.slots == ["coffee"] * 2


async def test_two_callers_with_the_same_arguments_never_share_an_operation(clinic, kind):
    book = clinic.tool(kind)
    for id in "ab":
        async with call(id):
            await book("tue")
    assert len(set(clinic.sent)) == 2


async def test_a_scope_covers_a_caller_who_rings_back_until_it_expires(clinic, kind, clock):
    book, clinic.faults = clinic.tool(kind, scope=lambda patient: patient, settle=None), ["timeout"]
    await fails(TimeoutError, book("tue"))
    async with call("b", gate=("skipped", None)) as current:
        assert (await book("tue")).id == 1
    assert current.receipt.operations.replayed == 1
    assert (await book("tue", patient="p2")).id == 2
    clock.advance(25 * 3600)
    assert (await book("tue")).id == 3
    assert len(set(clinic.sent)) == 3


async def test_a_call_that_an_earlier_calls_unknown_held_up_is_not_healthy(clinic, kind):
    book, clinic.faults = clinic.tool(kind, scope="patient", reconcile=None), ["timeout"]
    await fails(TimeoutError, book("tue"))
    async with call("b", gate=("unknown", "not_observed")):
        await fails(cr.EffectUnknown, book("tue"))


async def test_closing_waits_for_a_request_whose_task_has_not_begun(clinic):
    book, clinic.faults = clinic.tool(reconcile=None), ["timeout"] * 10
    for number in range(10):
        async with call(str(number), gate=("fail", "unreconciled")):
            task = asyncio.create_task(book("tue"))
        await fails(TimeoutError, task)


async def test_a_request_that_is_sent_after_the_closing_deadline_leaves_no_pass(clinic, kind, location, clock):
    cr.configure(ledger=location, clock=clock, file="spans.jsonl", close_timeout=0.2)
    asked, answer = threading.Event(), threading.Event()

    def find(operation):
        asked.set()
        answer.wait()

    book = clinic.tool(kind, reconcile=find, scope="patient")
    await book("tue")
    clock.advance(11)
    async with cr.call("b") as current:
        task = asyncio.create_task(book("tue"))
        await asyncio.to_thread(asked.wait)
    answer.set()
    await task
    assert len(clinic.sent) == 2 and current.receipt.gates["tool_effect"][:2] == ("unknown", "not_observed")


async def test_an_unknown_never_expires(clinic, clock):
    book, clinic.faults = clinic.tool(scope="patient", reconcile=None), ["timeout"]
    await fails(TimeoutError, book("tue"))
    clock.advance(90 * 24 * 3600)
    await fails(cr.EffectUnknown, book("tue"))


async def test_a_reworded_request_settles_the_unknown_one_first(clinic, kind, clock):
    book, clinic.faults = clinic.tool(kind), ["timeout", "lost"]
    async with call():
        await fails(TimeoutError, book("tue"))
        assert (await fails(cr.AlreadyApplied, book("Tuesday"))).result.slot == "tue"
        await fails(TimeoutError, book("wed"))
        await fails(cr.EffectUnknown, book("Wednesday"))
        clock.advance(11)
        await book("Wednesday")
    assert clinic.slots == ["tue", "Wednesday"]


@pytest.mark.parametrize("again", ["tue", "Tuesday"])
@pytest.mark.parametrize("repeatable", [False, True])
async def test_cancellation_returns_at_once_and_the_attempt_runs_on(clinic, again, repeatable):
    book = clinic.tool("async", gate := threading.Event(), repeatable=repeatable)
    async with call():
        first = asyncio.create_task(book("tue"))
        await clinic.reached()
        first.cancel()
        await fails(asyncio.CancelledError, first)
        second = asyncio.create_task(book(again))
        gate.set()
        result = await second if again == "tue" else (await fails(cr.AlreadyApplied, second)).result
        assert (result.slot, clinic.slots, clinic.lookups) == ("tue", ["tue"], [])
        await book("wed")
    assert clinic.slots == ["tue", "wed"]


@pytest.mark.parametrize("turns", range(6))
async def test_cancellation_at_any_moment_leaves_one_booking(clinic, turns):
    book = clinic.tool()
    async with call():
        first = asyncio.create_task(book("tue"))
        for _ in range(turns):
            await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        await book("tue")
    assert clinic.slots == ["tue"]


async def test_an_attempt_that_is_really_cut_off_is_unknown(clinic):
    book = clinic.tool("async", threading.Event(), shield=False, reconcile=None)
    async with call(gate=("fail", "unreconciled")):
        first = asyncio.create_task(book("tue"))
        await clinic.reached()
        first.cancel()
        await asyncio.wait([first])
        await fails(cr.EffectUnknown, book("tue"))


async def test_closing_awaits_a_running_attempt(clinic):
    book = clinic.tool("async", gate := threading.Event())
    async with call():
        first = asyncio.create_task(book("tue"))
        await clinic.reached()
        first.cancel()
        asyncio.get_running_loop().call_later(0.02, gate.set)


@pytest.mark.parametrize(("fault", "confirmed"), [("timeout", 1), ("lost", 0)])
async def test_closing_reconciles_what_is_unresolved(clinic, kind, fault, confirmed):
    book, clinic.faults = clinic.tool(kind), [fault]
    async with call() as current:
        await fails(TimeoutError, book("tue"))
    assert current.receipt.operations.confirmed == confirmed


@pytest.mark.parametrize(
    ("reconciles", "gate"), [(True, ("pass", None)), (False, ("unknown", "no_destination_receipt"))]
)
async def test_without_receipt_a_result_is_replayed_but_is_only_the_tools_word(clinic, kind, reconciles, gate):
    book = clinic.tool(kind, receipt=None, reconcile=clinic.find if reconciles else None)
    async with call(gate=gate):
        assert await book("tue") is await book("tue")


async def test_a_tool_that_says_ok_and_did_nothing_is_contradicted():
    claim = cr.effect("crm", rejects=(), reconcile=lambda _: None, settle=1)(lambda: "ok")
    async with call(gate=("fail", "contradicted")):
        claim()


async def test_a_tool_that_returns_its_errors():
    answers = [{"error": "taken"}, {"error": "upstream timed out"}, {"id": 7}]

    @cr.effect("calendar", rejects=lambda result: result["error"] == "taken", receipt=lambda result: result.get("id"))
    def book():
        return answers.pop(0)

    async with call(gate=("unknown", "no_destination_receipt")):
        assert (book(), book()) == ({"error": "taken"}, {"error": "upstream timed out"})
        with pytest.raises(cr.EffectUnknown):
            book()


@pytest.mark.parametrize(
    ("rejects", "gate"), [(lambda result: result["error"] == "taken", ("pass", None)), ((), ("fail", "contradicted"))]
)
async def test_a_result_with_no_reference_claims_success_unless_the_tool_returns_its_errors(clock, rejects, gate):
    answers = [{"error": "upstream timed out"}, {"id": 7}]
    declare = cr.effect("calendar", rejects=rejects, receipt=lambda r: r.get("id"), reconcile=lambda _: None, settle=1)
    book = declare(lambda: answers.pop(0))
    async with call(gate=gate):
        book()
        clock.advance(2)
        assert book() == {"id": 7}


async def test_true_from_reconcile_stands_for_a_tool_that_returns_nothing():
    @cr.effect("crm", rejects=(), reconcile=lambda _: True)
    def note() -> None:
        raise TimeoutError

    async with call():
        with pytest.raises(TimeoutError):
            note()
        assert note() is None


async def test_with_no_call_and_no_scope_nothing_is_sent(clinic, kind):
    for book in (clinic.tool(kind), clinic.tool(kind, scope="note")):
        assert "scope=" in str(await fails(cr.EffectError, book("tue")))
    assert clinic.sent == []
