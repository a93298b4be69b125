"""A calendar in SQLite. Like most, it has no idempotency keys: every request that lands is a booking."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Booking:
    id: int
    slot: str


class Calendar:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.lose_reply_for: set[str] = set()  # patients whose next booking commits and then times out
        self._run("CREATE TABLE bookings (id INTEGER PRIMARY KEY, patient TEXT, slot TEXT, reference TEXT)")

    def _run(self, sql: str, *values: str) -> list[Any]:
        with closing(sqlite3.connect(self._path)) as connection, connection:
            return connection.execute(sql, values).fetchall()

    async def create(self, patient: str, slot: str, reference: str) -> Booking:
        sql = "INSERT INTO bookings (patient, slot, reference) VALUES (?, ?, ?) RETURNING id, slot"
        rows = await asyncio.to_thread(self._run, sql, patient, slot, reference)
        if patient in self.lose_reply_for:
            self.lose_reply_for.remove(patient)
            await asyncio.sleep(0.3)
            raise TimeoutError("the calendar did not answer")
        return Booking(*rows[0])

    def find(self, reference: str) -> Booking | None:
        rows = self._run("SELECT id, slot FROM bookings WHERE reference = ?", reference)
        return Booking(*rows[0]) if rows else None

    def count(self, patient: str) -> int:
        return len(self._run("SELECT id FROM bookings WHERE patient = ?", patient))
