"""How late a 20 ms audio tick sends its frames while spans are recorded and exported over OTLP/HTTP.

A task on the same loop uses a tool at random moments, in every variant. Lateness is measured after the tick's
three socket sends, since each gives a background thread another chance to take the interpreter.
"""

import argparse
import asyncio
import gc
import os
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.common import Worker, http_server, serve, show, span_names
from benchmarks.tool import set_up

VARIANTS = ("uninstrumented", "callreceipt", "plain_span")


def work(variant, url):
    if variant == "callreceipt":  # from the environment, as in production
        import otel_callreceipt as cr

        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = url
        cr.configure(ledger=":memory:")
        decorator, context, flush = cr.tool, lambda: cr.call(os.urandom(8).hex()), lambda: time.sleep(0.6)
    else:
        decorator, context, flush = set_up(variant, url) if variant == "plain_span" else (lambda f: f, nullcontext, int)
    near, far = socket.socketpair()

    @decorator
    async def free_slots():
        pass

    async def load(rate, used):
        start = time.monotonic()
        while True:
            while len(used) < (time.monotonic() - start) * rate:
                used.append(await free_slots())
            await asyncio.sleep(random.uniform(0.001, 0.004))

    async def one_round(ticks, rate):
        late, used = [], []
        async with context():
            task, start = asyncio.create_task(load(rate, used)), time.monotonic()
            for number in range(1, ticks + 1):
                await asyncio.sleep(start + number * 0.02 - time.monotonic())
                for _ in range(3):
                    near.send(bytes(160))
                late.append((time.monotonic() - start - number * 0.02) * 1000)
                far.recv(480)
            task.cancel()
        flush()
        return late, len(used)

    gc.freeze()
    serve(lambda job: asyncio.run(one_round(*job)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ticks", type=int, default=200, help="in each round")
    parser.add_argument("--rate", type=int, default=2000, help="spans a second")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(*options.worker)

    bodies, late, used = [], {name: [] for name in VARIANTS}, Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        http_server(lambda *request: bodies.append(request) or (200, b"")) as url,
    ):
        workers = {name: Worker("tick", folder, name, f"{url}/{name}") for name in VARIANTS}
        for worker in workers.values():
            worker.ask([1, 0])
        for _ in range(options.rounds):
            for name in random.sample(VARIANTS, len(VARIANTS)):
                values, count = workers[name].ask([options.ticks, options.rate])
                late[name] += values
                used[name] += count
        for worker in workers.values():
            worker.kill()
    rows = [
        {
            "variant": name,
            "p50_ms": round(statistics.median(values), 2),
            "p99_ms": round(statistics.quantiles(values, n=100)[98], 2),
            "max_ms": round(max(values), 2),
            "uses": used[name],
            "delivered": sum(
                "free_slots" in span for path, body in bodies if name in path for span in span_names(body)
            ),
        }
        for name, values in late.items()
    ]
    return show(rows, options.json)


if __name__ == "__main__":
    main()
