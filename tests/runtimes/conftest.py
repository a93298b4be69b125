import shutil
import time

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_callreceipt as cr
from tests.runtimes.clinic import POLICY

pytest.register_assert_rewrite("tests.runtimes.scenarios")


@pytest.fixture(scope="session")
def espeak():
    if shutil.which("espeak-ng") is None:
        pytest.skip("espeak-ng is not installed")


@pytest.fixture
def spans(isolated):
    exporter = InMemorySpanExporter()
    cr.configure(exporter=exporter, policy=POLICY)
    return exporter


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock by which a line is found deaf. That clock otherwise stands still."""
    now = time.monotonic()

    def wait(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr("otel_callreceipt.integrations.watch.monotonic", lambda: now)
    return wait
