"""`callreceipt replay --json` beside `json.loads` on the same file, each as a whole process, as calls grow longer."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.common import environment, show
from tests.core.calls import agent, at, caller, tool, whole

LOADS = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def events(turns, chance):
    parts, now = [], 500
    for turn in range(turns):
        start, stop = now, now + chance.randint(600, 4000)
        reply = stop + chance.randint(400, 2000)
        end = reply + chance.randint(1500, 6000)
        parts += [caller(start, stop), agent(reply, end)]
        if chance.random() < 0.15:
            parts.append(tool(stop + 100, stop + 350, id=f"op-{turn}"))
        now = end + chance.randint(200, 900)
        if chance.random() < 0.2:
            now = end - chance.randint(150, 500)
            parts.append([at(now + 100, "user.interrupted")])
    return sorted(whole(*parts, end=now + 1000), key=lambda event: event["t_ms"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200_000, help="in each file")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows, chance = [], random.Random(7)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calls.jsonl")

        def seconds(*arguments):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, *arguments], env=environment(folder), cwd=folder, stdout=subprocess.DEVNULL, check=True
            )
            return time.perf_counter() - start

        for turns in (2, 10, 100, 10_000):
            calls = max(options.turns // turns, 1)
            path.write_text(
                "".join(json.dumps({"call_id": f"c{n}", "events": events(turns, chance)}) + "\n" for n in range(calls))
            )
            pairs = [
                (seconds("-c", LOADS, path), seconds("-m", "otel_callreceipt", "replay", "--json", path))
                for _ in range(3)
            ]
            floor, ours = map(min, zip(*pairs, strict=True))
            sizes = {"calls": calls, "turns_each": turns}
            rows.append(
                {**sizes, "json_loads_s": round(floor, 2), "replay_s": round(ours, 2), "ratio": round(ours / floor, 1)}
            )
    show(rows, options.json)


if __name__ == "__main__":
    main()
