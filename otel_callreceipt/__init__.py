"""Receipts that prove a voice agent's call did its job. Importing this package starts nothing."""

from .core.errors import CallReceiptError, ConfigError, InputError
from .core.evaluate import evaluate
from .core.policy import Policy
from .core.receipt import GateResult, Receipt, Verdict
from .effects.declaration import Operation
from .effects.decorator import effect, operation_id
from .effects.errors import AlreadyApplied, EffectError, EffectUnknown, LedgerError
from .effects.ledger import Ledger
from .runtime import call, configure, entrypoint, join, shutdown
from .tracing.call import Call, current_call
from .tracing.processor import ReceiptSpanProcessor
from .tracing.tool import tool

__all__ = [
    "AlreadyApplied",
    "Call",
    "CallReceiptError",
    "ConfigError",
    "EffectError",
    "EffectUnknown",
    "GateResult",
    "InputError",
    "Ledger",
    "LedgerError",
    "Operation",
    "Policy",
    "Receipt",
    "ReceiptSpanProcessor",
    "Verdict",
    "call",
    "configure",
    "current_call",
    "effect",
    "entrypoint",
    "evaluate",
    "join",
    "operation_id",
    "shutdown",
    "tool",
]
