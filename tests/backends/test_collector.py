"""The SDK, the real Collector and the real Jaeger, end to end."""

import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest
import yaml

from otel_callreceipt.release.backends import jaeger as reader
from tests.backends.honeycomb import INGEST_KEY, Honeycomb
from tests.backends.programs import CONFIGS, Collector, Jaeger, eventually, program
from tests.release.spans import Agent, figures, gate, load, receipts, request


def post(url, spans):
    body = json.dumps(request(spans)).encode()
    with urlopen(Request(f"{url}/v1/traces", body, {"Content-Type": "application/json"}), timeout=30) as reply:
        assert reply.status == 200


@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.glob("*.yaml") if path.stem != "compose"))
def test_every_configuration_passes_the_real_validate(name):
    def validate(path):
        command = [program("jaeger" if name == "jaeger.yaml" else "otelcol"), "validate", "--config", path]
        return subprocess.run(command, env={"HONEYCOMB_INGEST_KEY": "key"}, capture_output=True, text=True)

    result = validate(CONFIGS / name)
    assert result.returncode == 0, result.stderr
    Path("mistyped.yaml").write_text((CONFIGS / name).read_text().replace("endpoint:", "endpont:"))
    assert validate("mistyped.yaml").returncode != 0


def test_jaeger_does_not_trace_itself_and_the_ci_collector_opens_no_port_for_metrics():
    jaeger, ci = (yaml.safe_load((CONFIGS / name).read_text()) for name in ("jaeger.yaml", "ci.yaml"))
    assert jaeger["extensions"]["jaeger_query"]["enable_tracing"] is False
    assert ci["service"]["telemetry"]["metrics"]["level"] == "none"


def test_compose_is_valid_and_publishes_only_to_this_machine():
    compose = shutil.which("docker-compose") or pytest.skip("docker-compose is not installed")
    text = subprocess.check_output([compose, "--file", CONFIGS / "compose.yaml", "config", "--format", "json"])
    for service in json.loads(text)["services"].values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        config = next(volume for volume in service["volumes"] if volume["target"] == service["command"][1])
        settings = Path(config["source"]).read_text()
        assert all(f"env:{name}:" in settings for name in service["environment"])


@pytest.mark.parametrize("memory", [False, True], ids=["badger", "memory"])
def test_jaeger_and_the_collectors_file_give_one_answer_over_several_pages(monkeypatch, memory):
    calls = 2 * reader.PAGE + 50
    with Jaeger(memory=memory) as jaeger, Collector("local.yaml", "ci.yaml", JAEGER_OTLP=jaeger.otlp) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.http)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "agent")
        with Agent("own.jsonl") as agent:
            lost = agent.call("lost", booked=False)
            agent.call("later", booked=None)
            agent.settle("later", "outcome.verified")
            for number in range(calls - 2):
                agent.call(f"call-{number}", reply=2 if number % 100 == 7 else 0.3 + number / 1000)
        expected = figures(gate("own.jsonl"))
        assert expected["verdicts"] == {"healthy": calls - 6, "slow_response": 5, "false_complete": 1}
        eventually(lambda: figures(gate("calls.jsonl")) == expected)
        eventually(lambda: figures(gate(jaeger.url)) == expected)
        assert gate(jaeger.url, "--service", "another")["exit_code"] == 3

        # The search that Jaeger's UI makes for a tag.
        query = urlencode({"service": "agent", "tags": json.dumps({"callreceipt.verdict": "false_complete"})})
        with urlopen(f"{jaeger.url}/api/traces?{query}", timeout=30) as reply:
            Path("download.json").write_bytes(reply.read())
        (failed,) = next(rule["calls"] for rule in gate("download.json")["rules"] if rule["state"] == "broken")
        assert gate("download.json")["calls"] == 1
        assert (failed["call_id"], failed["reason"]) == (lost.id, "refuted")


@pytest.mark.parametrize("memory", [False, True], ids=["badger", "memory"])
def test_jaeger_shows_a_call_without_a_receipt_and_a_page_that_cannot_be_split(healthy, monkeypatch, memory):
    with Jaeger(memory=memory) as jaeger:
        assert gate(jaeger.url)["exit_code"] == 3
        spans = load(healthy)
        last = max(index for index, span in enumerate(spans) if span["name"] == "call_receipt")
        post(jaeger.otlp, spans[:last] + spans[last + 1 :])
        assert gate(jaeger.url)["problems"] == {"receipts": "open"}
        post(jaeger.otlp, spans)
        assert (gate(jaeger.url)["exit_code"], gate(jaeger.url)["calls"]) == (0, 3)

        monkeypatch.setattr(reader, "PAGE", 5)
        same_time = receipts(6)
        post(jaeger.otlp, [same_time[0] | {key: span[key] for key in ("traceId", "attributes")} for span in same_time])
        assert gate(jaeger.url)["problems"] == {"sources": "open"}
        assert "not `callreceipt serve` or Jaeger's query port" in gate(jaeger.otlp)["error"]


def test_no_accepted_receipt_is_lost_when_jaeger_stops_and_the_collector_is_killed():
    with Jaeger() as jaeger, Collector("local.yaml", JAEGER_OTLP=jaeger.otlp) as collector:

        def send(prefix):
            for span in receipts(20, prefix):
                post(collector.http, [span])

        send("before")
        jaeger.stop()
        send("while-down")
        collector.kill()
        collector.start()
        send("after-kill")
        collector.stop()
        collector.start()
        jaeger.start()
        decision = gate(jaeger.url, "--expect-calls", 60, "--wait", "90s")
    assert (decision["exit_code"], decision["calls"]) == (0, 60)


@pytest.mark.parametrize("form", ["json", "proto"])
def test_the_ci_file_outlives_a_restart(monkeypatch, form):
    with Collector("ci.yaml", f"yaml:exporters::file::format: {form}") as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.grpc)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        with Agent("own.jsonl") as agent:
            agent.mixed()
        collector.stop()
        collector.start()
    assert figures(gate("calls.jsonl")) == figures(gate("own.jsonl"))


@pytest.mark.parametrize("config", ["local.yaml", "honeycomb.yaml"])
def test_dropping_every_detail_leaves_all_that_the_gate_needs(monkeypatch, config):
    sampler = "yaml:processors::filter/only_details::trace_conditions: ['span.name != \"\"']"
    header = f"yaml:exporters::otlp_http/receipts::headers::x-honeycomb-team: {INGEST_KEY}"
    with Honeycomb() as backend:
        variables = {
            "JAEGER_OTLP": backend.url,
            "HONEYCOMB_API_ENDPOINT": backend.url,
            "HONEYCOMB_INGEST_KEY": INGEST_KEY,
        }
        with Collector(config, sampler, *[header] * (config == "local.yaml"), **variables) as collector:
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.http)
            with Agent() as agent:
                agent.call("a")
                agent.settle("a", "outcome.refuted")
            eventually(lambda: len(backend.events) >= 3)
            collector.stop()
    assert sorted(event["name"] for event in backend.events) == ["call.started", "call_receipt", "outcome.refuted"]


def test_each_span_takes_one_path_to_honeycomb(mixed):
    spans = [*load(mixed), receipts(1)[0] | {"name": "the application's own", "attributes": []}]
    with Honeycomb() as backend:
        variables = {"HONEYCOMB_API_ENDPOINT": backend.url, "HONEYCOMB_INGEST_KEY": INGEST_KEY}
        with Collector("honeycomb.yaml", **variables) as collector:
            post(collector.http, spans)
            eventually(lambda: len(backend.events) >= len(spans))
            collector.stop()
    assert sorted(event["name"] for event in backend.events) == sorted(span["name"] for span in spans)
