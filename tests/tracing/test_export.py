import asyncio
import json
import logging
import threading
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

import otel_callreceipt as cr
from otel_callreceipt.tracing import attributes, outlet
from tests.support import free_port
from tests.tracing.agents import converse
from tests.tracing.receivers import receiver


def receipts(exporter):
    return [span for span in exporter.get_finished_spans() if span.name == "call_receipt"]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_500_concurrent_calls_under_always_off_give_500_correct_receipts(protocol, monkeypatch):
    @cr.tool
    async def look_up():
        await asyncio.sleep(0)

    async def one(number):
        async with cr.call(f"call-{number}", tags={"number": number}) as call:
            await look_up()
            converse(call, response_ms=1000 + number)
            await look_up()
            call.expect("booked", verify=lambda: number % 7 != 0, within=0)

    with receiver(protocol) as received:
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
        monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "8")
        monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "3")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", received.endpoint)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-honeycomb-team=abc")
        cr.configure(policy=cr.Policy(max_silence_ms=600_000))
        await asyncio.gather(*map(one, range(500)))
        cr.shutdown(60)

    found = received.spans("call_receipt")
    assert sorted(
        (int(r["callreceipt.tag.number"]), r["callreceipt.response.max_ms"], r["callreceipt.verdict"]) for r in found
    ) == [(n, 1000 + n, "slow_response" if n > 200 else "healthy" if n % 7 else "false_complete") for n in range(500)]
    assert len(received.spans("execute_tool look_up")) == 1000
    assert received.headers["x-honeycomb-team"] == "abc"


async def test_no_canary_reaches_a_span_or_a_log(monkeypatch, caplog):
    canary = "CANARY5550100"
    caplog.set_level(logging.DEBUG)

    def explode(*_):
        raise RuntimeError(canary)

    @cr.tool
    def read(secret, fail):
        return explode() if fail else secret

    @cr.effect("crm", rejects=(), receipt=lambda result: result["id"], reconcile=explode, scope="secret")
    async def write(secret, fail):
        await asyncio.sleep(0.01)
        return explode() if fail else {"id": secret}

    with receiver("http/protobuf") as received:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", received.endpoint)
        cr.configure(file="spans.jsonl")
        with pytest.raises(RuntimeError, match=canary):
            async with cr.call(canary) as call:
                converse(call)
                read(canary, False)
                await write(canary, False)
                await write(canary, False)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(write(canary, True), 0.005)
                call.record("tool.replayed", operation_id=canary)
                call.record("call.status", status=canary)
                call.record("user.interrupted", text=canary)
                call.expect("a", verify=explode, within=0)
                call.expect("b", verify=lambda: canary)
                read(canary, True)
        cr.shutdown()

    exported = Path("spans.jsonl").read_text()
    assert "RuntimeError" in exported and received.spans("call_receipt")
    assert canary not in exported + caplog.text
    assert canary.encode() not in b"".join(received.bodies)
    for line in exported.splitlines():
        for span in json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"]:
            assert [item["key"] for item in span["attributes"] if not attributes.allowed(item["key"])] == []


def test_the_receipt_span(monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "abc123")
    monkeypatch.setenv("GITHUB_RUN_ID", "77")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.version=1.4")
    cr.configure(exporter=(exporter := InMemorySpanExporter()))
    with cr.call("a", workflow="booking", tags={"region": "eu"}) as call:
        converse(call, 2100)
    cr.shutdown()

    [span] = receipts(exporter)
    assert span.status.description == "turn_timing: the reply came late: 2100 ms, limit 1200 ms (turn 1)"
    assert {name.removeprefix("callreceipt."): value for name, value in span.attributes.items()} == {
        "gen_ai.conversation.id": call.id, "call.id": call.id, "workflow": "booking", "tag.region": "eu",
        "source": (source := span.attributes["callreceipt.source"]), "evidence": f"{source}:7",
        "run.id": "77", "cicd.pipeline.run.id": "77", "vcs.ref.head.revision": "abc123", "service.version": "1.4",
        "schema_version": 1, "revision": 7, "final": True, "policy": cr.Policy().text, "policy.hash": cr.Policy().hash,
        "verdict": "slow_response", "healthy": False, "severity": "error", "terminal_status": "completed",
        "gate.reachability.status": "pass", "gate.interruption.status": "skipped",
        "gate.tool_effect.status": "skipped", "gate.outcome.status": "skipped",
        "gate.turn_timing.status": "fail", "gate.turn_timing.reason": "slow", "gate.turn_timing.turn": 1,
        "gate.turn_timing.measured_ms": 2100, "gate.turn_timing.limit_ms": 1200,
        "response.count": 1, "response.max_ms": 2100, "response.p50_ms": 2100, "response.values_ms": (2100,),
        "interruption.count": 0, "timing.basis": "runtime",
        "operations.count": 0, "operations.confirmed": 0, "operations.unresolved": 0, "operations.replayed": 0,
        "limit.max_first_response_ms": 1200, "limit.max_silence_ms": 4000, "limit.max_interrupt_stop_ms": 300,
    }  # fmt: skip
    assert len({each.context.trace_id for each in exporter.get_finished_spans()}) == 1


def test_spans_leave_through_the_applications_provider_past_its_sampler_and_limits():
    provider = TracerProvider(ALWAYS_OFF, Resource({"service.name": "agent"}), span_limits=SpanLimits(max_attributes=1))
    provider.add_span_processor(BatchSpanProcessor(exporter := InMemorySpanExporter()))
    cr.configure(tracer_provider=provider)
    with cr.call("a") as call:
        converse(call)
    cr.shutdown()
    [span] = receipts(exporter)
    assert (span.attributes["callreceipt.verdict"], span.resource.attributes["service.name"]) == ("healthy", "agent")


def test_the_applications_trace_is_linked_and_left_alone():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    tracer = provider.get_tracer("app")
    cr.configure(tracer_provider=provider)
    with tracer.start_as_current_span("request") as request, cr.call("a"):
        cr.tool(lambda: tracer.start_span("query").end())()
    cr.shutdown()
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert spans["query"].parent == spans["call"].links[0].context == request.get_span_context()
    assert spans["call"].context.trace_id != request.get_span_context().trace_id


def test_with_no_destination_each_receipt_is_logged_and_one_message_says_how_to_export(caplog):
    for name in "ab":
        with cr.call(name) as call:
            converse(call)
    cr.shutdown()
    assert caplog.text.count("OTEL_EXPORTER_OTLP_ENDPOINT") == 1
    assert caplog.text.count("healthy reachability=pass") == 2


class Stuck:
    """An exporter whose backend does not answer until told."""

    def __init__(self):
        self.entered, self.release, self.names = threading.Event(), threading.Event(), []

    def export(self, spans):
        self.entered.set()
        self.release.wait()
        self.names += [span.name for span in spans]
        return SpanExportResult.SUCCESS

    def shutdown(self):
        pass


def test_a_stuck_backend_holds_up_no_call_and_details_never_crowd_out_receipts(monkeypatch, caplog):
    monkeypatch.setattr(outlet, "MAX_DETAIL", 10)
    cr.configure(exporter=(exporter := Stuck()))
    for number in range(40):
        with cr.call(str(number)) as call:
            converse(call)
        assert call.receipt.healthy
    assert exporter.entered.is_set() and not exporter.names
    exporter.release.set()
    cr.shutdown()
    assert exporter.names.count("call_receipt") == 40
    assert "0 receipts and" in caplog.text


def test_a_dead_backend_is_reported_and_the_file_has_everything(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    cr.configure(file="spans.jsonl")
    with cr.call("a") as call:
        converse(call)
    assert call.receipt.healthy
    assert Path("spans.jsonl").read_text().count('"call_receipt"') == 1
    cr.shutdown(1)
    assert "1 receipts and" in caplog.text


def test_receipts_that_a_backend_refused_arrive_when_it_is_back(monkeypatch):
    with receiver("http/protobuf") as received:
        received.status = 500
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", received.endpoint)
        cr.configure()
        with cr.call("a") as call:
            converse(call)
        assert received.refused.wait(30)
        received.status = 200
        cr.shutdown()
    assert len(received.spans("call_receipt")) == 1


def test_a_full_disk_harms_no_call_and_is_reported(caplog):
    cr.configure(file="/dev/full")
    with cr.call("a") as call:
        converse(call)
    assert call.receipt.healthy
    cr.shutdown()
    assert "No space left on device" in caplog.text and "1 receipts and" in caplog.text


def test_a_torn_line_does_not_swallow_the_next_one():
    Path("spans.jsonl").write_text('{"resourceSpans": [')
    cr.configure(file="spans.jsonl")
    cr.call("a").close()
    assert all(json.loads(line) for line in Path("spans.jsonl").read_text().splitlines()[1:])
    assert '"call_receipt"' not in Path("spans.jsonl").read_text().splitlines()[0]


def test_sdk_disabled_turns_off_receipts_but_not_protection(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    cr.configure(exporter=(exporter := InMemorySpanExporter()))
    sent = []
    book = cr.effect("calendar", rejects=())(lambda slot: sent.append(slot))
    with cr.call("a") as call:
        book(1), book(1)
    cr.shutdown()
    assert (sent, call.receipt, exporter.get_finished_spans()) == ([1], None, ())


def test_metrics_have_few_series():
    cr.configure(meter_provider=MeterProvider([reader := InMemoryMetricReader()]), file="spans.jsonl")
    for number, response_ms in enumerate([600, 700, 2100]):
        with cr.call(str(number), workflow="booking", tags={"unique": number}) as call:
            converse(call, response_ms)
    found = {m.name: m.data.data_points for m in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics}
    assert {p.attributes["callreceipt.verdict"]: p.value for p in found["callreceipt.receipts"]} == {
        "healthy": 2,
        "slow_response": 1,
    }
    assert sum(point.value for point in found["callreceipt.gates"]) == 15 and len(found["callreceipt.gates"]) == 6
    [responses] = found["callreceipt.response.duration"]
    assert (responses.count, responses.max, dict(responses.attributes)) == (3, 2.1, {"callreceipt.workflow": "booking"})


@pytest.mark.parametrize("setting", ["otlp", None])
def test_metrics_go_over_otlp_only_when_asked(monkeypatch, setting):
    with receiver("http/protobuf") as received:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", received.endpoint)
        if setting:
            monkeypatch.setenv("OTEL_METRICS_EXPORTER", setting)
        cr.configure()
        cr.call("a").close()
        cr.shutdown()
    assert (b"callreceipt.receipts" in b"".join(received.metrics)) == bool(setting)


GRPC = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:0"}


@pytest.mark.parametrize(
    ("options", "environment", "fix"),
    [
        ({"policy": "absent.toml"}, {}, "absent.toml: No such file"),
        ({"policy": {"max_silence_ms": 1}}, {}, "must be a Policy"),
        ({"file": "/dev/null/spans"}, {}, "choose another file"),
        ({"ledger": "mysql://x"}, {}, "expected a path"),
        ({"ledger": "/dev/null/ledger"}, {}, "Point CALLRECEIPT_LEDGER"),
        ({"exporter": "spans.jsonl"}, {}, "use file="),
        ({"exporter": InMemorySpanExporter}, {}, "must be an OpenTelemetry SpanExporter"),
        ({"file": 3}, {}, "file= must be a path"),
        ({"ledger": {}}, {}, "ledger= must be a path"),
        ({"tracer_provider": object()}, {}, "SDK TracerProvider"),
        ({"meter_provider": object()}, {}, "must be an OpenTelemetry MeterProvider"),
        ({}, GRPC | {"OTEL_EXPORTER_OTLP_COMPRESSION": "zstd"}, "traces cannot be exported .*zstd"),
        (
            {},
            GRPC | {"OTEL_METRICS_EXPORTER": "otlp", "OTEL_METRIC_EXPORT_INTERVAL": "0"},
            "metrics cannot be exported",
        ),
        ({}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:4318"}, "must begin with http"),
        ({}, {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "grpc or http/protobuf"),
    ],
)
def test_bad_set_up_fails_in_configure_with_the_fix(monkeypatch, options, environment, fix):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(cr.ConfigError, match=fix):
        cr.configure(**options)


def test_bad_set_up_found_on_first_use_harms_no_call_and_proves_nothing(monkeypatch):
    monkeypatch.setenv("CALLRECEIPT_POLICY", "absent.toml")
    with cr.call("a") as call:
        converse(call)
        with pytest.raises(cr.LedgerError, match=r"absent\.toml"):
            cr.effect("calendar", rejects=())(lambda: pytest.fail("sent"))()
    assert call.receipt.verdict == "insufficient_evidence"


def test_a_working_directory_that_is_gone_harms_no_call(tmp_path, monkeypatch, caplog):
    (folder := tmp_path / "old-release").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    with cr.call("a") as call:
        converse(call)
    assert call.receipt.verdict == "insufficient_evidence" and "set CALLRECEIPT_POLICY" in caplog.text


@pytest.mark.parametrize("limit", ["", "SPAN_", "EVENT_", "LINK_"])
def test_a_bad_span_limit_in_the_environment_loses_no_receipt(monkeypatch, limit):
    monkeypatch.setenv(f"OTEL_{limit}ATTRIBUTE_COUNT_LIMIT", "none")
    monkeypatch.setenv("OTEL_SPAN_EVENT_COUNT_LIMIT", "none")
    with cr.call("a") as call:
        converse(call)
    assert call.receipt.healthy
