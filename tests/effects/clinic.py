"""A destination that applies every request it gets, and fails on cue."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

import otel_callreceipt as cr


class SlotTaken(Exception):
    pass


@dataclass
class Booking:
    id: int
    slot: str


class Clinic:
    def __init__(self, dedupes=False):
        self.bookings, self.sent, self.faults, self.lookups, self.dedupes = [], [], [], [], dedupes
        self.answers = {}

    def create(self, slot):
        self.sent.append(reference := cr.operation_id())
        fault = self.faults.pop(0) if self.faults else None
        if fault == "reject":
            raise SlotTaken
        if fault == "lost":
            raise TimeoutError
        if not (self.dedupes and reference in self.answers):
            self.answers[reference] = Booking(len(self.sent), slot)
            self.bookings.append((reference, self.answers[reference]))
        if fault == "timeout":
            raise TimeoutError
        return self.answers[reference]

    def get(self, reference):
        return next((booking for each, booking in self.bookings if each == reference), None)

    def find(self, operation):
        self.lookups.append(operation)
        return self.get(operation.id)

    def remove(self, slot):
        self.bookings = [item for item in self.bookings if item[1].slot != slot]
        return "cancelled"

    @property
    def slots(self):
        return [booking.slot for _, booking in self.bookings]

    def tool(self, kind="async", gate=None, **options):
        """`book`, as a coroutine function whichever kind the tool is. It commits, then waits for `gate`."""
        defaults = {"rejects": SlotTaken, "receipt": lambda b: b.id, "reconcile": self.find, "settle": 10}
        decorate = cr.effect("calendar", **defaults | options, dedupes=self.dedupes, name="book")

        def sync(slot, note="", patient="p1") -> Booking:
            booking = self.create(slot)
            if gate:
                gate.wait()
            return booking

        async def awaiting(slot, note="", patient="p1") -> Booking:
            booking = self.create(slot)
            while gate and not gate.is_set():
                await asyncio.sleep(0.001)
            return booking

        tool = decorate(sync if kind == "sync" else awaiting)
        return tool if inspect.iscoroutinefunction(tool) else lambda *a, **k: asyncio.to_thread(tool, *a, **k)

    async def reached(self, count=1):
        while len(self.sent) < count:
            await asyncio.sleep(0.001)


@asynccontextmanager
async def call(id="a", gate=("pass", None)):
    async with cr.call(id) as current:
        yield current
    assert current.receipt.gates["tool_effect"][:2] == gate


async def fails(error, request):
    with pytest.raises(error) as caught:
        await request
    return caught.value
