"""Whether a recording has the caller and the agent the other way round from a provider's record of the call."""

from collections.abc import Sequence

import numpy as np

from ...core.events import Event
from .samples import Floats

_STEP_MS = 100
_REACH = 300  # steps by which the two clocks may differ, since a wrong offset must not look like a swap
_ALIKE = 0.5  # the least correlation that is a match
_CHANCE = 0.7  # by which a wrong match of one utterance may beat the right one; less, the more there are


def are_swapped(heard: Sequence[Event], told: Sequence[Event], start_ms: float, end_ms: float) -> bool:
    """True if the edges match clearly better with the parties exchanged than they do at any offset as they are.

    Both lists are in time order, and the recording runs from `start_ms` to `end_ms`.
    """
    times = start_ms + _STEP_MS * np.arange(-_REACH, (end_ms - start_ms) // _STEP_MS + _REACH)
    ours, theirs = _floor(heard, times), _floor(told, times)
    scale = np.linalg.norm(ours) * np.linalg.norm(theirs)
    if not scale:
        return False
    match = np.correlate(theirs, ours[_REACH:-_REACH]) / scale
    utterances = min(np.count_nonzero(np.diff(each, prepend=0) * each) for each in (ours, theirs))
    return bool(-match.min() > max(_ALIKE, match.max() + _CHANCE / np.sqrt(utterances)))


def _floor(edges: Sequence[Event], times: Floats) -> Floats:
    """At each time, 1 if only the caller is speaking, -1 if only the agent is, and otherwise 0."""

    def speaking(party: str) -> Floats:
        own = [edge for edge in edges if edge["type"].startswith(party)]
        states = np.array([False, *(edge["type"].endswith("started") for edge in own)], float)
        return states[np.searchsorted([edge["t_ms"] for edge in own], times, "right")]

    return speaking("user.speech.") - speaking("assistant.audio.")
