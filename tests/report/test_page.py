import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from otel_callreceipt.core.evaluate import judge
from otel_callreceipt.core.policy import Policy
from otel_callreceipt.core.settings import Settings
from otel_callreceipt.release.calls import read_calls
from otel_callreceipt.release.report import listing
from otel_callreceipt.release.report.page import page_data
from otel_callreceipt.release.rules import decide
from tests.report.calls import event, export, fleet, is_receipt, keep_spans, simple


def data_of(*sources):
    return page_data(decide(read_calls(sources)))


def embedded(page):
    return json.loads(re.search('id="data">(.*?)</script>', page)[1])


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["fine.jsonl"], "pass"),
        (["fine.jsonl", "late.jsonl"], "fail"),
        (["fine.jsonl", "--expect-calls", "3"], "unknown"),
        (["fine.jsonl", "--policy", "strict.toml"], "fail"),
        (["fine.jsonl", "--workflow", "other"], "unknown"),
        (["fine.jsonl", "crashed.jsonl"], "unknown"),
        (["torn.jsonl"], "unknown"),
    ],
)
def test_the_decision_is_the_gates(cli, arguments, status):
    fine, late = export([simple("a"), simple("b")], "fine.jsonl"), export([simple("c", 2000)], "late.jsonl")
    keep_spans(late, lambda span: not is_receipt(span), "crashed.jsonl")
    Path("torn.jsonl").write_text(Path(fine).read_text() + Path(late).read_text()[:300])
    Path("strict.toml").write_text("[release]\nmax_response_p95_ms = 100\n")
    assert cli("gate", *arguments).returncode == {"pass": 0, "fail": 1, "unknown": 3}[status]
    assert embedded(cli("report", *arguments, "--out", "-").stdout)["decision"]["status"] == status


def test_a_gates_card_shows_a_rule_that_is_broken_although_its_calls_passed():
    now, before = (export([simple(f"c{n}", ms + n) for n in range(20)], f"{ms}.jsonl") for ms in (900, 400))
    gates = page_data(decide(read_calls([now]), baseline=read_calls([before])))["gates"]
    assert [(gate["status"], gate["rate"]) for gate in gates[:3]] == [("pass", 1), ("fail", 1), ("skipped", None)]


def test_standard_input_gives_timelines_too(cli):
    page = cli("report", "-", "--out", "-", input=Path(export([simple()], "calls.jsonl")).read_text()).stdout
    marks, _, _ = embedded(page)["calls"][0][-1]
    assert ["caller", 100, 1000, "turn 1", "plain"] in marks


def test_a_call_that_lost_one_span_has_no_timeline():
    whole = export([simple("a"), simple("b", 700)], "whole.jsonl")
    dropped = iter([True])
    data = data_of(keep_spans(whole, lambda span: span["name"] != "playback" or not next(dropped, False), "cut.jsonl"))
    assert sorted(row[-1] is None for row in data["calls"]) == [False, True]
    assert "not available for 1 call" in data["leftOut"][0]


def test_a_tool_turn_is_held_to_its_own_limit():
    tool = [
        event(1100, "tool.attempted", operation_id="x", action="look", read_only=True),
        event(1200, "tool.returned", operation_id="x", response="ok"),
    ]
    streams = [simple("tool", 2000, tool), simple("plain", 2000), simple("slow tool", 3500, tool)]
    source = export(streams, "calls.jsonl", Settings(Policy(max_tool_response_ms=3000)))
    for each in (source, keep_spans(source, is_receipt, "receipts.jsonl")):
        everything = data_of(each)["times"][0]["all"]
        assert (everything["count"], everything["over"], everything["limits"]) == (3, 2, [1200, 3000])


def test_the_histograms_count_what_the_receipts_do():
    settings = Settings(Policy(max_first_response_ms=800, max_tool_response_ms=1100))
    streams = list(fleet(150))
    samples = [s for stream in streams for s in judge(stream.events, settings.policy).responses]
    source = export(streams, "calls.jsonl", settings)
    data = data_of(source)
    response = data["times"][0]
    over = sum(sample.value_ms > sample.limit_ms for sample in samples)
    assert (sum(response["all"]["within"]), sum(response["all"]["beyond"])) == (len(samples) - over, over)
    assert [sum(group["over"] for group in each["groups"]) for each in response["groupings"]] == [over] * 3
    blind = data_of(keep_spans(source, is_receipt, "receipts.jsonl"))
    assert data["unclearCalls"] == 0 < blind["unclearCalls"] and blind["times"][0]["all"]["over"] < over


def test_past_its_limits_the_page_keeps_the_worst_calls_and_says_so(monkeypatch):
    monkeypatch.setattr(listing, "MAX_LISTED", 4)
    monkeypatch.setattr(listing, "MAX_MARKS", 11)
    data = data_of(export([simple(f"c{n}", 2000 if n > 7 else 500) for n in range(10)], "calls.jsonl"))
    assert [row[4] for row in data["calls"]] == ["slow_response", "slow_response", "healthy", "healthy"]
    assert data["gates"][1]["counts"]["pass"] == 8 and data["times"][0]["all"]["count"] == 10
    assert "worst 4 of 10 calls" in data["leftOut"][0] and "only 2 of these calls" in data["leftOut"][1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["calls.jsonl", "--out", "calls.jsonl"], "would overwrite"),
        (["*.jsonl", "--out", "calls.jsonl"], "would overwrite"),
        (["absent.jsonl"], "absent.jsonl"),
        (["calls.jsonl", "--jaeger", "javascript:alert(1)"], "expected an address"),
        (["calls.jsonl", "--jaeger", "localhost:16686"], "http://localhost:16686"),
        (["calls.jsonl", "--honeycomb", "https://ui.honeycomb.io/team"], "environments/ENVIRONMENT"),
        (["calls.jsonl", "--labels", "labels.csv"], "need --scores"),
        (["calls.jsonl", "--out", "calls.jsonl/report.html"], "calls.jsonl"),
    ],
)
def test_bad_usage_is_refused_and_nothing_is_lost(cli, arguments, message):
    before = Path(export([simple()], "calls.jsonl")).read_bytes()
    result = cli("report", *arguments)
    assert result.returncode == 2 and message in result.stderr
    assert Path("calls.jsonl").read_bytes() == before and not Path("report.html").exists()


def test_the_demo_writes_the_report_and_prints_commands_that_work_off_path():
    program = Path(sys.executable).with_name("callreceipt")
    run = {"capture_output": True, "text": True, "env": os.environ | {"PATH": "/nowhere"}}
    lines = subprocess.run([program, "demo", "--out", "my calls/demo.jsonl"], check=True, **run).stdout.splitlines()
    page = Path("my calls/demo-report.html")
    assert f"  {page.resolve().as_uri()}" in lines
    data = embedded(page.read_text())
    assert data["decision"]["word"] == "Blocked" and [bool(row[-1]) for row in data["calls"]] == [True] * 5
    gate, replay = (subprocess.run(shlex.split(line), **run) for line in lines[-2:])
    assert gate.returncode == 1 and "BLOCKED" in gate.stdout
    assert replay.returncode == 0 and "^^^" in replay.stdout
