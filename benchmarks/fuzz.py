"""Fuzzes every file reader through its command, with atheris, under limits of time and memory.

A command may exit with any of its codes. An exception, a hang or 1 GB of memory is a fault, and the input is kept.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.common import ROOT, environment, show

COMMANDS = {
    "events": "replay --timeline --out out.jsonl input",
    "policy": "gate --policy input spans.jsonl",
    "gate": "gate input",
    "otlp": "replay --from otlp --json input",
    "report": "report input --out out.html",
    "calibrate": "calibrate input",
    **{name: f"replay --from {name} --json input" for name in ("vapi", "twilio", "retell", "elevenlabs")},
    "scores": "quality report input --labels labels.csv",
    "labels": "quality report scores.csv --labels input",
}
ODD = [None, True, 0, -1, 0.5, 1e308, 10**30, float("nan"), "", "0", "-1", "9" * 30, "\ud800", "\0", [], {}, [[]], [{}]]
SCORES = "call_id,metric,score,evaluated_at\n" + "".join(
    f"c{n},coherence,{n % 5 + 1},2027-01-0{n % 2 + 1}\n" for n in range(8)
)
LABELS = "call_id;metric;score;labeller;labelled_at\n" + "".join(f"c{n};coherence;3,5;a;2 Jan 2027\n" for n in range(6))
POLICY = "[policy]\nmax_silence_ms = 1\nadvisory = ['outcome']\n[workflow.a]\nseverity = {outcome = 'info'}\n[release]\nmin_calls = 2\nmin_pass_rate = {turn_timing = 0.9}\nconfidence = 0.9\n"  # noqa: E501


def seeds(target):
    """Valid inputs to start from. Also writes the files that the commands name."""
    from tests.providers import payloads
    from tests.release import test_sources

    cases = (ROOT / "tests/cases/verdicts.jsonl").read_bytes().splitlines()
    Path("cases.jsonl").write_bytes(b"\n".join(cases[:3]))
    subprocess.run([sys.executable, "-m", "otel_callreceipt", "replay", "cases.jsonl", "--out=spans.jsonl"], check=True)
    Path("scores.csv").write_text(SCORES)
    Path("labels.csv").write_text(LABELS)
    records = {
        "vapi": [payloads.vapi_report(), payloads.vapi_request("book"), payloads.vapi("status-update", status="ended")],
        "twilio": [payloads.twilio("completed", AnsweredBy="human"), payloads.twilio(DialCallStatus="completed")],
        "retell": [payloads.retell()],
        "elevenlabs": [payloads.elevenlabs()],
    }
    if target in records:
        return [json.dumps(record).encode() for record in records[target]]
    texts = {"events": cases, "policy": [POLICY.encode()], "scores": [SCORES.encode()], "labels": [LABELS.encode()]}
    return texts.get(target) or [test_sources.encoded(form, Path("spans.jsonl")) for form in test_sources.FORMS]


def mutate_value(value, chance):
    """Replace, drop or repeat one node, so that the input stays JSON and reaches the code behind the parser."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.05:
        return chance.choice(ODD)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (roll := chance.random()) < 0.05:
        del value[key]
    elif roll < 0.1 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = mutate_value(value[key], chance)
    return value


def work(target, seconds):
    import atheris

    with atheris.instrument_imports(include=["otel_callreceipt"]):
        from click.testing import CliRunner

        from otel_callreceipt.cli import main

        def run(data):
            Path("input").write_bytes(data)
            CliRunner().invoke(main, COMMANDS[target].split(), catch_exceptions=False)

        os.mkdir("corpus")
        for number, seed in enumerate(seeds(target)):
            Path("corpus", str(number)).write_bytes(seed)
            run(seed)  # commands import lazily

    def mutate(data, size, seed):
        chance = random.Random(seed)
        try:
            if chance.random() < 0.7:
                return json.dumps(mutate_value(json.loads(data), chance)).encode()[:size]
        except (ValueError, RecursionError):
            pass
        return atheris.Mutate(data, size)

    limits = [
        f"-max_total_time={seconds}",
        "-timeout=10",
        "-rss_limit_mb=1024",
        "-max_len=100000",
        "-print_final_stats=1",
    ]
    atheris.Setup([sys.argv[0], "corpus", *limits], run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(COMMANDS))
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker, options.seconds)

    rows = []
    for target in options.targets:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, Path(__file__).resolve(), "--worker", target, f"--seconds={options.seconds}"]
            variables = environment(folder, CALLRECEIPT_SECRET="fuzz")
            result = subprocess.run(
                command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace"
            )
            if result.returncode:
                kept = Path(tempfile.gettempdir(), f"callreceipt-fault-{target}")
                trace = result.stdout.partition("Uncaught")[2] or result.stderr[-2000:]
                kept.write_bytes(Path(folder, "input").read_bytes() if Path(folder, "input").exists() else b"")
                print(
                    f"{target}: the input is in {kept}\n{trace}",
                    file=sys.stderr,
                )
            runs = result.stderr.partition("number_of_executed_units:")[2].split()[:1]
            rows.append({"target": target, "inputs": int(runs[0]) if runs else 0, "fault": bool(result.returncode)})
    show(rows, options.json)
    return int(any(row["fault"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
