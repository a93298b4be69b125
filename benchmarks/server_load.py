"""One replica under a steady rate of signed webhooks, while it judges their calls and exports them over OTLP.

Requests leave on a fixed schedule whether or not earlier ones were answered, and each is timed from when it was
due, so a stall counts against every request that it delays. The sender, the OTLP sink and any PostgreSQL share the
machine with the replica.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.backends.programs import eventually
from tests.providers.payloads import mixed_call, signed
from tests.server.replica import SECRETS, Replica
from tests.support import Postgres

CONNECTIONS = 200  # as a load balancer would keep


class Sink(BaseHTTPRequestHandler):
    receipts = 0

    def do_POST(self):
        Sink.receipts += self.rfile.read(int(self.headers["Content-Length"])).count(b"call_receipt")
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *details):
        pass


def processes(replica):
    """The replica's own process first, then its worker."""
    process = psutil.Process(replica.process.pid)
    return [process, *process.children()]


def cpu_seconds(replica):
    return sum(sum(process.cpu_times()[:2]) for process in processes(replica))


def requests(count, url):
    """Whole calls, 200 at a time, as raw HTTP. Final reports are padded to 30 kB, and the others to 3 kB."""
    chance, calls, active, raw = random.Random(1), 0, [], []
    while active or len(raw) < count:
        while len(active) < 200 and len(raw) + sum(map(len, active)) < count:
            active.append(mixed_call(calls, chance))
            calls += 1
        call = chance.choice(active)
        provider, payload = call.pop(0)
        active = [each for each in active if each]
        if provider != "twilio":
            payload = payload | {"unread": [{"word": "word", "start": 1.25, "end": 1.5}] * (70 if call else 700)}
        body, headers = signed(provider, payload, SECRETS[provider], f"{url}/webhooks/{provider}")
        headers |= {"Host": url.removeprefix("http://"), "Content-Length": len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        raw.append(f"POST /webhooks/{provider} HTTP/1.1\r\n{head}\r\n".encode() + body)
    return raw, calls


async def load(raw, rate, replica):
    idle, answers, memory, family = asyncio.Queue(), [], [], processes(replica)
    for _ in range(CONNECTIONS):
        idle.put_nowait(await asyncio.open_connection("127.0.0.1", replica.port))

    async def send(request, due):
        reader, writer = await idle.get()
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        answers.append((time.perf_counter() - due, int(head.split()[1])))
        idle.put_nowait((reader, writer))

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for number, request in enumerate(raw):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            group.create_task(send(request, start + number / rate))
            if number % rate == 0:
                memory.append(round(sum(process.memory_info().rss for process in family) / 2**20, 1))
    while not idle.empty():
        idle.get_nowait()[1].close()
    return answers, memory, time.perf_counter() - start


def measure(rate, seconds, postgres):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sink = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Sink))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        stack.callback(sink.shutdown)
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink.server_port}"}
        if postgres:
            variables["CALLRECEIPT_LEDGER"] = stack.enter_context(Postgres()).new_database()
        replica = stack.enter_context(Replica(folder, **variables))
        raw, calls = requests(rate * seconds, replica.url)
        time.sleep(2)  # for the worker to start
        idle_cpu = cpu_seconds(replica)
        answers, memory, took = asyncio.run(load(raw, rate, replica))
        ended = time.perf_counter()
        eventually(lambda: not any(replica.backlog().values()), 600)
        drained, cpu = time.perf_counter() - ended, cpu_seconds(replica) - idle_cpu
        stored = sum(file.stat().st_size for file in folder.glob("*.server.sqlite3"))
    times = sorted(round(each * 1000, 1) for each, _ in answers)
    return {
        "store": "PostgreSQL" if postgres else "SQLite",
        "webhooks": len(answers),
        "per_second": round(len(answers) / took, 1),
        "not_200": sum(status != 200 for _, status in answers),
        "p50_ms": times[len(times) // 2],
        "p99_ms": times[len(times) * 99 // 100],
        "max_ms": times[-1],
        "rss_mib_by_quarter": [memory[(len(memory) - 1) * part // 4] for part in range(5)],
        "calls": calls,
        "receipts_exported": Sink.receipts,
        "drained_after_s": round(drained, 1),
        "cpu_ms_per_call": round(cpu * 1000 / calls, 2),
        "stored_bytes_per_call": stored // calls or None,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=500, help="webhooks a second")
    parser.add_argument("--seconds", type=int, default=60, help="at most 240, as signatures are made beforehand")
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = measure(options.rate, options.seconds, options.postgres)
    print(json.dumps(figures) if options.json else "\n".join(f"{name:24}{value}" for name, value in figures.items()))
