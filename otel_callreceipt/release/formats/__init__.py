"""The forms in which spans are saved. Each reader yields batches of spans, and reports what was cut short."""

from collections.abc import Callable

from ...core.errors import InputError
from ...tracing.codec import SpanData

Batch = list[SpanData]
OnGap = Callable[[str], None]  # told of evidence that is missing from a source; reading goes on


class UnavailableError(InputError):
    """A source that is not there, and may be later."""
