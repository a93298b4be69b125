import json
import subprocess
import sys

from tests.support import ROOT


def test_real_faults_duplicate_a_naive_retry_and_never_an_effect(postgres_server):
    """A small run of the benchmark: a real HTTP destination, four processes, kill -9 and both stores."""
    command = [sys.executable, ROOT / "benchmarks/faults.py", "--operations=48", "--peers=naive", "--peer-operations=3"]
    result = subprocess.run([*command, "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    ours = [(row["duplicates"], row["unresolved"], row["false_done"]) for row in rows if "@effect" in row["variant"]]
    assert ours == [(0, 0, 0)] * 16
    assert all(row["duplicates"] for row in rows if row["variant"] == "naive" and row["fault"] != "lost")
