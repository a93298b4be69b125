"""Requests, faults, cancellations, restarts and the clock, in any order, against a model destination."""

import asyncio
import contextvars
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import otel_callreceipt as cr
from otel_callreceipt import runtime
from otel_callreceipt.effects.attempt import Attempt
from otel_callreceipt.testing import FakeClock

SETTLE = 10
SLOTS = st.sampled_from(["tue", "wed"])
FAULTS = st.sampled_from(["none", "none", "rejected", "lost", "timeout", "late", "no_reference"])
seen = Counter()


class Refused(Exception):
    pass


class Effects(RuleBasedStateMachine):
    true_settle = SETTLE  # what the tool declares; the destination takes up to SETTLE

    @initialize(
        dedupes=st.booleans(),
        shield=st.booleans(),
        reconciles=st.sampled_from([True, True, False]),
        scoped=st.booleans(),
    )
    def set_up(self, dedupes, shield, reconciles, scoped):
        self.folder = tempfile.TemporaryDirectory()
        self.loop, self.clock = asyncio.new_event_loop(), FakeClock()
        self.dedupes, self.scoped, self.crashed = dedupes, scoped, False
        self.bookings = []  # (reference, slot)
        self.keys = set()
        self.unreferenced, self.muddled = set(), set()  # answered "ok" with no reference; and then sent again
        self.in_flight = []  # (when it lands, reference, slot)
        self.held = []  # (the caller's task, the event that lets the tool return, slot)
        self.lookup_broken = False
        self.calls = 0

        @cr.effect(
            "calendar", rejects=Refused, receipt=lambda result: result["id"], settle=self.true_settle, dedupes=dedupes,
            reconcile=self.find if reconciles else None, shield=shield, scope=(lambda: "ann") if scoped else None,
        )  # fmt: skip
        async def book(slot) -> dict:
            fault, entered, release = plan.get()
            reference = cr.operation_id()
            self.muddled |= self.unreferenced & {reference}
            if fault == "late":
                self.in_flight.append((self.clock.monotonic() + SETTLE - 0.5, reference, slot))
            elif fault not in ("rejected", "lost"):
                self.commit(reference, slot)
            entered.set()
            await release.wait()
            if fault == "rejected":
                raise Refused
            if fault in ("lost", "timeout", "late"):
                raise TimeoutError
            if fault == "no_reference":
                self.unreferenced.add(reference)
            return {"id": None if fault == "no_reference" else reference, "slot": slot}

        @cr.effect("calendar", rejects=(), receipt=str, repeatable=True, scope=(lambda: "ann") if scoped else None)
        async def cancel(slot):
            self.bookings = [booking for booking in self.bookings if booking[1] != slot]
            return "cancelled"

        self.book, self.cancel = book, cancel
        self.start_process()

    def start_process(self):
        ledger = cr.Ledger(Path(self.folder.name, "ledger.db"), wait=0, clock=self.clock)
        ledger.store.database.change("PRAGMA synchronous=OFF")
        cr.configure(ledger=ledger, file=Path(self.folder.name, "spans.jsonl"), close_timeout=60)
        self.start_call()

    def start_call(self):
        self.context = contextvars.Context()
        self.call = self.context.run(lambda: cr.call(f"call-{self.calls}").activate())
        self.call.home = self.loop

    def commit(self, reference, slot):
        if not (self.dedupes and reference in self.keys):
            self.keys.add(reference)
            self.bookings.append((reference, slot))

    async def find(self, operation):
        if self.lookup_broken:
            raise ConnectionError
        return next(({"id": r, "slot": slot} for r, slot in self.bookings if r == operation.id), None)

    def run(self, awaitable):
        return self.loop.run_until_complete(awaitable)

    def check(self, task):
        """What a caller is told is done must be in place at that moment."""
        error = task.exception()
        seen[type(error).__name__] += 1
        if error is None and task.result()["id"]:
            assert (task.result()["id"], task.result()["slot"]) in self.bookings, "a false done"
        elif isinstance(error, cr.AlreadyApplied):
            assert error.operation_id in self.keys, "a false done"
        else:
            assert error is None or isinstance(error, Refused | TimeoutError | cr.EffectUnknown), error

    @rule(slot=SLOTS, fault=FAULTS, hold=st.booleans())
    def request(self, slot, fault, hold):
        entered, release, context = asyncio.Event(), asyncio.Event(), self.context.copy()
        context.run(plan.set, (fault, entered, release))
        task = self.loop.create_task(self.book(slot), context=context)
        task.add_done_callback(lambda _: entered.set())
        self.run(entered.wait())
        self.held.append((task, release, slot))
        if task.done() or not hold:
            self.finish(len(self.held) - 1)

    def finish(self, index):
        task, release, _ = self.held.pop(index)
        release.set()
        self.run(asyncio.wait([task]))
        self.drain()
        if not task.cancelled():
            self.check(task)

    def drain(self):
        """Let attempts that were released or cut off reach the ledger."""
        for _ in range(2):
            for _ in range(5):
                self.run(asyncio.sleep(0))
            assert runtime.current().ledger.catch_up()

    @precondition(lambda self: self.held)
    @rule()
    def attempt_returns(self):
        self.finish(0)

    @precondition(lambda self: self.held)
    @rule()
    def barge_in(self):
        seen["cancelled"] += self.held[-1][0].cancel()
        self.drain()

    @precondition(lambda self: not self.held and not self.in_flight)
    @rule(slot=SLOTS)
    def cancel_booking(self, slot):
        self.run(self.loop.create_task(self.cancel(slot), context=self.context.copy()))

    @rule(seconds=st.sampled_from([1, 5, 9, 11, 25]))
    def time_passes(self, seconds):
        self.clock.advance(seconds)
        self.land()
        runtime.current().ledger.run(runtime.current().ledger._keep_up)

    def land(self):
        for item in [item for item in self.in_flight if item[0] <= self.clock.monotonic()]:
            self.in_flight.remove(item)
            self.commit(*item[1:])

    @rule(broken=st.booleans())
    def lookups_break(self, broken):
        self.lookup_broken = broken

    @rule()
    def crash(self):
        """Nothing more of this process reaches the ledger."""
        seen["crashed"] += bool(self.held)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Attempt, "end", lambda *args, **kwargs: None)
            patch.setattr(runtime.current().ledger, "defer", lambda job: None)
            while self.held:
                task, release, _ = self.held.pop()
                release.set()
                task.cancel()
                self.run(asyncio.gather(task, return_exceptions=True))
            self.drain()
        runtime.current().ledger.leases.clear()
        runtime.current().ledger.close()
        runtime.current().ledger = None
        self.clock.advance(0.001)
        self.start_process()

    @precondition(lambda self: self.scoped and not self.held)
    @rule()
    def caller_rings_back(self):
        self.hang_up()
        self.calls += 1
        self.start_call()

    def hang_up(self):
        # Closing would sleep on the fake clock, and wait in real time for a dead owner's lease.
        self.time_passes(25)
        self.call._begin_closing("completed", None, None)
        gate = self.run(self.call.closed()).gates["tool_effect"]
        seen[gate.reason or gate.status] += 1
        unsettled = {entry.call == self.call.id for entry in runtime.current().ledger.entries()}
        if gate.reason == "not_observed":
            assert False in unsettled, "no earlier call left anything unknown"
        elif gate.reason == "contradicted":  # said ok, left in doubt by a resend, and gone: events cannot say why
            assert self.dedupes and self.muddled - {reference for reference, _ in self.bookings}
        else:
            assert gate.reason in (None, "unreconciled", "no_destination_receipt"), "correct use failed the gate"
        assert gate.status != "pass" or True not in unsettled

    @invariant()
    def no_duplicate(self):
        assert max(Counter(slot for _, slot in self.bookings).values(), default=0) <= 1, "a duplicate"

    def teardown(self):
        try:
            while self.held:
                self.finish(0)
            self.hang_up()
            self.no_duplicate()
        finally:
            cr.shutdown()
            self.loop.close()
            self.folder.cleanup()


plan = contextvars.ContextVar("plan")


def test_no_duplicate_and_no_false_done():
    run_state_machine_as_test(Effects, settings=settings(phases=["generate"], max_examples=200, stateful_step_count=30))
    assert seen.keys() >= {"NoneType", "EffectUnknown", "AlreadyApplied", "Refused", "pass", "unreconciled"}
    assert seen["cancelled"] and seen["crashed"]


@pytest.mark.parametrize(
    ("dedupes", "steps"),
    [
        (False, "request tue no_reference; cancel_booking tue"),
        (False, "request tue no_reference; cancel_booking tue; wait; request tue none"),
        (True, "request tue no_reference; cancel_booking tue; wait; request wed none; request tue none"),
        (True, "hold tue lost; hold wed lost; crash; caller_rings_back; request wed lost; request tue none"),
    ],
)
def test_rare_orders_that_must_not_fail_the_gate(dedupes, steps):
    machine = Effects()
    machine.set_up(dedupes=dedupes, shield=True, reconciles=True, scoped=True)
    machine.wait = lambda: machine.time_passes(25)
    machine.hold, machine.request = (partial(machine.request, hold=hold) for hold in (True, False))
    for name, *arguments in map(str.split, steps.split(";")):
        getattr(machine, name)(*arguments)
    machine.teardown()


def test_the_machine_finds_the_duplicate_when_settle_is_declared_too_short():
    class Hasty(Effects):
        true_settle = 0

    machine = Hasty()
    machine.set_up(dedupes=False, shield=True, reconciles=True, scoped=False)
    machine.request("tue", "late", hold=False)
    machine.request("tue", "none", hold=False)
    with pytest.raises(AssertionError, match="a duplicate"):
        machine.teardown()
