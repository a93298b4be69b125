import json
from pathlib import Path
from urllib.parse import urlencode

import pytest
from click.testing import CliRunner

import otel_callreceipt as cr
from otel_callreceipt.cli import main
from otel_callreceipt.integrations import retell, vapi
from tests.providers import payloads as p


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def replay(*arguments):
    result = run("replay", "--json", *arguments)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def saved(name, content):
    Path(name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return name


@pytest.mark.parametrize(
    ("kind", "payload", "times"),
    [
        ("vapi", p.vapi_report(), [800, 900]),
        ("retell", p.retell(), [700, 650]),
        ("elevenlabs", p.elevenlabs(), [900]),
        ("twilio", p.twilio("completed", CallDuration="9"), []),
    ],
)
def test_each_provider_and_the_spans_it_writes(kind, payload, times):
    pretty = "\ufeff\r\n" + json.dumps(payload, indent=2).replace("\n", "\r\n")
    (call,) = replay(saved("a.json", pretty), saved("b.json", [payload]), "--from", kind, "--out", "out.jsonl")
    assert (call["response_ms"], call["gates"]["reachability"]["status"]) == (times, "pass")
    (again,) = replay("out.jsonl", "--from", "otlp")
    assert again | {"call_id": call["call_id"]} == call
    assert "SECRET" not in (text := Path("out.jsonl").read_text()) and f'"{call["call_id"]}"' not in text


def test_twilio_bodies_as_they_were_logged():
    forms = [p.twilio("completed", CallDuration="9"), p.twilio(AnsweredBy="machine_start"), p.twilio("busy", "CA2")]
    calls = replay(saved("log.txt", "\r\n\r\n".join(map(urlencode, forms))), "--from", "twilio")
    assert [call["gates"]["reachability"]["reason"] for call in calls] == ["voicemail", "busy"]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("vapi", json.dumps(p.vapi_report()) + "\n" + json.dumps(p.retell()), "f: line 2: not a Vapi"),
        ("vapi", p.elevenlabs(), "not a Vapi"),
        ("retell", p.vapi_report(), "not a Retell"),
        ("twilio", p.retell(), "no CallSid"),
        ("elevenlabs", p.vapi_report(), "no conversation_id"),
        ("vapi", json.dumps(p.vapi_report())[:-9], "line 1, column"),
        ("vapi", "[" * 100_000, "nested too deeply"),
        ("vapi", "[]", "names no Vapi call"),
        ("vapi", [p.vapi_report("a"), p.vapi_report("b"), {"type": "hang"}], "a message names no call"),
    ],
    ids=range(9),
)
def test_bad_files(kind, content, message):
    result = run("replay", saved("f", content), "--from", kind)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize(
    "options",
    [["--offset-ms", "0"], ["--spans", "f"], ["--from", "audio", "--record", "f"], ["--json", "--timeline"]],
)
def test_options_that_would_do_nothing_are_refused(options):
    result = run("replay", "f", *options)
    assert result.exit_code == 2 and "Usage" in result.stderr


@cr.effect("calendar", rejects=(), receipt=lambda made: made)
def book_slot():
    return "booking-1"


@pytest.fixture
def booked(monkeypatch):
    monkeypatch.setenv("CALLRECEIPT_LEDGER", "ledger.sqlite3")
    monkeypatch.setenv("CALLRECEIPT_FILE", "spans.jsonl")
    saved("callreceipt.toml", '[policy]\nadvisory = ["interruption"]')
    with cr.join("call_1") as call:
        book_slot()
        call.expect("booked", later=True)
    cr.shutdown()


def test_the_tools_spans_and_a_late_outcome_complete_a_providers_record(booked):
    arguments = saved("call.json", p.retell(tools=["bookSlot"])), "--from", "retell", "--spans", "spans.jsonl"
    (call,) = replay(*arguments)
    assert (call["gates"]["tool_effect"]["status"], call["final"]) == ("pass", False)
    assert run("outcome", "call_1", "booked", "--verified").exit_code == 0
    assert replay(*arguments)[0]["verdict"] == "healthy"
    saved("call.json", p.retell(tools=["bookSlot", "bookSlot"]))  # one request that no span accounts for
    assert replay(*arguments)[0]["gates"]["tool_effect"]["status"] == "unknown"
    saved("call.json", p.retell(call="another"))
    assert "none of these calls" in run("replay", *arguments).stderr


@pytest.mark.parametrize(
    ("deliveries", "status"),
    [
        ([(1, {}), (2, {})], "pass"),
        ([(1, {}), (1, {}), (2, {})], "pass"),
        ([(1, {}), (1, {})], "unknown"),  # Vapi sent the first again, and the second never came
        ([(1, {"unfit": 1}), (2, {})], "pass"),  # the endpoint knows that the first did nothing
        ([(1, {"unfit": 1}), (1, {"unfit": 1})], "unknown"),
    ],
)
async def test_each_of_vapis_requests_is_accounted_for_by_itself(monkeypatch, deliveries, status):
    monkeypatch.setenv("CALLRECEIPT_LEDGER", "ledger.sqlite3")
    monkeypatch.setenv("CALLRECEIPT_FILE", "spans.jsonl")
    for number, arguments in deliveries:
        request = p.vapi_request("book_slot", f"request-{number}", **arguments)
        await vapi.answer(p.vapi("tool-calls", toolCallList=[request]), {"book_slot": book_slot})
    cr.shutdown()
    (call,) = replay(saved("f", p.vapi_report(tools=["book_slot"] * 2)), "--from", "vapi", "--spans", "spans.jsonl")
    assert call["gates"]["tool_effect"]["status"] == status
    assert "request-1" not in Path("spans.jsonl").read_text()


@pytest.mark.parametrize(("word", "code"), [("--verified", 0), ("--refuted", 1)])
def test_an_applications_own_handler_and_the_gate(booked, word, code):
    assert retell.record(p.retell("call_started")) == []
    for _ in range(2):
        (receipt,) = retell.record(json.dumps(p.retell(tools=["book_slot"])).encode())
    assert receipt.gates["tool_effect"].status == "pass"
    cr.shutdown()
    assert run("gate", "spans.jsonl").exit_code == 3  # the outcome is pending
    assert run("outcome", "call_1", "booked", word).exit_code == 0
    assert run("gate", "spans.jsonl").exit_code == code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["c", "booked"], "either"),
        (["0" * 32, "booked", "--verified", "--pseudonym"], "give --server or --out"),
        (["c", "booked", "--refuted", "--out", "f"], "The key must be the agent's"),  # a new one would match no call
        (["c", "", "--verified", "--out", "f"], "NAME"),
        (["c", "booked", "--verified", "--pseudonym", "--out", "f"], "32 hex"),
        (["c", "booked", "--verified", "--server", "http://127.0.0.1:1"], "CALLRECEIPT_TOKEN"),
        (["c", "booked", "--verified", "--server", "http://127.0.0.1:1", "--out", "f"], "do not go with --server"),
    ],
)
def test_an_outcome_that_goes_nowhere_is_an_error(arguments, message):
    result = run("outcome", *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_timeline():
    plain, drawn = (
        run("replay", saved("f", p.vapi_report()), "--from", "vapi", *more) for more in ([], ["--timeline"])
    )
    assert drawn.stdout.startswith(plain.stdout) and len(drawn.stdout) > len(plain.stdout) + 50
