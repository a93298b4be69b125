"""The demo's agent and its callers. Speech is a wait of its length; everything else is real."""

import asyncio
from dataclasses import dataclass

from .. import runtime
from ..core.errors import ConfigError
from ..core.receipt import Receipt
from ..effects.decorator import effect, operation_id
from ..tracing.call import Call
from ..tracing.tool import tool
from .calendar import Booking, Calendar


@dataclass(frozen=True)
class Scenario:
    name: str
    patient: str
    thinks_for: float = 0.3  # seconds before the first reply
    notices_after: float = 0.1  # seconds of being talked over before it stops
    reply_is_lost: bool = False
    books_for: str | None = None  # the account that the agent mishears


SCENARIOS = (
    Scenario("all-well", "patient-1"),
    Scenario("slow-reply", "patient-2", thinks_for=1.9),
    Scenario("talks-over", "patient-3", notices_after=0.8),
    Scenario("timed-out", "patient-4", reply_is_lost=True),
    Scenario("wrong-account", "patient-5", books_for="patient-50"),
)


class Agent:
    def __init__(self, calendar: Calendar, scenario: Scenario) -> None:
        self.calendar, self.scenario = calendar, scenario
        if scenario.reply_is_lost:
            calendar.lose_reply_for.add(scenario.patient)

    @tool
    async def free_slots(self) -> list[str]:
        await asyncio.sleep(0.05)
        return ["tue-10", "wed-14"]

    @effect(
        "calendar",
        rejects=(),
        receipt=lambda booking: booking.id,
        reconcile=lambda operation: operation.instance.calendar.find(operation.id),
        settle=1,
    )
    async def book(self, patient: str, slot: str) -> Booking:
        return await self.calendar.create(patient, slot, reference=operation_id())

    async def take_call(self) -> Receipt:
        scenario = self.scenario
        async with runtime.call(scenario.name, workflow="booking", tags={"scenario": scenario.name}) as call:
            call.connected(answered_by="human")
            with call.user_speech():  # "I'd like an appointment."
                await asyncio.sleep(0.6)
            with call.turn():
                slots = await self.free_slots()
                await asyncio.sleep(scenario.thinks_for)
                offer = asyncio.create_task(_say(call, 5))  # "I have Tuesday at ten, Wednesday at..."
            await asyncio.sleep(0.5)
            with call.user_speech():  # "Tuesday is fine."
                await asyncio.sleep(scenario.notices_after)
                call.interrupted()
                offer.cancel()
                await asyncio.sleep(1 - scenario.notices_after)
            with call.turn():
                await self._book(scenario.books_for or scenario.patient, slots[0])
                call.expect("booked", verify=lambda: self.calendar.count(scenario.patient) == 1, within=0.5)
                await asyncio.sleep(0.2)
                await _say(call, 0.6)  # "You're booked for Tuesday."
        if call.receipt is None:
            raise ConfigError("the demo has no receipts to show while OTEL_SDK_DISABLED is set")
        return call.receipt

    async def _book(self, patient: str, slot: str) -> Booking:
        try:
            return await self.book(patient, slot)
        except TimeoutError:  # as a model would, it simply asks again
            return await self.book(patient, slot)


async def _say(call: Call, seconds: float) -> None:
    with call.playback():
        await asyncio.sleep(seconds)
