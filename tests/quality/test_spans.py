import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

import otel_callreceipt as cr
from otel_callreceipt import quality
from otel_callreceipt.core.errors import ConfigError
from otel_callreceipt.quality.attributes import JUDGE, MISSING, SCORE
from otel_callreceipt.quality.metrics import BUILT_IN
from otel_callreceipt.runtime import read_key
from otel_callreceipt.tracing.attributes import CALL_ID, CONVERSATION_ID, REGISTRY
from otel_callreceipt.tracing.keys import trace_ids
from tests.backends.programs import Jaeger, eventually
from tests.quality.support import chat, completion, lines, write
from tests.support import ROOT


def spans(path, name):
    scopes = (scope for line in lines(path) for group in line["resourceSpans"] for scope in group["scopeSpans"])
    return [span for scope in scopes for span in scope["spans"] if span["name"] == name]


def values(span):
    return {item["key"]: next(iter(item["value"].values())) for item in span["attributes"]}


def test_perfect_scores_leave_false_complete_alone_and_only_numbers_are_exported(cli, endpoint):
    cr.configure(file="spans.jsonl")
    with cr.call("private-id") as call:
        call.connected(answered_by="human")
        with call.user_speech():
            pass
        with call.playback():
            pass
        call.expect("booked", verify=lambda: False, within=0)
    cr.shutdown()
    before = cli("replay", "spans.jsonl", "--from", "otlp", "--json").stdout

    endpoint.reply = lambda request: completion('{"reason": "private thought", "score": 5}')
    write("t.jsonl", [chat("private-id", "private words", "private reply"), chat("private-id-with-no-receipt")])
    judge = "--endpoint", endpoint.url, "--model", "m", "--keep-reasoning"
    for _ in range(2):
        assert cli("quality", "score", "t.jsonl", *judge, "--spans", "spans.jsonl").returncode == 0

    assert cli("replay", "spans.jsonl", "--from", "otlp", "--json").stdout == before
    assert json.loads(before)["verdict"] == "false_complete"
    assert "private" not in Path("spans.jsonl").read_text()
    (root,), (first, _, repeat, _) = spans("spans.jsonl", "call"), spans("spans.jsonl", "call_quality")
    assert (first["traceId"], first["parentSpanId"]) == (root["traceId"], root["spanId"])
    assert repeat == first
    exported = values(first)
    assert {exported.pop(SCORE + name) for name in BUILT_IN} == {5.0}
    assert {exported.pop(key)[:2] for key in list(exported) if key.startswith(JUDGE)} == {"m#"}
    assert exported == {CONVERSATION_ID: values(root)[CALL_ID], CALL_ID: values(root)[CALL_ID], MISSING: "0"}
    assert {SCORE + "<name>", JUDGE + "<name>", *exported} <= REGISTRY.keys()


def test_a_missing_score_is_absent_from_its_span():
    settings = quality.QualitySettings(metrics={"tone": {"question": "Warm?", "scale": 3}})
    quality.score(
        chat("a"), judge=lambda _, m: 2 if m.name == "tone" else None, settings=settings, export="spans.jsonl"
    )
    exported = values(spans("spans.jsonl", "call_quality")[0])
    scores = {key: value for key, value in exported.items() if key.startswith(SCORE)}
    assert (scores, exported[MISSING]) == ({SCORE + "tone": 3, SCORE + "user_satisfaction": 3}, "7")


def test_an_export_that_cannot_work_fails_before_the_judge_is_asked(cli, endpoint, monkeypatch):
    arguments = "quality", "score", write("t.jsonl", [chat("a")]), "--endpoint", endpoint.url, "--model", "m"
    assert "nowhere to go" in cli(*arguments, "--export").stderr
    assert "cannot be written" in cli(*arguments, "--spans", "t.jsonl/spans.jsonl").stderr
    assert "another file" in cli(*arguments, "--spans", "scores.jsonl").stderr
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with pytest.raises(ConfigError, match="OTEL_SDK_DISABLED"):
        quality.score(chat("a"), settings=endpoint.settings(), export="spans.jsonl")
    assert endpoint.requests == []


def test_the_span_joins_its_calls_trace_in_jaeger(cli, endpoint, monkeypatch):
    with Jaeger(memory=True) as jaeger:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", jaeger.otlp)
        with cr.call("a") as call:
            call.connected()
        cr.shutdown()
        judge = "--endpoint", endpoint.url, "--model", "m"
        assert cli("quality", "score", write("t.jsonl", [chat("a"), chat("b")]), *judge, "--export").returncode == 0

        def names():
            with suppress(HTTPError), urlopen(f"{jaeger.url}/api/traces/{trace_id:032x}") as response:
                return {span["operationName"] for span in json.load(response)["data"][0]["spans"]}
            return set()

        trace_id, _ = trace_ids(read_key().pseudonym("a"))
        assert eventually(lambda: {"call_receipt", "call_quality"} <= names())


def test_the_gate_takes_no_span_for_a_call_and_no_score_lifts_it(cli):
    assert subprocess.run([sys.executable, ROOT / "examples/quality.py"], capture_output=True).returncode == 0
    Path("callreceipt.toml").write_text("[release]\nmin_quality = { conciseness = 5 }")
    before = cli("gate", "spans.jsonl", "--scores", "scores.jsonl")
    quality.score(chat("no-receipt"), judge=lambda transcript, metric: 5, export="spans.jsonl")
    after = cli("gate", "spans.jsonl", "--scores", "scores.jsonl")
    assert (after.returncode, after.stdout) == (1, before.stdout)


def test_the_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples/quality.py"], text=True)
    assert output == "conciseness: 5.0\nverdict: false_complete\n"
