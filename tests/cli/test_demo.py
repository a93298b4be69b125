import json
import subprocess
import sys

from tests.support import ROOT
from tests.tracing.receivers import receiver


def test_the_demo_shows_five_real_receipts_and_sends_them_nowhere(cli, monkeypatch):
    with receiver("http/protobuf") as received:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", received.endpoint)
        demo = cli("demo", "--out", "calls.jsonl")
    assert demo.returncode == 0 and not received.bodies

    rows = {line.split()[0]: line.split()[1:] for line in demo.stdout.splitlines() if len(line.split()) == 7}
    assert rows["all-well"] == rows["timed-out"] == ["pass"] * 5 + ["healthy"]
    assert rows["slow-reply"] == ["pass", "FAIL", "pass", "pass", "pass", "slow_response"]
    assert rows["talks-over"] == ["pass", "pass", "FAIL", "pass", "pass", "barge_in_failed"]
    assert rows["wrong-account"] == ["pass"] * 4 + ["FAIL", "false_complete"]
    assert all(text in demo.stdout for text in ("limit 1200 ms", "limit 300 ms", "1 booking", "gate calls.jsonl"))

    again = map(json.loads, cli("replay", "--from", "otlp", "--json", "calls.jsonl").stdout.splitlines())
    assert sorted(call["verdict"] for call in again) == sorted(row[-1] for name, row in rows.items() if "-" in name)
    assert cli("gate", "calls.jsonl").returncode == 1


def test_the_hand_instrumented_example():
    example = subprocess.run([sys.executable, ROOT / "examples/by_hand.py"], capture_output=True, text=True)
    assert example.stdout == "<Receipt healthy>\n", example.stderr
