"""`callreceipt gate` beside `json.loads` on the same lines: time, and peak memory.

The target is at most twice the time, in under 500 MB, for a million receipts and for 100,000 whole traces.
Each of those files takes about 4 GB in the temporary folder.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import otel_callreceipt as cr
from otel_callreceipt.tracing.clock import FakeClock

PATTERNS = 500  # calls that the SDK really records; the files repeat them under new ids
ID = re.compile(rb'(?<=[-"])(?:[0-9a-f]{32}|(?<=-)[0-9a-f]{16})\b')
LOADS = "import json, sys\nfor line in open(sys.argv[1], 'rb'): json.loads(line)"


def record(path, late):
    """Calls of 2 to 10 turns, of which about a tenth fail a gate."""
    rng, clock = random.Random(1), FakeClock()
    cr.configure(file=path, ledger=path.with_suffix(".db"), clock=clock, policy=cr.Policy())
    for number in range(PATTERNS):
        tags = {"carrier": rng.choice("abc"), "language": rng.choice(["en", "es"])}
        with cr.call(f"call-{number}", workflow=rng.choice(["booking", "support"]), tags=tags) as call:
            call.connected(answered_by="human")
            for _ in range(rng.randint(2, 10)):
                with call.user_speech():
                    clock.advance(rng.uniform(1, 4))
                with call.turn():
                    clock.advance(rng.lognormvariate(-0.5, 0.3))
                    with call.playback():
                        clock.advance(rng.uniform(1, 6))
                clock.advance(1)
            call.expect("booked", **({"later": True} if late else {"verify": lambda: True}))
        if late:
            clock.advance(60)
            with cr.join(f"call-{number}") as joined:
                joined.record("outcome.verified", name="booked")
    cr.shutdown()


def patterns(path, only_receipts):
    """One line a call."""
    calls = {}
    for line in path.read_text().splitlines():
        (group,) = json.loads(line)["resourceSpans"]
        for span in group["scopeSpans"][0]["spans"]:
            if span["name"] == "call_receipt" or not only_receipts:
                calls.setdefault(span["traceId"], []).append(span)
    requests = ({"resourceSpans": [group | {"scopeSpans": [{"spans": spans}]}]} for spans in calls.values())
    return [json.dumps(request, separators=(",", ":")).encode() + b"\n" for request in requests]


def write(path, lines, calls):
    templates = [ID.sub(lambda found: found[0][:-8] + b"########", line) for line in lines]
    with open(path, "wb") as file:
        for number in range(calls):
            file.write(templates[number % len(templates)].replace(b"########", b"%08x" % number))


def timed(*arguments):
    """Seconds, peak megabytes and output of a new process, start-up included."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6, output


def measure(shape, calls):
    with tempfile.TemporaryDirectory() as folder:
        seed, path, policy = (Path(folder, name) for name in ("seed.jsonl", "calls.jsonl", "callreceipt.toml"))
        record(seed, late=shape == "late")
        write(path, patterns(seed, only_receipts=shape == "receipts"), calls)
        policy.write_text("[release]\nmax_response_p95_ms = 2000\n")
        floor, floor_cpu, _, _ = timed("-c", LOADS, path)
        seconds, cpu, megabytes, output = timed("-m", "otel_callreceipt", "gate", path, "--policy", policy, "--json")
        decision = json.loads(output)
        assert decision["calls"] == decision["gates"]["outcome"]["pass"] == calls, "the gate miscounted"
        figures = {"file_mb": path.stat().st_size / 1e6, "json_loads_s": floor, "gate_s": seconds}
        figures |= {"ratio": seconds / floor, "cpu_ratio": cpu / floor_cpu, "peak_mb": megabytes}
    return {"shape": shape, "calls": calls} | {name: round(value, 2) for name, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--receipts", type=int, default=1_000_000, help="calls with a receipt alone")
    parser.add_argument("--traces", type=int, default=100_000, help="calls with all their spans")
    parser.add_argument("--late", type=int, default=0, help="whole traces that must all be judged again")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for shape in ("receipts", "traces", "late"):
        if calls := getattr(options, shape):
            result = measure(shape, calls)
            print(json.dumps(result) if options.json else "  ".join(f"{k} {v}" for k, v in result.items()), flush=True)


if __name__ == "__main__":
    main()
