import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from otel_callreceipt.integrations.audio import SpeechDetector, from_alaw, from_mulaw
from otel_callreceipt.integrations.audio.detector import Refiner
from otel_callreceipt.integrations.audio.tape import KEEP_SECONDS, Tape
from tests.audio.voices import frames, noise, say, spoken, to_mulaw, track


def detect(line, rate, seconds=0.02, delay=lambda end: 0):
    detector, edges = SpeechDetector(rate), []
    for frame, end in frames(line, rate, seconds):
        edges += detector.feed(frame, end + delay(end))
    return edges + detector.finish(end + delay(end))


def hinted(line, rate, truth):
    """A runtime's detector: as late as Pipecat's was measured to be, and noticed 0.2 s after that."""
    late, refiner, edges = np.random.default_rng(0), Refiner(rate), []
    hints = [
        hint for a, b in truth for hint in ((a + late.uniform(0.04, 0.3), True), (b + late.uniform(0, 0.1), False))
    ]
    for frame, end in frames(line, rate):
        edges += refiner.add(frame.tobytes(), end)
        if hints and hints[0][0] + 0.2 <= end:
            time, started = hints.pop(0)
            edges += refiner.hint(time, started=started)
    return edges + refiner.finish(end)


def utterances(edges):
    joined = []
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        begin = joined.pop()[0] if joined and start.time - joined[-1][1] < 0.4 else start.time
        joined.append((begin, stop.time))
    return np.array(joined)


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize(
    ("rate", "level", "kind"),
    [(8000, 0, "white"), (8000, 300, "white"), (8000, 400, "hum"), (16000, 300, "white"), (22050, 15, "white"),
     (44100, 600, "white"), (48000, 15, "white")],
)  # fmt: skip
def test_edges_are_within_30_ms_at_the_median_and_80_at_p95(own, rate, level, kind):
    errors = []
    for seed, voice in enumerate(["en-us", "en-gb+f3", "en-us+m3"]):
        line, truth = spoken(rate, level, kind, voice, seed)
        edges = detect(line, rate) if own else hinted(line, rate, truth)
        assert all(edge.from_samples for edge in edges)
        errors += np.abs(utterances(edges) - truth).ravel().tolist()
    assert np.median(errors) <= 0.03
    assert np.percentile(errors, 95) <= 0.08


def test_noise_tones_and_bursts_are_not_speech():
    tone = 6000 * np.sin(np.arange(4000) * 0.6) + 6000 * np.sin(np.arange(4000) * 1.05)
    sounds = [(1, noise(3000, 8000, 4000)), (3, tone), (5, np.full(20, 20000))]
    assert detect(track(7, 8000, sounds, 1000, "hum"), 8000) == []


def test_a_quiet_caller():
    clip = say("I would like to book an appointment")
    edges = detect(track(4, 8000, [(1, clip / 10)], 15), 8000)
    assert utterances(edges) == pytest.approx(np.array([[1, 1 + len(clip) / 8000]]), abs=0.03)


@settings(max_examples=15)
@given(st.floats(0.005, 2), st.sampled_from([8000, 11025, 24000]))
def test_the_size_of_the_frames_does_not_matter(seconds, rate):
    clip = say("Could you check the first of March", rate)
    edges = detect(track(5, rate, [(1, clip)], 50), rate, seconds)
    assert utterances(edges) == pytest.approx(np.array([[1, 1 + len(clip) / rate]]), abs=0.03)


def test_a_stall_moves_no_edge_and_a_gap_moves_those_after_it():
    clip = say("No thanks")
    line, length = track(6, 8000, [(1, clip), (4, clip)], 50), len(clip) / 8000
    edges = detect(line, 8000, delay=lambda end: 1.4 - end if 0.8 < end < 1.4 else 10 * (end > 3))
    assert utterances(edges) == pytest.approx(np.array([[1, 1 + length], [14, 14 + length]]), abs=0.03)


@settings(max_examples=40)
@example([(0, 1, True)])
@given(st.lists(st.tuples(st.floats(0, 1.5), st.floats(-5, 1), st.booleans()), max_size=8))
def test_any_hints_give_edges_that_alternate_in_order(hints):
    line, refiner, edges, now = spoken(8000, 100)[0], Refiner(8000), [], 0
    for wait, offset, started in hints:
        edges += refiner.add(line[round(now * 8000) : round((now + wait) * 8000)].tobytes(), now := now + wait)
        edges += refiner.hint(now + offset, started=started)
    edges += refiner.finish(now)
    assert [edge.started for edge in edges] == [True, False] * (len(edges) // 2)
    assert [edge.time for edge in edges] == sorted(edge.time for edge in edges)


def test_only_seconds_of_audio_are_kept():
    tape = Tape(8000)
    for count in range(1000):
        tape.add(bytes(320), count / 50)
    assert len(tape.between(0, tape.end)[0]) <= (KEEP_SECONDS + 0.1) * 8000


def test_g711():
    assert from_mulaw(b"\xff\x00\x80").tolist() == [0, -32124, 32124]
    assert from_alaw(b"\xd5\x2a\xaa").tolist() == [8, -32256, 32256]
    assert from_mulaw(to_mulaw(say("Yeah"))) == pytest.approx(say("Yeah"), rel=0.07, abs=16)
