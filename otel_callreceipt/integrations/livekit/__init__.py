"""Receipts for a LiveKit Agents session. Needs the `livekit` extra."""

from ...core.errors import needs_extra

with needs_extra("livekit"):
    import livekit.agents  # noqa: F401

from .session import attach

__all__ = ["attach"]
