import pytest

import otel_callreceipt as cr
from otel_callreceipt.testing import FakeClock


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def location(request, tmp_path):
    """Every test that takes this is part of the contract that all stores keep."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return ":memory:" if request.param == "memory" else str(tmp_path / "ledger.db")


@pytest.fixture(params=["sqlite", "postgres"])
def shared_location(request, tmp_path):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else str(tmp_path / "ledger.db")


@pytest.fixture
def clock(location):
    fake = FakeClock()
    cr.configure(ledger=location, clock=fake, file="spans.jsonl")
    return fake


@pytest.fixture(params=["sync", "async"])
def kind(request):
    return request.param
