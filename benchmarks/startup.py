"""`import otel_callreceipt` and `configure()` beside the SDK and its OTLP/HTTP exporter alone, in fresh processes."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.common import environment, http_server, show

SCRIPTS = {
    "sdk": """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
TracerProvider().add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
""",
    "callreceipt": "import otel_callreceipt\notel_callreceipt.configure()",
}
TIMED = "import time\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    times = {name: [] for name in SCRIPTS}
    with tempfile.TemporaryDirectory() as folder, http_server(lambda *_: (200, b"")) as url:
        variables = environment(folder, OTEL_EXPORTER_OTLP_ENDPOINT=url)
        for _ in range(options.rounds + 1):
            for name in random.sample(list(SCRIPTS), 2):
                command = [sys.executable, "-c", TIMED.format(SCRIPTS[name])]
                times[name].append(float(subprocess.check_output(command, env=variables, cwd=folder)) * 1000)
    sdk, ours = (statistics.median(values[1:]) for values in times.values())
    show([{"sdk_ms": round(sdk), "callreceipt_ms": round(ours), "ratio": round(ours / sdk, 2)}], options.json)


if __name__ == "__main__":
    main()
