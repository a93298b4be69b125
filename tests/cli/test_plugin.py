"""The pytest plugin, from a project of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import otel_callreceipt as cr
from tests.core.calls import agent, caller, whole
from tests.tracing.agents import converse


def pytest_in_project():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def test_a_failure_names_the_gate_the_turn_the_measurement_and_the_limit():
    Path("callreceipt.toml").write_text("[policy]\nmax_first_response_ms = 900")
    Path("test_agent.py").write_text("""
import otel_callreceipt as cr

def talk(callreceipt, *delays):
    with cr.call("a") as call:
        call.connected(), call.no_outcome()
        for delay in delays:
            callreceipt.caller_speaks(2)
            callreceipt.agent_speaks(2, after=delay)

def test_fast(callreceipt):
    talk(callreceipt, 0.9)
    callreceipt.assert_healthy()

def test_slow(callreceipt):
    talk(callreceipt, 0.5, 1.0)
    callreceipt.assert_healthy()

def test_no_call(callreceipt):
    callreceipt.assert_healthy()
""")
    output = pytest_in_project()
    assert "2 failed, 1 passed" in output and "no call was made" in output
    assert "turn_timing: the reply came late: 1000 ms, limit 900 ms (turn 2)" in output


def test_folders_of_cases_are_collected():
    slow = {"call_id": "slow", "events": whole(caller(0, 1000), agent(3000, 4000), end=5000)}
    Path("pytest.ini").write_text("[pytest]\ncallreceipt_cases = saved")
    for folder, stream in (("callreceipt_cases", slow | {"expect": "slow_response"}), ("saved", slow), ("other", slow)):
        Path(folder).mkdir()
        Path(folder, "calls.jsonl").write_text(json.dumps(stream))
    output = pytest_in_project()
    assert "1 failed, 1 passed" in output and 'verdict: expected "healthy", got "slow_response"' in output

    Path("saved/calls.jsonl").write_text("{")
    assert "calls.jsonl: line 1, column 2" in pytest_in_project()


@pytest.mark.parametrize(
    ("promise", "found", "verdict"),
    [({"later": True}, True, "healthy"), ({"verify": lambda: True}, False, "false_complete")],
)
def test_the_fixture_counts_evidence_that_comes_after_the_close(callreceipt, promise, found, verdict):
    with cr.call("a") as call:
        converse(call)
        call.expect("refunded", **promise)
    with cr.join("a") as joined:
        joined.expect("refunded", verify=lambda: found, within=0)
    assert callreceipt.receipt.verdict == verdict != call.receipt.verdict


def test_the_fixture_sees_an_effect_that_was_sent_after_the_close(callreceipt):
    @cr.effect("sms", rejects=())
    def text():
        raise TimeoutError

    with cr.call("a") as call:
        converse(call)
    with cr.join("a"), pytest.raises(TimeoutError):
        text()
    with pytest.raises(AssertionError, match="uncertain_tool_effect"):
        callreceipt.assert_healthy()


def test_the_fixture_gives_receipts_where_the_sdk_is_disabled(monkeypatch, request):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    harness = request.getfixturevalue("callreceipt")
    with cr.call("a") as call:
        converse(call)
    assert harness.receipt.healthy
