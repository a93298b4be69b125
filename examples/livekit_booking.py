"""A booking agent on LiveKit Agents, in which every call gets a receipt.

    pip install ".[livekit]"
    LIVEKIT_URL=... LIVEKIT_API_KEY=... LIVEKIT_API_SECRET=... python examples/livekit_booking.py dev

The speech and language models are LiveKit's hosted ones.
"""

from livekit.agents import Agent, AgentServer, AgentSession, JobContext, ToolError, cli, function_tool

import otel_callreceipt as cr
from otel_callreceipt.integrations.livekit import attach

INSTRUCTIONS = "You book visits at a clinic, by phone. Offer the free slots, and book the one the caller picks."
calendar = dict.fromkeys(["Tuesday 10:00", "Wednesday 14:00"])  # stands for your own system: slot -> booking id


class SlotTaken(ToolError):
    pass


def find_booking(operation: cr.Operation):
    return {"id": operation.id} if operation.id in calendar.values() else None


class Receptionist(Agent):
    @function_tool
    async def free_slots(self) -> list[str]:
        """List the slots that are free."""
        return [slot for slot, booking in calendar.items() if booking is None]

    @function_tool
    @cr.effect("calendar", rejects=SlotTaken, receipt=lambda result: result["id"], reconcile=find_booking, settle=5)
    async def book(self, slot: str) -> dict[str, str]:
        """Book a visit.

        Args:
            slot: One of the free slots, exactly as listed.
        """
        if calendar.get(slot, "no such slot") is not None:
            raise SlotTaken("That slot is not free.")
        calendar[slot] = booking = cr.operation_id()
        cr.current_call().expect("booked", verify=lambda: calendar[slot] == booking)
        return {"id": booking}


async def take_call(session, call_id, **room):
    call = attach(session, call_id, workflow="booking")
    call.no_outcome()  # a caller may only ask; a booking overrides this
    await session.start(Receptionist(instructions=INSTRUCTIONS), record=False, **room)
    return call


def set_up(process):
    cr.configure(file="calls.jsonl")


async def entrypoint(job: JobContext):
    session = AgentSession(stt="deepgram/nova-3", llm="openai/gpt-4.1-mini", tts="cartesia/sonic-3")
    await take_call(session, job.job.id, room=job.room)


if __name__ == "__main__":
    server = AgentServer(setup_fnc=set_up, host="127.0.0.1")
    server.rtc_session(entrypoint)
    cli.run_app(server)
