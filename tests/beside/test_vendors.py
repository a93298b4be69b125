"""Beside SDKs that own the global provider. .ci/installs runs these where Logfire and Langfuse are installed."""

import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.tracing.receivers import receiver

VENDORS = {
    "logfire": """
import logfire
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor
logfire.configure(
    send_to_logfire=False, console=False, metrics=False, advanced=logfire.AdvancedOptions(base_url=url),
    sampling=logfire.SamplingOptions(head=0),
    additional_span_processors=[BatchSpanProcessor(OTLPSpanExporter(url + "/v1/traces"))],
)
theirs = logfire.instrument("theirs")
""",
    "langfuse": """
from langfuse import Langfuse, observe
Langfuse(public_key="pk-none", secret_key="sk-none", base_url=url, otel_compression="none")
theirs = observe(name="theirs")
""",
}
AGENT = """
import otel_callreceipt as cr
from tests.tracing.agents import converse
cr.configure({options})

@theirs
@cr.tool
def free_slots(day):
    return [day]

with cr.call("a", workflow="booking") as call:
    converse(call)
    free_slots("canary")
"""


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("own_destination", [False, True])
def test_the_receipt_arrives_whole_and_without_their_content(vendor, own_destination, tmp_path):
    with receiver("http/protobuf") as received:
        agent = AGENT.format(options="file='spans.jsonl'" * own_destination)
        script = f"url = {received.endpoint!r}\n{VENDORS[vendor]}{agent}"
        subprocess.run([sys.executable, "-c", script], env={"PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}, check=True)
    if own_destination:
        text = (tmp_path / "spans.jsonl").read_text()
        assert '"healthy"' in text and "canary" not in text and not received.spans("call_receipt")
    else:
        [receipt] = received.spans("call_receipt")
        assert (receipt["callreceipt.verdict"], receipt["callreceipt.gate.turn_timing.status"]) == ("healthy", "pass")
        assert "canary" not in str(received.spans("execute_tool free_slots")[0])
