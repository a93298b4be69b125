"""Receipts as OpenTelemetry metrics. No call id, tag or reason is an attribute, so series stay few."""

import os
from contextlib import suppress
from importlib import import_module

from opentelemetry import metrics
from opentelemetry.sdk.resources import Resource

from ..core.receipt import Receipt
from . import attributes as attr
from .codec import Attributes
from .destinations import otlp_protocol, reading_variables
from .processor import SCOPE

MAX_WORKFLOWS = 100  # further ones are counted as "other"
GATE, GATE_STATUS = "callreceipt.gate.name", "callreceipt.gate.status"
_BUCKETS = (0.1, 0.2, 0.3, 0.5, 0.8, 1, 1.2, 1.5, 2, 3, 4, 6, 10)


class Metrics:
    """Records on `provider`, else on one of its own if `OTEL_METRICS_EXPORTER` is `otlp`, else on the global one.

    An endpoint alone is not enough for a provider of its own: Jaeger takes no metrics.
    """

    def __init__(self, provider: metrics.MeterProvider | None = None) -> None:
        self._own = None
        asked = "otlp" in os.environ.get("OTEL_METRICS_EXPORTER", "").lower()
        if provider is None and asked and not hasattr(metrics.get_meter_provider(), "force_flush"):
            from opentelemetry.sdk.metrics import MeterProvider
            from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

            package = "grpc" if otlp_protocol("METRICS") == "grpc" else "http"
            module = import_module(f"opentelemetry.exporter.otlp.proto.{package}.metric_exporter")
            with reading_variables("metrics"):
                readers = [PeriodicExportingMetricReader(module.OTLPMetricExporter())]
            provider = self._own = MeterProvider(readers, Resource.create(), shutdown_on_exit=False)

        meter = metrics.get_meter(SCOPE, meter_provider=provider)
        self._receipts = meter.create_counter("callreceipt.receipts", "{receipt}", "Receipts by verdict")
        self._gates = meter.create_counter("callreceipt.gates", "{result}", "Gate results by gate and status")
        self._responses, self._stops = (
            meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS)
            for name, description in (
                ("callreceipt.response.duration", "End of caller speech to the first audio of the reply"),
                ("callreceipt.interruption.duration", "Start of an interruption to the end of the agent's audio"),
            )
        )
        self._workflows: set[str] = set()

    def record(self, receipt: Receipt, attributes: Attributes) -> None:
        common = {}
        if workflow := attributes.get(attr.WORKFLOW):
            if len(self._workflows) < MAX_WORKFLOWS:
                self._workflows.add(workflow)
            common[attr.WORKFLOW] = workflow if workflow in self._workflows else "other"
        self._receipts.add(1, common | {attr.VERDICT: receipt.verdict.value})
        for gate, result in receipt.gates.items():
            self._gates.add(1, common | {GATE: gate, GATE_STATUS: result.status})
        for histogram, values in ((self._responses, receipt.response_ms), (self._stops, receipt.interrupt_stop_ms)):
            for value in values:
                histogram.record(value / 1000, common)

    def close(self, timeout: float) -> None:
        if self._own:
            with suppress(Exception):  # the SDK has logged it
                self._own.shutdown(timeout * 1000)
