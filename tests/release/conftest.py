from pathlib import Path

import pytest

from tests.release.spans import Agent


@pytest.fixture
def mixed(isolated):
    with Agent("mixed.jsonl") as agent:
        agent.mixed()
    return Path("mixed.jsonl")


@pytest.fixture
def healthy(isolated):
    with Agent("healthy.jsonl") as agent:
        for name in ("one", "two", "three"):
            agent.call(name)
    return Path("healthy.jsonl")
