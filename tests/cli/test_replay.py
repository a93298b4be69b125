import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings

from otel_callreceipt.core.events import parse_events
from otel_callreceipt.core.settings import Settings
from otel_callreceipt.core.stream import Stream
from otel_callreceipt.release.replay import judge_streams, write_spans
from otel_callreceipt.release.sources import read_streams
from tests.core.calls import agent, at, caller, calls, noise, whole
from tests.support import ROOT

CASES = sorted((ROOT / "tests/cases").glob("*.jsonl"))
HEALTHY = {"call_id": "CA5550100", "events": whole(caller(1000, 3000), agent(3600, 5000), end=6000)}
LINE = json.dumps(HEALTHY)


def results(process, code=0):
    assert process.returncode == code, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def write(text, name="calls.json"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def test_every_case_is_met_and_its_exported_spans_give_the_same_receipt(cli):
    direct = results(cli("replay", *CASES, "--json", "--out", "spans.jsonl"))
    again = results(cli("replay", "--from", "otlp", "spans.jsonl", "--json"))
    pseudonyms = cli("id", *(call["call_id"] for call in direct)).stdout.split()
    assert len(direct) == 94
    assert {c["call_id"]: c for c in again} == {p: c | {"call_id": p} for p, c in zip(pseudonyms, direct, strict=True)}


@settings(max_examples=150)
@given(events=calls() | noise())
def test_any_stream_survives_export(events):
    [direct] = judge_streams([Stream("a", parse_events(events))], Settings())
    write_spans([direct], "spans.jsonl")
    [again] = judge_streams(read_streams(["spans.jsonl"]), Settings())
    assert again.receipt.to_dict() == direct.receipt.to_dict()
    assert again.receipt.revision == direct.receipt.revision


def test_an_exported_trace_can_be_judged_under_another_policy(cli):
    cli("replay", write(LINE), "--out", "spans.jsonl")
    assert "CA5550100" not in Path("spans.jsonl").read_text()
    strict = write("[policy]\nmax_first_response_ms = 500", "strict.toml")
    [call] = results(cli("replay", "--from", "otlp", "spans.jsonl", "--json", "--policy", strict))
    assert call["verdict"] == "slow_response"


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        json.dumps(HEALTHY, indent=2),
        json.dumps([HEALTHY], indent=2),
        f"\ufeff\r\n{LINE}\r\n\r\n",
        LINE.replace("call_id", "Call_ID"),
    ],
    ids=["line", "indented", "array", "windows", "case"],
)
def test_every_form_of_file_gives_the_same_result(cli, text):
    [call] = results(cli("replay", write(text), "--json"))
    assert (call["call_id"], call["verdict"], call["response_ms"]) == ("CA5550100", "healthy", [600])


def test_standard_input_and_workflow_overrides(cli):
    write("[workflow.fast]\nmax_first_response_ms = 500", "callreceipt.toml")
    streams = [
        HEALTHY,
        HEALTHY | {"workflow": "fast"},
        HEALTHY | {"workflow": "fast", "policy": {"maxFirstResponseMs": 600}},
    ]
    judged = results(cli("replay", "-", "--json", input=json.dumps(streams)))
    assert [call["verdict"] for call in judged] == ["healthy", "slow_response", "healthy"]


@pytest.mark.parametrize("expect", ["slow_response", {"response_ms": [601]}, {"gates": {"outcom": {"status": "pass"}}}])
def test_an_unmet_expectation_exits_1(cli, expect):
    process = cli("replay", write(json.dumps(HEALTHY | {"expect": expect})))
    assert process.returncode == 1 and "Expectation not met: CA5550100" in process.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no calls"),
        ("[]", "holds no calls"),
        (f"{LINE}\n{LINE[:-9]}", "line 2, column"),
        (f"{LINE}\n\n" + LINE.replace("in-progress", "live"), "line 3: events[0].status: Input should be"),
        (json.dumps([HEALTHY, {"call_id": "b"}]), "line 1, stream 2: events: expected a list"),
        (json.dumps(HEALTHY | {"policy": {"max_silense_ms": 1}}), "did you mean 'max_silence_ms'"),
        (json.dumps(HEALTHY | {"expect": "helthy"}), "did you mean 'healthy'"),
        (json.dumps(HEALTHY | {"transcript": "hi"}), "unknown key 'transcript'"),
        (json.dumps(at(0, "user.interrupted")), "a single event"),
        ('{"resourceSpans": []}', "add --from otlp"),
        ("[" * 200_000, "nested too deeply"),
        (LINE.encode("utf-16"), "save the file as UTF-8"),
    ],
    ids=range(12),
)
def test_a_bad_file_exits_2_with_the_file_the_place_and_the_cause(cli, text, message):
    process = cli("replay", write(text), "--json", "--out", "spans.jsonl")
    assert (process.returncode, process.stdout, Path("spans.jsonl").exists()) == (2, "", False)
    assert "calls.json: " in process.stderr and message in process.stderr


def test_a_bad_policy_a_missing_file_and_an_output_over_an_input_exit_2(cli):
    bad = write("[policy]\nmax_silence_ms = 'long'", "bad.toml")
    for arguments, message in (
        ([write(LINE), "--policy", bad], "bad.toml: [policy]: max_silence_ms"),
        (["absent.json"], "absent.json: No such file"),
        (["calls.json", "--out", "calls.json"], "overwrite an input"),
    ):
        process = cli("replay", *arguments)
        assert process.returncode == 2 and message in process.stderr
    assert Path("calls.json").read_text() == LINE


def test_out_writes_through_a_link_or_a_pipe_and_replaces_neither(cli):
    Path("link.jsonl").symlink_to("spans.jsonl")
    cli("replay", write(LINE), "--out", "link.jsonl")
    assert Path("link.jsonl").is_symlink() and "call_receipt" in Path("spans.jsonl").read_text()
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    cli("replay", "calls.json", "--out", "pipe")
    assert Path("pipe").is_fifo() and b"call_receipt" in os.read(reader, 1 << 16)
    os.close(reader)


def test_names_cannot_drive_the_terminal(cli):
    assert "a\\x1b[2J" in cli("replay", write(json.dumps(HEALTHY | {"call_id": "a\x1b[2J"}))).stdout


def test_a_chosen_failure_becomes_a_content_free_case_that_later_saves_keep(cli):
    cli("replay", *CASES, "--out", "spans.jsonl")
    for call in ("blind-retry-new-id", "tool-turn-budget", "blind-retry-new-id"):
        assert (
            cli("replay", "--from", "otlp", "spans.jsonl", "--call", call, "--save-events", "cases/a.jsonl").returncode
            == 0
        )
    text = Path("cases/a.jsonl").read_text()
    first, second = map(json.loads, text.splitlines())
    assert "blind-retry-new-id" not in text and first["events"][0]["t_ms"] == 0
    assert (first["expect"]["verdict"], second["policy"]["max_tool_response_ms"]) == ("uncertain_tool_effect", 3000)
    assert cli("replay", "cases/a.jsonl").returncode == 0
    assert cli("replay", "--from", "otlp", "spans.jsonl", "--call", "no-such-call").returncode == 2
