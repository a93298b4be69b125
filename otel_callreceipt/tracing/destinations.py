"""Where spans go: a file, an exporter, an OTLP endpoint, the application's provider, or else the log."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, attach, detach
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter, SpanExportResult

from ..core.errors import ConfigError
from . import attributes as attr
from . import codec
from .otlp_file import FileExporter
from .outlet import Outlet, ThreadedOutlet
from .processor import SCOPE

log = logging.getLogger(SCOPE)
_CI_VARIABLES = {
    attr.VCS_REVISION: ("GITHUB_SHA", "CI_COMMIT_SHA", "CIRCLE_SHA1", "BUILDKITE_COMMIT"),
    attr.CI_RUN_ID: ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "CIRCLE_WORKFLOW_ID", "BUILDKITE_BUILD_ID"),
}


@dataclass(frozen=True)
class Destinations:
    file: str | os.PathLike[str] | None = None
    exporter: SpanExporter | None = None
    tracer_provider: trace.TracerProvider | None = None
    environment: bool = True  # whether OTEL_* variables may add an OTLP endpoint

    def __post_init__(self) -> None:
        if self.file is not None:
            object.__setattr__(self, "file", os.path.abspath(os.path.expanduser(self.file)))

    def open(self) -> list[Outlet]:
        """Raises ConfigError if a destination cannot work."""
        if self.exporter is not None and (isinstance(self.exporter, type) or not hasattr(self.exporter, "export")):
            raise ConfigError("exporter= must be an OpenTelemetry SpanExporter; for a path, use file=")
        if self.tracer_provider is not None and _sdk_provider(self.tracer_provider) is None:
            raise ConfigError("tracer_provider= must be an OpenTelemetry SDK TracerProvider that is set up already")
        outlets: list[Outlet] = []
        if self.file is not None:
            outlets.append(Outlet(FileExporter(path := writable(os.fspath(self.file))), path))
        if self.exporter is not None:
            outlets.append(ThreadedOutlet(self.exporter, "the exporter", prompt=True))
        elif self.environment and self.tracer_provider is None and (chosen := exporters_from_environment()):
            outlets += [ThreadedOutlet(exporter, name) for name, exporter in chosen.items()]
        if self.tracer_provider is not None or not outlets:
            outlets.append(ThreadedOutlet(_Host(self.tracer_provider), "the application's provider", prompt=True))
        return outlets

    def host_resource(self) -> Resource | None:
        """The application's, so that receipts appear under its service name."""
        host = _sdk_provider(self.tracer_provider or trace.get_tracer_provider())
        resource = getattr(host, "resource", None)
        return resource if isinstance(resource, Resource) else None


def origin(resource: Resource) -> dict[str, str]:
    """The build and run that receipts belong to."""
    values = {name: str(resource.attributes[name]) for name in attr.ORIGIN if name in resource.attributes}
    for name, variables in _CI_VARIABLES.items():
        if found := _setting(*variables):
            values.setdefault(name, found)
    if run := _setting("CALLRECEIPT_RUN_ID") or values.get(attr.RUN_ID) or values.get(attr.CI_RUN_ID):
        values[attr.RUN_ID] = run
    return values


def _setting(*names: str) -> str:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), "")


def writable(path: str) -> str:
    """Create the file if need be, and return its path. Raises ConfigError if it cannot be appended to."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        open(path, "ab").close()
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written ({error.strerror}); choose another file") from None
    return path


def _endpoint(signal: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


def otlp_protocol(signal: str) -> str:
    """For `TRACES` or `METRICS`. Unless it is set, gRPC's usual port means gRPC and any other means HTTP."""
    endpoint = _endpoint(signal)
    grpc = endpoint.rstrip("/").endswith(":4317") or "grpc" in _setting(f"OTEL_{signal}_EXPORTER")
    protocol = _setting(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL").lower()
    protocol = protocol or ("grpc" if grpc else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; set it to grpc or http/protobuf")
    if protocol != "grpc" and endpoint and not endpoint.lower().startswith(("http://", "https://")):
        raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT must begin with http:// or https://")
    return protocol


@contextmanager
def reading_variables(signal: str) -> Iterator[None]:
    """Goes around a part of OpenTelemetry that reads `OTEL_*` variables, and has its own errors for bad ones."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ConfigError(f"{signal} cannot be exported ({cause}); check the OTEL_* variables") from None


def exporters_from_environment() -> dict[str, SpanExporter]:
    names = _setting("OTEL_TRACES_EXPORTER").lower() or ("otlp" if _endpoint("TRACES") else "")
    exporters: dict[str, SpanExporter] = {}
    if "console" in names:
        exporters["the console"] = ConsoleSpanExporter()
    if "otlp" in names:
        package = "grpc" if otlp_protocol("TRACES") == "grpc" else "http"
        module = import_module(f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter")
        with reading_variables("traces"):
            exporters["the OTLP endpoint"] = module.OTLPSpanExporter()
    return exporters


def _sdk_provider(provider: object) -> Any:
    """The SDK provider behind `provider`, which Logfire wraps. None if there is none yet."""
    provider = getattr(provider, "provider", provider)
    return provider if hasattr(provider, "_active_span_processor") else None


class _Host(SpanExporter):
    """Hands finished spans to the processors of the application's provider, past its sampler and limits.

    The SDK has no public way to reach them. The global provider is looked up each time, since it may come late.
    """

    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._provider = provider
        self._advised = False

    def _host(self) -> Any:
        return _sdk_provider(self._provider or trace.get_tracer_provider())

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        host = self._host()
        token = attach(Context())  # processors ignore spans while instrumentation is suppressed
        try:
            for span in spans:
                if host:
                    host._active_span_processor.on_end(span)
                elif span.name == codec.RECEIPT:
                    self._log(span.attributes or {})
        finally:
            detach(token)
        return SpanExportResult.SUCCESS

    def _log(self, receipt: codec.Attributes) -> None:
        if not self._advised:
            self._advised = True
            log.warning("Receipts are only logged. To export them, set OTEL_EXPORTER_OTLP_ENDPOINT or CALLRECEIPT_FILE")
        gates = " ".join(
            f"{gate}={receipt[names['status']]}" + (f"({reason})" if (reason := receipt.get(names["reason"])) else "")
            for gate, names in attr.GATE.items()
        )
        log.warning("Call %s: %s %s", receipt[attr.CALL_ID], receipt[attr.VERDICT], gates)

    def shutdown(self) -> None:
        if host := self._host():
            host.force_flush()
