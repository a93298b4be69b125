"""Five real, instrumented calls to a small booking agent, against a calendar that injects faults.

The scenarios say only what the caller, the agent and the calendar do. Every verdict is the library's.
"""

import asyncio
import tempfile
from pathlib import Path

from .. import runtime
from ..core.receipt import Receipt
from ..core.settings import Settings
from ..effects.ledger import Ledger
from ..release.calls import read_calls
from ..release.report.page import to_html, write_page
from ..release.rules import decide
from ..tracing.destinations import Destinations
from .agent import SCENARIOS, Agent
from .calendar import Calendar


def run_demo(out: str) -> tuple[list[tuple[str, Receipt]], dict[str, int]]:
    """Writes the calls' spans to `out`. Gives each scenario's receipt, and the bookings that its caller has."""
    with tempfile.TemporaryDirectory() as folder:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).write_bytes(b"")
        # Not `configure`: made-up failures must never reach an endpoint that the environment names.
        ledger, destinations = Ledger(Path(folder, "ledger.sqlite3")), Destinations(file=out, environment=False)
        runtime.install(runtime.Runtime(Settings(), ledger, destinations, ledger.clock, close_timeout=3))
        calendar = Calendar(Path(folder, "calendar.sqlite3"))
        try:
            receipts = asyncio.run(_place_calls(calendar))
        finally:
            runtime.shutdown()
        return receipts, {scenario.name: calendar.count(scenario.patient) for scenario in SCENARIOS}


def write_report(spans: str) -> Path:
    """The report of the calls in `spans`, written beside them."""
    page = Path(spans).with_name("demo-report.html")
    write_page(str(page), to_html(decide(read_calls([spans]))))
    return page


async def _place_calls(calendar: Calendar) -> list[tuple[str, Receipt]]:
    receipts = await asyncio.gather(*(Agent(calendar, scenario).take_call() for scenario in SCENARIOS))
    return [(scenario.name, receipt) for scenario, receipt in zip(SCENARIOS, receipts, strict=True)]
