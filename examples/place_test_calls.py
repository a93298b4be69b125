"""Places test calls and lists their ids for `callreceipt gate --calls`. Put your own agent in `converse`.

CALLRECEIPT_FILE=calls.jsonl python examples/place_test_calls.py call-ids.txt
"""

import asyncio
import sys
import uuid
from pathlib import Path

import otel_callreceipt as cr

SLOTS = ["mon-09", "tue-10", "wed-14"]
calendar: set[str] = set()


async def converse(call_id: str, slot: str) -> None:
    async with cr.call(call_id, workflow="booking", tags={"slot": slot}) as call:
        call.connected(answered_by="human")
        with call.user_speech():
            await asyncio.sleep(0.3)
        calendar.add(slot)
        call.expect("booked", verify=lambda: slot in calendar)
        with call.playback():
            await asyncio.sleep(0.3)


async def main(manifest: Path) -> None:
    cr.configure()
    calls = {str(uuid.uuid4()): slot for slot in SLOTS}
    manifest.write_text("\n".join(calls) + "\n")  # first, so that a call that never starts is missed
    await asyncio.gather(*(converse(call_id, slot) for call_id, slot in calls.items()))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
