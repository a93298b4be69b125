"""A destination that dedupes answers from memory, and an undone effect must not be reported from anyone's."""

import asyncio
import threading

import pytest

import otel_callreceipt as cr
from otel_callreceipt import runtime
from tests.effects.clinic import Clinic, SlotTaken, call, fails

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def clinic():
    (clinic := Clinic(dedupes=True)).faults = ["timeout"]
    return clinic


def cancel(clinic, slot, **options):
    cr.effect("calendar", rejects=(), receipt=str, repeatable=True, **options)(clinic.remove)(slot)


async def test_with_dedupes_an_unknown_is_resent_and_a_rejection_settles_only_itself(clinic, kind):
    book, clinic.faults = clinic.tool(kind, reconcile=None), ["timeout", "reject"]
    async with call():
        await fails(TimeoutError, book("tue"))
        await fails(SlotTaken, book("tue"))
        await fails(cr.EffectUnknown, book("wed"))
        await book("tue")
    assert len(set(clinic.sent)) == 1 and clinic.slots == ["tue"]


@pytest.mark.parametrize("proved_absent_first", [False, True])
async def test_a_remembered_answer_for_a_cancelled_booking_is_not_reported_done(
    clinic, kind, clock, proved_absent_first
):
    book = clinic.tool(kind)
    async with call():
        await fails(TimeoutError, book("tue"))
        cr.effect("calendar", rejects=(), receipt=str)(clinic.remove)("tue")
        clock.advance(11)
        if proved_absent_first:
            await book("wed")
        else:
            error = await fails(cr.AlreadyApplied, book("tue"))
            assert len(clinic.sent) == 2 and error.sent
            assert "undone" in str(error) and "nothing was sent" not in str(error)
            clock.advance(11)
        await book("tue")
    assert clinic.slots.count("tue") == 1


async def test_a_stale_resend_whose_caller_was_cancelled_still_holds_up_a_reworded_request(clinic):
    book = clinic.tool("async", gate := threading.Event())
    async with call() as current:
        await fails(TimeoutError, book("tue"))
        cr.effect("calendar", rejects=(), receipt=str)(clinic.remove)("mon")
        resend = asyncio.create_task(book("tue"))
        await clinic.reached(2)
        resend.cancel()
        await fails(asyncio.CancelledError, resend)
        gate.set()
        while current.effects.requests:
            await asyncio.sleep(0.001)
        assert not (await fails(cr.AlreadyApplied, book("Tuesday"))).sent
    assert clinic.slots == ["tue"]


async def test_a_resend_with_other_arguments_is_not_told_that_they_were_applied(clinic, kind):
    book = clinic.tool(kind, key=["patient"])
    async with call():
        await fails(TimeoutError, book("tue"))
        error = await fails(cr.AlreadyApplied, book("wed"))
        assert (error.sent, error.result.slot) == (True, "tue")
        await fails(cr.AlreadyApplied, book("wed"))
    assert clinic.slots == ["tue"] and len(clinic.sent) == 2


async def test_a_repeat_that_waits_for_a_stale_resend_checks_its_answer_too(clinic):
    book = clinic.tool("async", gate := threading.Event())
    async with call():
        await fails(TimeoutError, book("tue"))
        cancel(clinic, "tue")
        resend = asyncio.create_task(book("tue"))
        await clinic.reached(2)
        resend.cancel()
        asyncio.get_running_loop().call_later(0.05, gate.set)
        await fails(cr.AlreadyApplied, book("tue"))
    assert clinic.slots == []


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_resend_in_a_later_call_sees_a_cancellation_that_has_no_scope(clinic, kind, cancelled):
    book = clinic.tool(kind, scope="patient", reconcile=None)
    async with call("a", gate=("fail", "unreconciled")):
        await fails(TimeoutError, book("tue"))
    async with call("b"):
        if cancelled:
            cancel(clinic, "tue")
            assert (await fails(cr.AlreadyApplied, book("tue"))).sent
        else:
            assert (await book("tue")).slot == "tue"


@pytest.mark.parametrize("how", ["by staff", "by an entry that has expired"])
async def test_a_late_resend_is_checked_against_a_cancellation_that_the_ledger_does_not_hold(clinic, clock, how):
    book, ledger = clinic.tool(scope="patient"), runtime.current().ledger
    await fails(TimeoutError, book("tue"))
    if how == "by staff":
        clinic.remove("tue")
        cr.call("later").activate()
    else:
        cancel(clinic, "tue", scope=lambda: "p1")
        clock.advance(25 * 3600)
        assert ledger.run(lambda: ledger.store.expire(ledger.now() - ledger.retention))
    await fails(cr.AlreadyApplied, book("tue"))


async def test_address_a_is_not_reported_set_when_b_overtook_it():
    clinic, overtaken = Clinic(dedupes=True), asyncio.Event()

    @cr.effect("crm", rejects=(), receipt=str, dedupes=True, repeatable=True)
    async def move(address):
        answer = clinic.create(address)
        if len(clinic.sent) == 1:
            await overtaken.wait()
            raise TimeoutError
        return answer

    async with call():
        first = asyncio.create_task(move("A"))
        await clinic.reached()
        await move("B")
        overtaken.set()
        await fails(TimeoutError, first)
        await fails(cr.AlreadyApplied, move("A"))
        await move("A")
    assert clinic.slots[-1] == "A"
