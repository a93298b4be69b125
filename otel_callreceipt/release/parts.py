"""Which spans of one source were read, as the bits of an integer. A hole among them shows that a file was cut."""

from ..core.events import MAX_EVENTS
from ..tracing import codec

MARKS = {codec.STARTED: 1, codec.CALL: 2}  # the bits above these are the events, by their numbers
ALL = -1
_FIRST_EVENT = len(MARKS)


def event_bit(sequence: int) -> int:
    return 1 << (_FIRST_EVENT + sequence) if 0 <= sequence < 2 * MAX_EVENTS else 0


def has_all(parts: int, events: int) -> bool:
    first_absent = ~parts & (parts + 1)
    return not first_absent or first_absent.bit_length() > _FIRST_EVENT + events


def is_cut(parts: int, events: int, *, marked: bool) -> bool:
    """Sampling takes all of a call's details and never its start mark. `marked`: the file has such marks at all."""
    if parts & ~MARKS[codec.STARTED]:
        return not has_all(parts, events)
    return marked and not parts
