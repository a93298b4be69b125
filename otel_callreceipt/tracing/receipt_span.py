"""A receipt as the flat attributes of its `call_receipt` span."""

from typing import Any

from ..core.receipt import Receipt
from . import attributes as attr


def receipt_attributes(receipt: Receipt) -> dict[str, Any]:
    """A figure that was not measured is absent, never 0."""
    values: dict[str, Any] = {
        attr.SCHEMA: attr.SCHEMA_VERSION,
        attr.VERDICT: receipt.verdict.value,
        attr.HEALTHY: receipt.healthy,
        attr.SEVERITY: receipt.severity,
        attr.REVISION: receipt.revision,
        attr.FINAL: receipt.final,
        attr.POLICY_HASH: receipt.policy.hash,
        attr.TERMINAL_STATUS: receipt.terminal_status,
        attr.FIELDS["answered_by"]: receipt.answered_by,
        attr.TIMING_BASIS: receipt.basis,
        attr.RESPONSE_COUNT: len(receipt.responses),
        attr.INTERRUPTION_COUNT: len(receipt.interruptions),
    }
    for gate, result in receipt.gates.items():
        values |= {name: getattr(result, part) for part, name in attr.GATE[gate].items()}
    if responses := [float(value) for value in receipt.response_ms]:
        ranked, middle = sorted(responses), len(responses) // 2
        median = round((ranked[middle] + ranked[~middle]) / 2, 3)
        values |= {attr.RESPONSE_VALUES: responses, attr.RESPONSE_MAX: ranked[-1], attr.RESPONSE_P50: median}
    if stops := [float(value) for value in receipt.interrupt_stop_ms]:
        values |= {attr.INTERRUPTION_VALUES: stops, attr.INTERRUPTION_MAX: max(stops)}
    values |= zip(attr.OPERATIONS, receipt.operations, strict=True)
    values |= {name: getattr(receipt.policy, key) for key, name in attr.LIMITS.items()}
    # Backends type a column by its first value, so a duration is always a float.
    return {
        name: float(value) if type(value) is int and name.endswith("_ms") else value
        for name, value in values.items()
        if value is not None
    }
