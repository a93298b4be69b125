"""Event streams for tests: written by hand in a short form, or generated."""

from hypothesis import strategies as st

from otel_callreceipt.core.events import BASES, GATES, KINDS

AUDIO = ("user.speech.started", "user.speech.stopped", "assistant.audio.started", "assistant.audio.stopped")


def at(t_ms, type, **fields):
    return {"t_ms": t_ms, "type": type, **fields}


def caller(start, stop):
    return [at(t, kind) for t, kind in zip((start, stop), AUDIO[:2], strict=True) if t is not None]


def agent(start, stop):
    return [at(t, kind) for t, kind in zip((start, stop), AUDIO[2:], strict=True) if t is not None]


def tool(start, stop, response="ok", id="op-1"):
    return [
        at(start, "tool.attempted", operation_id=id, action="book"),
        at(stop, "tool.returned", operation_id=id, response=response, receipt=response == "ok"),
    ]


def whole(*parts, end):
    """A connected, completed call with a verified outcome, around the given events."""
    closing = [at(end, "call.status", status="completed"), at(end + 1, "outcome.verified", name="booked")]
    return [at(0, "call.status", status="in-progress"), *(event for part in parts for event in part), *closing]


_LENGTHS = st.sampled_from([100, 250, 350, 450, 600, 900, 1100, 1300, 2100, 2500, 3500, 4500])


@st.composite
def calls(draw):
    """Whole calls of several turns, with pauses, overlaps, declarations and tools."""
    parts, now, caller_free, agent_free = [], 0, 0, 0
    for number, party in enumerate(
        [caller, agent, caller, agent, *draw(st.lists(st.sampled_from([caller, agent]), max_size=4))]
    ):
        gap = draw(st.sampled_from([300, 500, 700]) | _LENGTHS | _LENGTHS.map(lambda length: -length))
        start = max(now + gap, (caller_free if party is caller else agent_free) + 50)
        stop = start + draw(_LENGTHS)
        parts.append(party(start, stop))
        if party is caller:
            caller_free = stop
            if draw(st.booleans()):
                parts.append([at(start + 60, "user.interrupted")])
        else:
            agent_free = stop
        if draw(st.integers(0, 4)) == 0:
            parts.append(tool(stop + 10, stop + 10 + draw(_LENGTHS), id=f"op-{number}"))
        now = max(now, stop)
    return whole(*parts, end=now + draw(_LENGTHS))


_VALUES = {
    "status": st.sampled_from(["queued", "ringing", "in-progress", "in-progress", "completed", "failed", "busy"]),
    "answered_by": st.sampled_from(["human", "voicemail", "unknown"]),
    "basis": st.sampled_from(BASES),
    "latency_ms": st.integers(0, 3000),
    "operation_id": st.sampled_from(["a", "b"]),
    "action": st.sampled_from(["book", "cancel"]),
    "destination": st.just("calendar"),
    "attempt": st.integers(1, 3),
    "response": st.sampled_from(["ok", "rejected", "timeout", "cancelled", "error"]),
    "name": st.sampled_from(["booked", "paid"]),
    "gate": st.sampled_from(GATES),
}


def _event(name):
    fields = [{field: _VALUES.get(field, st.booleans()) for field in group} for group in KINDS[name][1:]]
    times = st.integers(0, 40).map(lambda step: step * 250) | st.floats(0, 10_000).map(lambda t: round(t, 3))
    return st.fixed_dictionaries({"t_ms": times, "type": st.just(name), **fields[0]}, optional=fields[1])


def noise():
    """Valid events in no sensible order, with ties."""
    return st.lists(st.sampled_from([*KINDS, *AUDIO * 4]).flatmap(_event), max_size=25)
