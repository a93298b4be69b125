import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

import otel_callreceipt as cr
from tests.support import Postgres

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's ledger, settings or backend, or another test's configuration."""
    for name in list(os.environ):
        if name.startswith(("OTEL_", "CALLRECEIPT_", "GITHUB_", "LIVEKIT_", "OPENAI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setattr(cr.runtime, "_chosen_ledger", None)
    monkeypatch.chdir(tmp_path)
    yield
    cr.shutdown(2)


@pytest.fixture
def cli():
    """Runs the real command in a process of its own."""

    def run(*arguments, input=None):
        command = [sys.executable, "-m", "otel_callreceipt", *map(str, arguments)]
        result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=200)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def postgres_server():
    pytest.importorskip("psycopg")
    if Postgres.programs() is None:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """A new, empty database on a real PostgreSQL."""
    return postgres_server.new_database()


def pytest_sessionfinish(session):
    """A missing component skips its tests on a laptop, and fails the run in CI."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FAIL_ON_SKIP") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nFAIL_ON_SKIP is set and tests were skipped", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
