"""The least that an agent does."""


def converse(call, response_ms=600):
    """One turn, marked after the fact, so that it takes no time."""
    start = call.hub.clock.monotonic() - 10
    call.connected(at=start)
    for kind, seconds in (
        ("user.speech.started", 1),
        ("user.speech.stopped", 2),
        ("assistant.audio.started", 2 + response_ms / 1000),
        ("assistant.audio.stopped", 9),
    ):
        call.record(kind, at=start + seconds)
    call.no_outcome()
