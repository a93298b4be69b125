"""Testing an agent's calls: the `callreceipt` pytest fixture, and folders of regression cases."""

from ..tracing.clock import FakeClock
from .harness import Harness

__all__ = ["FakeClock", "Harness"]
