"""Receipts for a Pipecat pipeline. Needs the `pipecat` extra."""

from importlib.util import find_spec

from ...core.errors import ConfigError

if find_spec("pipecat") is None:
    raise ConfigError('This integration needs the "pipecat" extra: pip install ".[pipecat]"')

from .observer import ReceiptObserver

__all__ = ["ReceiptObserver"]
