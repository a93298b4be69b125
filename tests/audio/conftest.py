import pytest

import otel_callreceipt as cr
from otel_callreceipt.tracing.clock import FakeClock


@pytest.fixture
def clock():
    cr.configure(clock=(clock := FakeClock()))
    return clock
