"""Receipts for a Pipecat pipeline. Needs the `pipecat` extra."""

from ...core.errors import needs_extra

with needs_extra("pipecat"):
    import pipecat  # noqa: F401

from .observer import ReceiptObserver

__all__ = ["ReceiptObserver"]
