"""What decorating an empty async tool costs, beside the peers with their content capture off.

Each variant has a process of its own and exports over OTLP/HTTP to a loopback sink that counts the spans.
`caller` is CPU on the caller's thread; `total` is the process's CPU until the spans have been sent.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.common import Worker, http_server, serve, show, span_names

PEERS = ("traceloop", "logfire", "langfuse", "openinference")


def set_up(variant, url):
    """A decorator, a context for a round, and a flush."""
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = OTLPSpanExporter(f"{url}/v1/traces")
    if variant == "callreceipt":
        import otel_callreceipt as cr

        cr.configure(exporter=exporter, ledger=":memory:")

        def flush():
            cr.runtime.current().hub.recorder.flushed().result()
            while cr.runtime.current().hub.recorder.outlets[0].backlog:
                time.sleep(0.005)

        return cr.tool, lambda: cr.call(os.urandom(8).hex()), flush
    if variant == "traceloop":
        from traceloop.sdk import Traceloop, decorators

        Traceloop.init(app_name="b", api_endpoint=url, telemetry_enabled=False, exporter=exporter, instruments=set())
        return decorators.tool(name="free_slots"), nullcontext, trace.get_tracer_provider().force_flush
    if variant == "logfire":
        import logfire

        quiet = {"send_to_logfire": False, "console": False, "metrics": False, "fleet": False}
        logfire.configure(
            **quiet,
            additional_span_processors=[BatchSpanProcessor(exporter)],
            advanced=logfire.AdvancedOptions(base_url=url),
        )
        return logfire.instrument("free_slots", extract_args=False), nullcontext, logfire.force_flush
    if variant == "langfuse":
        from langfuse import Langfuse, observe

        client = Langfuse(public_key="pk-none", secret_key="sk-none", base_url=url, otel_compression="none")
        return observe(as_type="tool", capture_input=False, capture_output=False), nullcontext, client.flush

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer = provider.get_tracer("benchmark")
    if variant == "openinference":
        from openinference.instrumentation import OITracer, TraceConfig

        return (
            OITracer(tracer, TraceConfig(hide_inputs=True, hide_outputs=True)).tool,
            nullcontext,
            provider.force_flush,
        )
    attributes = {f"attribute.{number}": "value" for number in range(6)}
    return tracer.start_as_current_span("free_slots", attributes=attributes), nullcontext, provider.force_flush


def work(variant, url):
    decorator, context, flush = set_up(variant, url)

    @decorator
    async def free_slots(day: str, doctor: str, limit: int):
        """Free slots."""

    async def one_round(count):
        process = time.process_time()
        async with context():
            thread = time.thread_time()
            for _ in range(count):
                await free_slots("tue", "any", 3)
            thread = time.thread_time() - thread
        flush()
        return thread / count * 1e6, (time.process_time() - process) / count * 1e6

    serve(lambda count: asyncio.run(one_round(count)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--uses", type=int, default=500, help="in each round")
    parser.add_argument("--peers", nargs="*", default=PEERS)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(*options.worker)

    delivered = Counter()

    def count(path, body):
        delivered[path.split("/")[1]] += sum("free_slots" in name for name in span_names(body))
        return 200, b""

    with tempfile.TemporaryDirectory() as folder, http_server(count) as url:
        variants = ["callreceipt", "plain_span", *options.peers]
        workers = {name: Worker("tool", folder, name, f"{url}/{name}") for name in variants}
        times = {name: [] for name in variants}
        for _ in range(options.rounds + 1):
            for name in random.sample(variants, len(variants)):
                times[name].append(workers[name].ask(options.uses))
        for worker in workers.values():
            worker.kill()
    medians = {name: [statistics.median(column) for column in zip(*times[name][1:], strict=True)] for name in variants}
    best = [min(medians[name][column] for name in options.peers or ["plain_span"]) for column in (0, 1)]
    rows = [
        {
            "variant": name, "caller_us": round(caller, 1), "to_best_peer": round(caller / best[0], 2),
            "total_us": round(total, 1), "total_to_best_peer": round(total / best[1], 2),
            "delivered": f"{delivered[name]}/{(options.rounds + 1) * options.uses}",
        }
        for name, (caller, total) in medians.items()
    ]  # fmt: skip
    return show(rows, options.json)


if __name__ == "__main__":
    main()
