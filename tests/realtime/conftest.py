import agents
import pytest

from tests.audio.conftest import clock

__all__ = ["clock"]
agents.set_tracing_disabled(True)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
