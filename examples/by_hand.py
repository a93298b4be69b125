"""One call, instrumented by hand: `python examples/by_hand.py`. Speech is a wait of its length."""

import asyncio

import otel_callreceipt as cr

bookings: dict[str, dict[str, str]] = {}  # stands in for a calendar's API, by our reference


class SlotTaken(Exception):
    pass


@cr.tool
async def free_slots(day: str) -> list[str]:
    return [f"{day}-10", f"{day}-14"]


@cr.effect(
    "calendar",
    rejects=SlotTaken,
    receipt=lambda booking: booking["id"],
    reconcile=lambda operation: bookings.get(operation.id),
    settle=5,
)
async def book(patient: str, slot: str) -> dict[str, str]:
    if any(booking["slot"] == slot for booking in bookings.values()):
        raise SlotTaken
    booking = bookings[cr.operation_id()] = {"id": f"b{len(bookings) + 1}", "patient": patient, "slot": slot}
    return booking


async def take_call(call_id: str, patient: str) -> cr.Receipt | None:
    async with cr.call(call_id, workflow="booking") as call:
        call.connected(answered_by="human")
        with call.user_speech():
            await asyncio.sleep(0.5)
        with call.turn():
            slots = await free_slots("tue")
            await book(patient, slots[0])
            await book(patient, slots[0])  # a model that asks again gets the first booking back
            call.expect("booked", verify=lambda: [b["patient"] for b in bookings.values()] == [patient])
            with call.playback():
                await asyncio.sleep(0.5)
    return call.receipt


if __name__ == "__main__":
    cr.configure(ledger=":memory:", file="calls.jsonl")
    print(asyncio.run(take_call("example-call", "patient-1")))
