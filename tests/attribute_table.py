"""Writes the table of attributes in docs/spans.md from the registry: `python -m tests.attribute_table`."""

import re

import otel_callreceipt.quality.attributes  # noqa: F401
from otel_callreceipt.core.events import GATES
from otel_callreceipt.tracing.attributes import REGISTRY
from tests.support import ROOT

PAGE = ROOT / "docs/spans.md"
HEADER = "| Attribute | Holds |\n| --- | --- |\n"


def rewritten():
    rows = {
        re.sub(rf"\.gate\.({'|'.join(GATES)})\.", ".gate.<gate>.", name): meaning for name, meaning in REGISTRY.items()
    }
    table = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in rows.items())
    return PAGE.read_text().partition(HEADER)[0] + HEADER + table


if __name__ == "__main__":
    PAGE.write_text(rewritten())
