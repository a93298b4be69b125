"""Many calls, a thousand at a time, with the backend going down and coming back.

Exits 1 unless every receipt arrived or was counted as dropped, and the local file has them all.
"""

import argparse
import asyncio
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.common import Worker, http_server, serve, show, span_names


def work(url):
    import psutil

    import otel_callreceipt as cr
    from tests.tracing.agents import converse

    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = url
    cr.configure(ledger="ledger.db", file="spans.jsonl", policy=cr.Policy(max_silence_ms=600_000))
    recorder = cr.runtime.current().hub.recorder

    @cr.tool
    async def free_slots():
        await asyncio.sleep(0)

    @cr.effect("calendar", rejects=(), receipt=str)
    async def book(slot) -> str:
        return slot

    async def exists():
        return True

    async def line(count):
        healthy = 0
        for _ in range(count):
            async with cr.call(os.urandom(8).hex(), workflow="booking") as call:
                converse(call)
                await free_slots()
                await book("tue")
                call.expect("booked", verify=exists)
            healthy += call.receipt.healthy
        return healthy

    async def stage(count, lines):
        return sum(await asyncio.gather(*(line(count // lines) for _ in range(lines))))

    def handle(job):
        if job is None:
            cr.shutdown(60)
        healthy = asyncio.run(stage(*job)) if job else 0
        return (
            healthy,
            psutil.Process().memory_info().rss >> 20,
            [outlet.dropped_receipts for outlet in recorder.outlets],
        )

    serve(handle)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--at-once", type=int, default=1000)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker)

    arrived, up, rows = [], True, []

    def respond(path, body):
        if not up:
            return 503, b""
        arrived.append(span_names(body).count("call_receipt"))
        return 200, b""

    with tempfile.TemporaryDirectory() as folder, http_server(respond) as url:
        worker, each = Worker("load", folder, url), options.calls // 10 // options.at_once * options.at_once
        for stage in range(1, 11):
            up, start = stage not in (4, 5, 6), time.monotonic()
            healthy, memory, (_, dropped) = worker.ask([each, options.at_once])
            rate = round(each / (time.monotonic() - start))
            counts = {"healthy": healthy, "arrived": sum(arrived), "dropped": dropped}
            rows.append(
                {
                    "calls": stage * each,
                    "backend": "up" if up else "down",
                    "calls_per_s": rate,
                    "rss_mb": memory,
                    **counts,
                }
            )
        dropped = worker.ask(None)[2][1]
        worker.kill()
        with Path(folder, "spans.jsonl").open("rb") as file:
            filed = sum(line.count(b'"name":"call_receipt"') for line in file)
    show(rows, options.json)
    print(
        f"{10 * each} calls: {sum(arrived)} receipts arrived, {dropped} reported dropped, {filed} in the file",
        file=sys.stderr,
    )
    return int(not sum(arrived) + dropped == filed == sum(row["healthy"] for row in rows) == 10 * each)


if __name__ == "__main__":
    sys.exit(main())
