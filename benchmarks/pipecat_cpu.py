"""The CPU time of a real Pipecat call with and without `ReceiptObserver`. The target is at most 3% more.

The two calls of a pair play the same conversation at the same time, each in a process of its own, so both meet the
same load. All the agent's threads count, from building the pipeline until the receipt is in its file; the caller's
thread does not. The services are scripted and cost almost nothing, so a real agent's share is smaller.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent))

import otel_callreceipt as cr
from otel_callreceipt.integrations.pipecat import ReceiptObserver
from tests.runtimes.caller import Caller
from tests.runtimes.conversation import conversation
from tests.runtimes.pipecat_rig import place_call


async def one_call(observed, turns, seed):
    """Milliseconds of CPU for each second of the call."""
    caller, began = Caller(conversation(turns, seed)), []

    def observers():
        began.extend([time.process_time(), time.monotonic()])
        return [ReceiptObserver(f"CA{turns}")] if observed else []

    watching, _ = await place_call(caller, "CA1", observers)
    for observer in watching:
        timed = len((await observer.call.closed()).responses)
        assert timed >= turns * 0.9, f"the receipt timed only {timed} of {turns} turns"
    cr.shutdown()
    return (time.process_time() - began[0] - caller.cpu_seconds) / (time.monotonic() - began[1]) * 1000


def measure(observed, turns, seed):
    for name in [name for name in os.environ if name.startswith(("OTEL_", "CALLRECEIPT_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        for length in (1, turns):  # the first call only loads what a process loads once
            if observed:
                cr.configure(ledger=Path(folder, "ledger.sqlite"), file=Path(folder, "calls.jsonl"))
            gc.freeze()
            cost = asyncio.run(one_call(observed, length, seed))
    return cost


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=10, help="in each call")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--control", action="store_true", help="observe neither call, to see the method's noise")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    pairs = []
    for seed in range(options.pairs):
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            order = (False, True) if seed % 2 else (True, False)
            calls = {side: pool.submit(measure, side and not options.control, options.turns, seed) for side in order}
            pairs.append((calls[False].result(), calls[True].result()))
    extra = [round((observed / plain - 1) * 100, 1) for plain, observed in pairs]
    plain, observed = (round(median(side), 1) for side in zip(*pairs, strict=True))
    if options.json:
        figures = {"plain_ms_per_s": plain, "observed_ms_per_s": observed, "extra_cpu_percent": median(extra)}
        print(json.dumps(figures | {"pairs_percent": extra}))
    else:
        print(f"CPU for each second of a call: {plain} ms without the observer, {observed} ms with it")
        print(f"Extra CPU: {median(extra):.1f}% at the median of {extra}")


if __name__ == "__main__":
    main()
