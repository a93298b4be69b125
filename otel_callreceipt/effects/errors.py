"""What `@effect` raises. The messages are written for a model to act on, and hold no arguments or results."""

from typing import Any

from ..core.errors import CallReceiptError


class EffectError(CallReceiptError):
    """This request has no result of its own. It was not sent, unless `sent` says so."""

    sent = False  # True only where it was resent under `dedupes`, and the answer may be an old one


class LedgerError(EffectError):
    """The ledger cannot be read or written."""


class EffectUnknown(EffectError):
    """An earlier attempt may or may not have been applied, so sending this one could duplicate it."""

    def __init__(self, message: str, operation_id: str | None = None) -> None:
        super().__init__(message)
        self.operation_id = operation_id


class AlreadyApplied(EffectError):
    """An earlier request was applied. `result` is what it returned, or None where that cannot be restored."""

    def __init__(self, message: str, operation_id: str | None = None, result: Any = None) -> None:
        super().__init__(message)
        self.operation_id, self.result = operation_id, result
