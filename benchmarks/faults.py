"""Duplicated side effects under faults, against a real HTTP destination that applies every request it gets.

Each operation is one caller who wants one booking. Its first request meets the fault, and the agent asks again
until it has an answer or its patience ends. Exits 1 if @effect duplicates, loses or misreports anything.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks import fault_agents
from benchmarks.common import Worker, http_server, serve, show
from benchmarks.fault_agents import GIVEN, SETTLE, post
from tests.support import Postgres, free_port

FAULTS = ("timeout", "late", "lost", "500", "cancel", "kill", "reworded", "concurrent")
TIMEOUT, PATIENCE, BATCH = 0.5, 15, 50


class Destination:
    def __init__(self):
        self.lock, self.requests, self.bookings, self.references = threading.Lock(), Counter(), Counter(), {}

    def respond(self, path, body):
        request = json.loads(body)
        if path == "/find":
            with self.lock:
                return 200, json.dumps(self.references.get(request["reference"])).encode()
        if path == "/count":
            return 200, str(self.bookings[request["caller"]]).encode()
        caller = request["caller"]
        with self.lock:
            self.requests[caller] += 1
            fault = caller.split("/")[0] if self.requests[caller] == 1 else None
        time.sleep({"late": 1.2, "lost": SETTLE + 0.1, "concurrent": 0.1}.get(fault, 0))
        with self.lock:
            if time.time() > request["sent"] + SETTLE:
                return 504, b""
            self.bookings[caller] += 1
            booking = self.references[request["reference"]] = {"id": caller}
        time.sleep({"timeout": 1, "reworded": 1, "cancel": 0.3, "kill": 20}.get(fault, 0))
        return (500, b"") if fault == "500" else (200, json.dumps(booking).encode())


def work(variant, url, store, name):
    def send(caller, slot, reference):
        timeout = 30 if caller.startswith("kill") else TIMEOUT
        return post(f"{url}/book", timeout, caller=caller, slot=slot, reference=reference, sent=time.time())

    ask = getattr(fault_agents, variant)(send, lambda id: post(f"{url}/find", 10, reference=id), store, name)

    async def agent(caller):
        slot = "tue 10:00"
        if caller.startswith("cancel"):
            first = asyncio.ensure_future(ask(caller, slot))
            while not first.done() and not await asyncio.to_thread(post, f"{url}/count", 10, caller=caller):
                await asyncio.sleep(0.05)
            first.cancel()
            await asyncio.gather(first, return_exceptions=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while True:
                    with suppress(Exception):
                        return await ask(caller, slot) == {"id": caller}
                    slot = "Tuesday at ten" if caller.startswith("reworded") else slot
                    await asyncio.sleep(0.3)
        return False

    async def batch(callers):
        return await asyncio.gather(*map(agent, callers))

    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(5 * BATCH))
    serve(lambda callers: loop.run_until_complete(batch(callers)))


def measure(variant, label, store, each, folder):
    destination = Destination()
    with http_server(destination.respond) as url, ExitStack() as stack:

        def start(name):
            worker = Worker("faults", folder, variant, url, store, name)
            stack.callback(worker.kill)
            worker.ask([])
            return worker

        workers = [start(f"worker-{number}") for number in range(4)]
        for fault in FAULTS:
            callers, answered = [f"{fault}/{number}" for number in range(each)], {}
            size = BATCH // 5 if fault == "concurrent" else BATCH
            for batch in (callers[start : start + size] for start in range(0, each, size)):
                if fault == "kill":
                    workers[0].send(batch)
                    deadline = time.monotonic() + 15
                    while not all(destination.bookings[caller] for caller in batch) and time.monotonic() < deadline:
                        time.sleep(0.02)
                    workers[0].kill()
                    workers[0] = start("worker-0")
                askers, repeats = (workers, 5) if fault == "concurrent" else (workers[:1], 1)
                for worker in askers:
                    worker.send(batch * repeats)
                for worker in askers:
                    for caller, answer in zip(batch * repeats, worker.receive(), strict=True):
                        answered[caller] = answered.get(caller, True) and answer
            time.sleep(SETTLE if fault == "late" else 0)
            counts = [destination.bookings[caller] for caller in callers]
            row = {
                "variant": label,
                "fault": fault,
                "operations": each,
                "duplicates": sum(max(count - 1, 0) for count in counts),
                "unresolved": sum(not answer for answer in answered.values()),
                "false_done": sum(answered[caller] and not destination.bookings[caller] for caller in callers),
            }
            print(*row.values(), file=sys.stderr)
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000, help="for @effect, over both stores")
    parser.add_argument("--peers", nargs="*", default=["naive", "powertools", "dbos"])
    parser.add_argument("--peer-operations", type=int, default=20, help="for each fault")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(*options.worker)

    each = -(-options.operations // (2 * len(FAULTS)))
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres, ExitStack() as stack:
        rows = [*measure("callreceipt", "@effect, SQLite", f"{folder}/ledger.db", each, folder)]
        rows += measure("callreceipt", "@effect, PostgreSQL", postgres.new_database(), each, folder)
        failed = any(row["duplicates"] or row["unresolved"] or row["false_done"] for row in rows)
        for peer in options.peers:
            store = postgres.new_database()
            if peer == "powertools":
                command = ["redis-server", "--bind", "127.0.0.1", "--port", store := str(free_port()), "--save", ""]
                stack.callback(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).kill)
            rows += measure(peer, peer, store, options.peer_operations, folder)
    show(rows, options.json)
    for name in ("callreceipt", *options.peers):
        print(f"{name} was given {GIVEN[name]}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
