import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.honeycomb import INGEST_KEY, Honeycomb
from tests.support import ROOT

WORKFLOW = ROOT / "examples/github-workflow.yml"


def test_actionlint_accepts_the_workflow():
    actionlint = shutil.which("actionlint") or pytest.skip("actionlint is not installed")
    result = subprocess.run([actionlint, WORKFLOW], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(("fault", "code", "headline"), [("calendar.add(slot)", 0, "SHIP"), ("pass", 1, "BLOCKED")])
def test_its_steps_send_calls_to_honeycomb_and_gate_on_the_file(fault, code, headline):
    jobs = pytest.importorskip("yaml").safe_load(WORKFLOW.read_text())["jobs"]
    assert jobs["deploy"]["needs"] == "gate"
    Path("examples").mkdir()
    agent = (ROOT / "examples/place_test_calls.py").read_text()
    Path("examples/place_test_calls.py").write_text(agent.replace("calendar.add(slot)", fault))
    steps = {step.get("name"): step for step in jobs["gate"]["steps"]}
    with Honeycomb() as honeycomb:
        ours = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_STEP_SUMMARY": "summary.md",
            "CALLRECEIPT_RUN_ID": "1-1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": honeycomb.url,
        }
        codes = []
        for step in (steps["Place test calls"], steps["Gate"]):
            given = jobs["gate"]["env"] | step.get("env", {})
            given = {
                name: text.replace("${{ secrets.HONEYCOMB_INGEST_KEY }}", INGEST_KEY) for name, text in given.items()
            }
            codes.append(
                subprocess.run(["bash", "-ec", step["run"]], env=os.environ | given | ours, timeout=100).returncode
            )
    assert codes == [0, code]
    assert Path("summary.md").read_text().startswith(f"## {headline}: 3 calls")
    assert sum(event["name"] == "call_receipt" for event in honeycomb.events) == 3
