"""What the translators for hosted providers share.

A provider's module reduces each payload to content-free facts. `story.tell` turns a call's *set* of facts into
events, so neither repeats nor the order of arrival can change a receipt.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .provider import Provider

NAMES = ("vapi", "twilio", "retell", "elevenlabs")


def load(name: str) -> "Provider":
    provider: Provider = importlib.import_module(f"..{name}", __name__).PROVIDER
    return provider
