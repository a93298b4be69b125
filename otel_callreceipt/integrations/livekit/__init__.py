"""Receipts for a LiveKit Agents session. Needs the `livekit` extra."""

from importlib.util import find_spec

from ...core.errors import ConfigError

if not (find_spec("livekit") and find_spec("livekit.agents")):
    raise ConfigError('This integration needs the "livekit" extra: pip install ".[livekit]"')

from .session import attach

__all__ = ["attach"]
