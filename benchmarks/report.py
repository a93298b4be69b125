"""`callreceipt report` and `calibrate` beside `gate` on the same calls, and how long the page takes in Chromium.

The target is a page of 10,000 calls that opens within two seconds. The input takes about 20 kB a call.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.gate import PATTERNS, patterns, timed, write
from tests.report.browser import chromium
from tests.report.calls import export, fleet

PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def in_browser(page_path, repeats=5):
    """Median seconds until the first timeline is painted, and until a filtered list is."""
    opens, filters = [], []
    with chromium() as browser:
        for _ in range(repeats):
            page = browser.new_page()
            began = time.perf_counter()
            page.goto(page_path.as_uri())
            page.wait_for_selector(".call[open] .details")
            page.evaluate(PAINTED)
            opened = time.perf_counter()
            page.fill("#search", "region=eu")
            page.evaluate(PAINTED)
            opens.append(opened - began)
            filters.append(time.perf_counter() - opened)
            page.close()
    return {"open_s": median(opens), "filter_s": median(filters)}


def prepare(seed, source, calls):
    export(fleet(PATTERNS), seed)
    write(source, patterns(seed, only_receipts=False), calls)


def measure(calls):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        seed, source, page = (Path(folder, name) for name in ("seed.jsonl", "calls.jsonl", "report.html"))
        with ProcessPoolExecutor(1) as apart:  # a command's peak memory is never below that of its parent
            apart.submit(prepare, seed, source, calls).result()
        figures = {"input_mb": source.stat().st_size / 1e6}
        for name, *options in (["gate"], ["report", "--out", page], ["calibrate"]):
            seconds, _, megabytes, output = timed("-m", "otel_callreceipt", name, source, *options)
            assert f"{calls:,} call".encode() in (output or page.read_bytes()), f"{name} miscounted"
            figures |= {f"{name}_s": seconds, f"{name}_peak_mb": megabytes}
        figures |= {"page_mb": page.stat().st_size / 1e6} | in_browser(page)
    return {"calls": calls} | {name: round(value, 2) for name, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[8, 10_000])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for result in map(measure, options.calls):
        print(json.dumps(result) if options.json else "  ".join(f"{k} {v}" for k, v in result.items()), flush=True)


if __name__ == "__main__":
    main()
