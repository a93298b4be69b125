import pytest

from tests.quality.support import Endpoint


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        yield server
