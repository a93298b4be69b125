"""The CPU time of a real Pipecat call with and without `ReceiptObserver`. The target is at most 3% more.

Several processes are tied to each core and play the same conversation at the same moment, half of them observed, so
both sides meet the same speed and load. In the next round the halves change places, which takes out whatever makes one
process slower than another. Frames come with jitter, or one call would always wake just behind another and find the
core warm. Each process gives a figure for each two rounds, and the interval is Student's over those.

All the agent's threads count, from building the pipeline until the receipt is in its file; the caller's thread does
not. The services are scripted and cost almost nothing, so a real agent's share is smaller. Needs Linux.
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
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from threading import BrokenBarrierError

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "LOGURU_LEVEL": "WARNING"}
sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
from scipy.special import stdtrit

import otel_callreceipt as cr

TARGET = 3  # percent


async def one_call(observed, turns, seed):
    """Milliseconds of CPU for each second of the call, and how many replies its receipt timed."""
    from otel_callreceipt.integrations.pipecat import ReceiptObserver
    from tests.runtimes.caller import FRAME, Caller
    from tests.runtimes.conversation import conversation
    from tests.runtimes.pipecat_rig import place_call

    caller, began = Caller(conversation(turns, seed), jitter=FRAME), []

    def observers():
        began.extend([time.process_time(), time.monotonic()])
        return [ReceiptObserver(f"CA{turns}-{seed}")] if observed else []

    watching, _ = await place_call(caller, "CA1", observers)
    timed = sum([len((await observer.call.closed()).responses) for observer in watching])
    cr.shutdown()
    return (time.process_time() - began[0] - caller.cpu_seconds) / (time.monotonic() - began[1]) * 1000, timed


def measure(core, rounds, turns, together):
    """One process's calls. `rounds` says which are observed."""
    os.sched_setaffinity(0, {core})
    from tests.runtimes.caller import clip
    from tests.runtimes.conversation import PHRASES, VOICES
    from tests.runtimes.phone import RATE

    def call(observed, length, seed):
        if observed:
            cr.configure(ledger=Path(folder, "ledger.sqlite"), file=Path(folder, "calls.jsonl"))
        return asyncio.run(one_call(observed, length, seed))

    for name in [name for name in os.environ if name.startswith(("OTEL_", "CALLRECEIPT_"))]:
        del os.environ[name]
    costs = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as on_error:
        on_error.callback(together.abort)
        for phrase, voice in product(PHRASES, VOICES):  # or the making of them would count as the agent's work
            clip(phrase, RATE, voice)
        # A first call loads what a process loads only once.
        assert any(call(True, 1, -attempt)[1] for attempt in (1, 2, 3)), "no first call got its reply"
        for seed, observed in enumerate(rounds):
            gc.collect()
            gc.freeze()
            together.wait()
            cost, timed = call(observed, turns, seed)
            assert timed >= turns * 0.9 or not observed, f"the receipt timed only {timed} of {turns} turns"
            costs.append(cost)
        on_error.pop_all()
    return costs


def extra_percent(costs, observed):
    """The estimate and its 95% interval, from arrays by core, process and round."""
    logs = np.log(costs)
    logs -= logs.mean(axis=1, keepdims=True)  # what a core's processes share in a round: the script, speed and load
    signed = np.where(observed, logs, -logs)
    gains = signed[..., ::2] + signed[..., 1::2]
    freedom = gains.size - 1 - gains[:, 0].size  # each core's mean is spent once for each two rounds
    margin = stdtrit(freedom, 0.975) * np.sqrt(((gains - gains.mean()) ** 2).sum() / freedom / gains.size)
    return [round(float(np.expm1(gains.mean() + side * margin)) * 100, 1) for side in (0, -1, 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=10, help="in each call")
    parser.add_argument("--rounds", type=int, default=4, choices=range(2, 21, 2), metavar="N", help="an even number")
    parser.add_argument("--pairs", type=int, default=2, choices=range(2, 9), metavar="N", help="of processes a core")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--control", action="store_true", help="observe neither side, to see the method's noise")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    observed = np.indices((len(cores), 2 * options.pairs, options.rounds)).sum(axis=0) % 2 == 0
    spawn, count = multiprocessing.get_context("spawn"), len(cores) * 2 * options.pairs
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        together = manager.Barrier(count)
        calls = [
            [pool.submit(measure, core, rounds & (not options.control), options.turns, together) for rounds in plans]
            for core, plans in zip(cores, observed, strict=True)
        ]
        for call in as_completed(each for on_core in calls for each in on_core):
            if not isinstance(call.exception(), BrokenBarrierError):  # which only says that another one failed
                call.result()
        costs = np.array([[each.result() for each in on_core] for on_core in calls])

    extra, low, high = extra_percent(costs, observed)
    plain, watched = (round(float(costs[side].mean()), 1) for side in (~observed, observed))
    verdict = "met" if high <= TARGET else "missed" if low > TARGET else "too close to call"
    if options.json:
        figures = {"plain_ms_per_s": plain, "observed_ms_per_s": watched, "extra_cpu_percent": extra}
        print(json.dumps(figures | {"interval": [low, high], "target": verdict, "calls": costs.round(1).tolist()}))
    else:
        print(f"CPU for each second of {costs.size} calls: {plain} ms without the observer, {watched} ms with it")
        print(f"Extra CPU: {extra}% (95% interval {low}% to {high}%). At most {TARGET}%: {verdict}")


if __name__ == "__main__":
    main()
