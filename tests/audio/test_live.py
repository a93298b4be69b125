import asyncio
import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import otel_callreceipt as cr
from otel_callreceipt.integrations.audio import AgentAudio, CallerAudio
from otel_callreceipt.integrations.guard import Guard
from tests.audio.voices import frames, say, track

TONE = np.full(8000, 5000, np.int16)


@pytest.fixture
def call(clock, monkeypatch):
    """A call whose `edges` are what was recorded, each as (started or stopped, time, basis)."""
    call = cr.call("call-1")
    call.edges, record = [], call.record

    def spy(kind, at=None, **fields):
        if "basis" in fields:
            call.edges.append((kind.rpartition(".")[2], round(at, 3), fields["basis"]))
        record(kind, at=at, **fields)

    monkeypatch.setattr(call, "record", spy)
    return call


def times(call):
    return [time for _, time, _ in call.edges]


def test_leading_silence_and_long_holes_are_not_playback(call):
    agent = AgentAudio(call)
    agent.play(track(5, 8000, [(0.3, TONE), (1.5, TONE), (3, TONE)]), 8000, at=1)
    agent.close(9)
    assert times(call) == [1.3, 3.5, 4, 5]


def test_audio_queues_and_a_cut_drops_what_had_not_played(call):
    agent = AgentAudio(call)
    for _ in range(5):
        agent.play(TONE, 8000, at=1)
    agent.cut(2.5)
    agent.play(np.repeat(TONE, 2).tobytes(), 8000, channels=2, at=3)
    agent.close(9)
    assert times(call) == [1, 2.5, 3, 4]


def test_a_runtimes_time_stands_where_there_are_no_samples(call):
    caller = CallerAudio(call, detect=False)
    for mark, time in ((caller.started, 1), (caller.started, 1.5), (caller.stopped, 2)):
        mark(time)
    caller.close(3)
    assert call.edges == [("started", 1, "runtime"), ("stopped", 2, "runtime")]


def test_speech_at_the_hang_up_gets_its_stop(call):
    caller = CallerAudio(call)
    for frame, end in frames(track(2, 16000, [(1, say("I would like to book an appointment", 16000))]), 16000):
        caller.feed(frame, 16000, at=end)
    caller.close(2)
    assert times(call) == pytest.approx([1, 2], abs=0.03)


def test_push_to_talk_and_a_change_of_rate(call):
    caller, length = CallerAudio(call), len(say("Six seats please")) / 8000
    for pressed, rate in ((1, 8000), (6, 8000), (7.5, 16000)):
        for frame, end in frames(track(length + 0.2, rate, [(0.1, say("Six seats please", rate))], 15), rate):
            caller.feed(frame, rate, at=pressed + end)
    caller.close(10)
    assert times(call) == pytest.approx([start + part for start in (1.1, 6.1, 7.6) for part in (0, length)], abs=0.04)


@pytest.mark.parametrize("detect", [True, False])
@pytest.mark.parametrize("stall", [0.8, 2, 3.5, 4.9])
@pytest.mark.parametrize("before_the_stop", [0.3, -0.2, 1.6])
def test_frames_that_were_held_up_keep_their_times(call, detect, stall, before_the_stop):
    """A blocked event loop reads its backlog at once. Dated by that moment, a late reply would look prompt."""
    caller, stop = CallerAudio(call, detect=detect), 3 + len(say("Six seats please")) / 8000
    hints = [] if detect else [(3, caller.started), (stop, caller.stopped)]
    blocked = stop - before_the_stop
    for frame, end in frames(track(13, 8000, [(3, say("Six seats please"))], 15), 8000):
        now = max(end, blocked + stall + (end - blocked) / 50) if end > blocked else end
        caller.feed(frame, 8000, at=now)
        if hints and end > hints[0][0] + 0.2:
            hints.pop(0)[1](now - 0.2, behind=0.2)
    caller.close(13)
    assert times(call) == pytest.approx([3, stop], abs=0.04)


@pytest.mark.parametrize(("pcm", "rate"), [(b"odd", 8000), (bytes(320), 96000), ("text", 8000)])
def test_bad_audio_raises_nothing_and_gives_unknown(call, pcm, rate):
    CallerAudio(call).feed(pcm, rate)
    gates = call.close().gates
    assert (gates["interruption"].reason, gates["tool_effect"].status) == ("not_observed", "skipped")


async def test_the_guard_logs_once_without_content_and_lets_cancellation_through(call, caplog):
    guard = Guard(call)

    @guard
    async def handle(error):
        raise error

    with caplog.at_level(logging.DEBUG):
        assert await handle(ValueError("secret words")) is None
        assert guard(lambda: {}["secret words"])() is None
        with pytest.raises(asyncio.CancelledError):
            await handle(asyncio.CancelledError())
    (record,) = (record for record in caplog.records if record.levelname == "ERROR")
    assert "ValueError at test_live.py" in record.getMessage()
    assert "secret" not in caplog.text
    call.connected()
    call.close()
    assert (await call.closed()).verdict == "insufficient_evidence"


def run(code):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)


def test_a_missing_extra_is_named():
    error = run("import sys; sys.modules['soxr'] = None; import otel_callreceipt.integrations.twilio_media").stderr
    assert 'pip install ".[audio]"' in error


def test_onnxruntimes_telemetry_is_off_before_it_loads():
    code = """
import os, sys
from otel_callreceipt.integrations.audio import load_model
def stop_at_the_import(event, details):
    if event == "import" and details[0] == "onnxruntime":
        sys.exit("telemetry disabled: " + os.environ.get("ORT_DISABLE_TELEMETRY", "no"))
assert "onnxruntime" not in sys.modules
sys.addaudithook(stop_at_the_import)
load_model()
"""
    assert run(code).stderr.strip() == "telemetry disabled: 1"
