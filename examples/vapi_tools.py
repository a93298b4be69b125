"""Tool endpoints for a Vapi assistant, safe to run on any number of replicas.

    export CALLRECEIPT_LEDGER=postgresql://...  CALLRECEIPT_VAPI_SECRET=...
    uvicorn examples.vapi_tools:app

Give `free_slots` and `book_slot` the server URL https://YOUR-HOST/tools. A SQLite file stands in for the calendar.
"""

import os
import sqlite3
from contextlib import asynccontextmanager, closing

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import otel_callreceipt as cr
from otel_callreceipt.integrations import vapi

SLOTS = ("tue-10", "tue-11", "wed-09")


def calendar(sql: str, *values: str) -> list[tuple]:
    with closing(sqlite3.connect(os.environ.get("CALENDAR", "calendar.sqlite3"))) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS bookings (slot TEXT UNIQUE, patient TEXT, operation TEXT)")
        return database.execute(sql, values).fetchall()


class SlotNotFree(Exception):
    """Nothing was booked."""


@cr.tool
def free_slots() -> list[str]:
    taken = {slot for (slot,) in calendar("SELECT slot FROM bookings")}
    return [slot for slot in SLOTS if slot not in taken]


def find_booking(operation: cr.Operation) -> dict | None:
    found = calendar("SELECT rowid, slot FROM bookings WHERE operation = ?", operation.id)
    return {"booking": found[0][0], "slot": found[0][1]} if found else None


@cr.effect("calendar", rejects=SlotNotFree, receipt=lambda made: made["booking"], reconcile=find_booking, settle=5)
def book_slot(slot: str, patient: str) -> dict:
    insert = "INSERT OR IGNORE INTO bookings VALUES (?, ?, ?) RETURNING rowid"
    made = calendar(insert, slot, patient, cr.operation_id()) if slot in SLOTS else []
    if not made:
        raise SlotNotFree
    cr.current_call().expect("booked", later=True)
    return {"booking": made[0][0], "slot": slot}


async def tools(request):
    body = await request.body()
    try:
        vapi.verify(request.headers, body, os.environ["CALLRECEIPT_VAPI_SECRET"])
    except vapi.SignatureError:
        return JSONResponse({}, 401)
    return JSONResponse(await vapi.answer(body, {"free_slots": free_slots, "book_slot": book_slot}))


def crm_synced(call_id: str, found: bool) -> None:
    """Run this wherever you learn, minutes later, whether the CRM shows the booking."""
    with cr.join(call_id) as call:
        call.record("outcome.verified" if found else "outcome.refuted", name="booked")


@asynccontextmanager
async def lifespan(app):
    cr.configure()
    yield
    cr.shutdown()


app = Starlette(routes=[Route("/tools", tools, methods=["POST"])], lifespan=lifespan)
