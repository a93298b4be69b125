"""A durable claim and settle beside one DBOS step, on the same store, in shuffled rounds of one run.

The DBOS figure is one more step inside a workflow that is already running, which is its cheapest durable unit.
The floor is a bare durable insert and a bare durable update, with no library.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import otel_callreceipt as cr
from benchmarks.common import Worker, launch_dbos, serve, show
from otel_callreceipt.effects.database import open_database
from tests.support import Postgres


def timed(function, count):
    times = []
    for number in range(count):
        start = time.perf_counter()
        function(number)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def timed_async(function, count):
    times = []
    for number in range(count):
        start = time.perf_counter()
        await function(number)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def median_ratio(ours, theirs):
    return round(statistics.median(a / b for a, b in zip(ours, theirs, strict=True)), 2)


def write(number: int) -> int:
    return number


async def write_async(number: int) -> int:
    return number


def work(variant, store):
    loop = asyncio.new_event_loop()
    if variant == "dbos":
        from dbos import DBOS

        step, step_async = DBOS.step()(write), DBOS.step()(write_async)

        @DBOS.workflow()
        def blocking(count):
            return timed(step, count)

        @DBOS.workflow()
        async def awaiting(count):
            return await timed_async(step_async, count)

        launch_dbos(store)
    elif variant == "floor":
        database = open_database(store)
        database.create(["CREATE TABLE floor (id TEXT PRIMARY KEY, state TEXT)"])

        def claim_and_settle(_):
            key = [os.urandom(16).hex()]
            database.change("INSERT INTO floor VALUES (?, 'running')", key)
            database.change("UPDATE floor SET state = 'done' WHERE id = ?", key)

        def blocking(count):
            return timed(claim_and_settle, count)

        async def awaiting(count):
            return blocking(count)

    else:
        cr.configure(ledger=store, file=os.devnull)
        step, step_async = (cr.effect("calendar", rejects=(), receipt=str)(each) for each in (write, write_async))

        def blocking(count):
            with cr.call(os.urandom(8).hex()):
                return timed(step, count)

        async def awaiting(count):
            async with cr.call(os.urandom(8).hex()):
                return await timed_async(step_async, count)

    serve(lambda job: blocking(job[1]) if job[0] == "sync" else loop.run_until_complete(awaiting(job[1])))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--operations", type=int, default=60, help="in each round")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(*options.worker)

    rows = []
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        for name, new in (
            ("SQLite", lambda who: f"sqlite:///{folder}/{who}.db"),
            ("PostgreSQL", lambda _: postgres.new_database()),
        ):
            workers = {who: Worker("ledger", folder, who, new(who)) for who in ("effect", "dbos", "floor")}
            for kind in ("sync", "async"):
                times = {who: [] for who in workers}
                for _ in range(options.rounds + 1):
                    for who in random.sample(list(workers), len(workers)):
                        times[who].append(workers[who].ask([kind, options.operations]) * 1e6)
                medians = {f"{who}_us": round(statistics.median(each[1:])) for who, each in times.items()}
                ratio, floor = (median_ratio(times[who][1:], times["dbos"][1:]) for who in ("effect", "floor"))
                rows.append({"store": name, "tool": kind, **medians, "ratio": ratio, "floor_ratio": floor})
            for worker in workers.values():
                worker.kill()
    return show(rows, options.json)


if __name__ == "__main__":
    main()
