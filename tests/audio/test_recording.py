import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile

import otel_callreceipt as cr
from otel_callreceipt.core.stream import Stream
from otel_callreceipt.integrations import elevenlabs, retell, vapi
from otel_callreceipt.integrations.audio import recording
from otel_callreceipt.integrations.audio.recording import read_recording
from tests.audio.voices import PHRASES, REPLY, say, track
from tests.providers import payloads as p

EPOCH = 1_790_000_000_000


def conversation(rate=8000, over="Wait, stop, that is the wrong day", stops_after=0.25):
    """The reply starts 700 ms after the question, at 3.7 s. The caller speaks over it at 5.5 s."""
    question, reply = say("I would like to book an appointment", rate), say(REPLY, rate, "en-gb")
    if stops_after:
        reply = reply[: round((1.8 + stops_after) * rate)]
    caller = track(11, rate, [(3 - len(question) / rate, question), (5.5, say(over, rate))], 100)
    return np.stack([caller, track(11, rate, [(3.7, reply)], 10, seed=1)], axis=1)


def save(audio, rate=8000, name="call.wav", **options):
    soundfile.write(name, audio, rate, **options)
    return name


def judged(path, **options):
    return cr.evaluate(read_recording(path, **options).events, cr.Policy(max_silence_ms=10_000)).to_dict()


def record(*more, length_ms=11_000):
    events = [
        {"t_ms": -4000, "type": "call.status", "status": "ringing"},
        {"t_ms": 0, "type": "call.status", "status": "in-progress"},
        {"t_ms": 1, "type": "outcome.none"},
        {"t_ms": 3700, "type": "user.speech.stopped", "basis": "reported"},
        {"t_ms": length_ms, "type": "turn.reported", "latency_ms": 5000},
        {"t_ms": length_ms, "type": "evidence.missing", "gate": "interruption"},
        {"t_ms": length_ms, "type": "call.status", "status": "completed"},
    ]
    return Stream("provider-id", [event | {"t_ms": EPOCH + event["t_ms"]} for event in (*events, *more)], "booking")


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [("call.wav", 8000, "ULAW"), ("call.wav", 8000, "ALAW"), ("call.wav", 16000, "FLOAT"),
     ("call.wav", 48000, "PCM_24"), ("call.wav", 11025, "PCM_U8"),
     ("call.flac", 24000, None), ("call.mp3", 8000, None), ("call.MP3", 44100, None)],
)  # fmt: skip
def test_every_format_gives_the_same_times(name, rate, subtype):
    receipt = judged(save(conversation(rate) / 32768, rate, name, subtype=subtype))
    assert receipt["response_ms"] == pytest.approx([700], abs=30)
    assert receipt["interrupt_stop_ms"] == pytest.approx([250], abs=30)


def test_a_recording_alone_proves_timing_and_nothing_about_tools_or_outcomes():
    receipt = judged(save(conversation()))
    assert [gate["status"] for gate in receipt["gates"].values()] == ["pass", "pass", "pass", "unknown", "unknown"]
    assert read_recording("call.wav").call_id == "call"


def test_an_ignored_barge_in_a_backchannel_and_a_short_barge_in_are_told_apart():
    assert judged(save(conversation(stops_after=None)))["verdict"] == "barge_in_failed"
    assert judged(save(conversation(over="Yeah", stops_after=None)))["gates"]["interruption"]["status"] == "skipped"
    assert judged(save(conversation(over="Yeah", stops_after=0.6)))["interrupt_stop_ms"] == pytest.approx([600], abs=30)


def test_a_backchannel_as_the_agent_ends_its_sentence_is_no_barge_in():
    audio = conversation(over="Yeah", stops_after=0.6).astype(float)
    audio[round(5.95 * 8000) :, 1] *= np.exp(-np.arange(len(audio) - round(5.95 * 8000)) / 240)
    assert judged(save(audio / 32768))["interrupt_stop_ms"] == []


def test_a_choice_of_channels():
    audio = conversation()
    expected = judged(save(audio))
    assert judged(save(audio[:, ::-1]), caller_channel=1) == expected
    assert judged(save(audio[:, [1, 1, 0]]), caller_channel=2, agent_channel=1) == expected


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda audio: audio[:, 0], {}, "is mono, and the caller cannot be told from the agent"),
        (lambda audio: audio[:, [0, 0]], {}, "mono saved as stereo"),
        (lambda audio: audio[:, [0, 0]] // np.array([1, -2], np.int16), {}, "mono saved as stereo"),
        (lambda audio: audio[:, [0, 1, 1]], {}, "has 3 channels"),
        (lambda audio: audio[:0], {}, "holds no audio"),
        (lambda audio: audio, {"caller_channel": 2}, "two different channels, from 0 to 1"),
        (lambda audio: audio, {"agent_channel": 0}, "two different channels"),
        (lambda audio: audio, {"offset_ms": 5}, "needs a provider's record"),
        (lambda audio: audio, {"record": Stream("x", [])}, "does not say when the call connected"),
        (lambda audio: audio, {"record": record(length_ms=2000)}, "runs 9 s past the end"),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(cr.InputError, match=f"^call.wav: .*{message}"):
        read_recording(save(change(conversation())), **options)


def test_files_that_are_not_usable_audio(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "empty.wav").touch()
    for name in (cut := ["cut.flac", "cut.wav", "cut.mp3"]):
        data = (tmp_path / save(conversation(), name=name)).read_bytes()
        (tmp_path / name).write_bytes(data[: len(data) // 2])
    save(conversation(), 96000, "fast.wav")
    save(conversation()[:, [0, 0]], name="joint.mp3")
    for name in ("text.wav", "empty.wav", *cut, "fast.wav", "joint.mp3", "absent.wav", "."):
        with pytest.raises(cr.InputError, match=f"^{name}: "):
            read_recording(name)


def test_a_wav_that_was_streamed_has_no_length_in_its_header(tmp_path):
    expected, data = judged(save(conversation())), bytearray((tmp_path / "call.wav").read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    (tmp_path / "call.wav").write_bytes(data)
    assert judged("call.wav") == expected


@pytest.mark.parametrize("length_ms", [7000, 11_000, 15_000])
def test_audio_replaces_a_providers_timing_even_where_the_ends_differ(length_ms):
    merged = read_recording(save(conversation()), record=record(length_ms=length_ms))
    receipt = cr.evaluate(merged.events)
    assert (merged.call_id, merged.workflow, receipt.verdict) == ("provider-id", "booking", "healthy")
    assert receipt.to_dict()["response_ms"] == judged("call.wav")["response_ms"]


def test_merging_keeps_what_audio_cannot_show():
    unseen = {"t_ms": 9000, "type": "evidence.missing", "gate": "tool_effect"}
    assert judged(save(conversation()), record=record(unseen))["gates"]["tool_effect"]["status"] == "unknown"


@pytest.mark.parametrize(
    "options", [{"record": record(length_ms=60_000)}, {"record": record(length_ms=31_000), "offset_ms": 20_000}]
)
def test_a_recording_of_part_of_the_call_cannot_pass(options):
    assert judged(save(conversation()), **options)["gates"]["interruption"]["reason"] == "not_observed"


def test_an_offset_places_the_audio_among_the_tools():
    tool = {"t_ms": 1200, "type": "tool.attempted", "operation_id": "a", "action": "look", "read_only": True}
    policy, path = cr.Policy(max_first_response_ms=100, max_tool_response_ms=800), save(conversation())
    for offset_ms, status in ((-2000, "pass"), (2000, "fail")):
        events = read_recording(path, record=record(tool), offset_ms=offset_ms).events
        assert cr.evaluate(events, policy).gates["turn_timing"].status == status


def test_a_providers_notice_counts_only_where_the_caller_spoke():
    path = save(conversation(over="Yeah", stops_after=None))
    for time, verdict in ((5900, "barge_in_failed"), (8500, "healthy")):
        assert judged(path, record=record({"t_ms": time, "type": "user.interrupted"}))["verdict"] == verdict


def test_memory_does_not_grow_with_the_audio():
    path = save(np.tile(conversation(), (20, 1)))
    read_recording(save(conversation(), name="warm-up.wav"))
    tracemalloc.start()
    events = read_recording(path).events
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(cr.evaluate(events).interruptions) == 20
    assert peak < 3_000_000  # the file has 7 MB


def test_the_command_reads_a_file_or_a_pipe(cli, tmp_path):
    result = cli("replay", save(conversation()[:, ::-1]), "--from", "audio", "--caller-channel", 1, "--json")
    assert json.loads(result.stdout)["interrupt_stop_ms"] == pytest.approx([250], abs=30)
    command = [sys.executable, "-m", "otel_callreceipt", "replay", "-", "--from", "audio", "--json"]
    piped = subprocess.run(command, input=(tmp_path / save(conversation())).read_bytes(), capture_output=True)
    assert json.loads(piped.stdout)["response_ms"] == json.loads(result.stdout)["response_ms"]
    mono = cli("replay", save(conversation()[:, 0]), "--from", "audio")
    assert (mono.returncode, "is mono" in mono.stderr) == (2, True)


def test_an_mp3_that_would_be_read_only_in_part_is_refused(tmp_path):
    """Without its header, a variable-rate file's length is guessed from a first frame that is larger than most."""
    audio = conversation(44100) / 32768
    audio[:4410] = np.random.default_rng(0).normal(0, 0.2, (4410, 2))
    data = (tmp_path / save(audio, 44100, "call.mp3")).read_bytes()
    (tmp_path / "call.mp3").write_bytes(data[data.index(data[:2], data.index(b"Xing")) :])
    assert soundfile.info("call.mp3").duration < 10
    with pytest.raises(cr.InputError, match="convert it to WAV"):
        read_recording("call.mp3")


def test_an_mp3_is_decoded_in_one_pass(capfd):
    """After a seek the decoder lacks the bits that earlier frames hold: it drops audio, and says so on stderr."""
    audio = np.tile(conversation(16000), (3, 1)) / 32768
    save(audio, 16000, "call.mp3", compression_level=0.9, bitrate_mode="CONSTANT")
    save(soundfile.read("call.mp3")[0], 16000, subtype="FLOAT")
    with recording._OnePass("call.mp3") as mp3, recording._OnePass("call.wav") as wav:
        decoded, whole = (np.hstack(list(recording._blocks(file, [0, 1]))) for file in (mp3, wav))
    assert np.abs(decoded - whole).max() <= 1
    read_recording(save(audio, 16000, "variable.mp3"))
    assert not capfd.readouterr().err


def test_turns_that_the_provider_timed_and_the_audio_lacks_are_not_passed():
    """The reply that the provider timed at 5 s is not in this recording, where the caller only says a word."""
    asked = track(11, 8000, [(2, say("Yeah"))], 100)
    audio = np.stack([asked, track(11, 8000, [(0.2, say(REPLY))], 10, seed=1)], axis=1)
    gates = judged(save(audio), record=record())["gates"]
    assert gates["turn_timing"] == gates["interruption"] == {"status": "unknown", "reason": "not_observed"}


def dialogue():
    """Five turns, as audio and as (whether the caller spoke, start, stop) in seconds."""
    texts = [text for turn in zip(PHRASES[:5], [REPLY, *PHRASES[5:], REPLY], strict=True) for text in turn]
    said, clips, at = [], ([], []), 0.5
    for number, text in enumerate(texts):
        clips[number % 2].append((at, clip := say(text, voice="en-gb" if number % 2 else "en-us")))
        said.append((number % 2 == 0, at, at + len(clip) / 8000))
        at = said[-1][2] + 0.8
    return np.stack([track(at, 8000, each, 10, seed=seed) for seed, each in enumerate(clips)], axis=1), said


def transcribed(provider, said):
    """A provider's record in which each party speaks at these times."""
    end, kind = said[-1][2] + 0.8, provider.__name__.rpartition(".")[2]
    if kind == "vapi":
        times = [{"role": "user" if user else "bot", "time": p.START + 1000 * start} for user, start, _ in said]
        messages = [each | {"endTime": p.START + 1000 * stop} for each, (*_, stop) in zip(times, said, strict=True)]
        return p.vapi_report(artifact={"messages": messages}, endedAt=p.iso(p.START + 1000 * end))
    roles = [({"role": "user" if user else "agent"}, start, stop) for user, start, stop in said]
    if kind == "retell":
        entries = [role | {"words": [{"start": start, "end": stop}]} for role, start, stop in roles]
        return p.retell(transcript_with_tool_calls=entries, end_timestamp=p.START + 1000 * end)
    entries = [role | {"message": "SECRET", "time_in_call_secs": int(start)} for role, start, _ in roles]
    return p.elevenlabs(turns=(), more=entries, call_duration_secs=int(end))


@pytest.mark.parametrize("provider", [vapi, retell, elevenlabs])
def test_channels_that_the_record_shows_to_be_swapped_are_refused_whatever_the_offset(provider):
    audio, said = dialogue()
    (told,) = provider.translate(transcribed(provider, said))
    right, swapped = save(audio), save(audio[:, ::-1], name="swapped.wav")
    for offset_ms in (0, -2500, 2500):  # by a turn or so, which puts each party's speech on the other's
        assert judged(right, record=told, offset_ms=offset_ms)["response_ms"] == pytest.approx([800] * 5, abs=60)
        with pytest.raises(cr.InputError, match="Give --caller-channel 1 --agent-channel 0"):
            read_recording(swapped, record=told, offset_ms=offset_ms)
    assert judged(swapped, record=told, caller_channel=1) == judged(right, record=told)
    with pytest.raises(cr.InputError, match="Give --caller-channel 0 --agent-channel 1"):
        read_recording(right, record=told, caller_channel=1)


def test_a_record_of_events_shows_a_swap_too():
    audio = dialogue()[0]
    with pytest.raises(cr.InputError, match="channel 0 is the agent and channel 1 the caller"):
        read_recording(save(audio[:, ::-1], name="swapped.wav"), record=read_recording(save(audio)))
