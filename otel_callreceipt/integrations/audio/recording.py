"""A call's speech and playback edges from a recording that has each party on a channel of its own."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from ...core.errors import InputError
from ...core.events import KINDS, TERMINAL, Event, parse_events
from ...core.stream import Stream
from .detector import Edge, SpeechDetector
from .live import AUDIO_GATES
from .samples import MAX_RATE, MIN_RATE, Samples

MAX_HOURS = 24
_BLOCK_SECONDS = 2
_SAME = 0.9  # correlation above which two channels carry one signal
_SLACK_MS = 5000  # by which a recording and a provider's record may disagree on the length of the call


def read_recording(
    path: str,
    *,
    caller_channel: int = 0,
    agent_channel: int | None = None,
    record: Stream | None = None,
    offset_ms: float | None = None,
) -> Stream:
    """The call in a WAV, FLAC or MP3 file, or on standard input for `-`. Channels count from 0.

    `record` is a provider's account of the same call, whose timing the audio replaces. The recording is taken to
    begin `offset_ms` after that call connected.
    """
    if offset_ms is not None and (record is None or not isfinite(offset_ms) or abs(offset_ms) > MAX_HOURS * 3.6e6):
        raise InputError(f"{path}: an offset needs a provider's record of the call, and is at most {MAX_HOURS} hours")
    try:
        with ExitStack() as stack:
            audio = stack.enter_context(soundfile.SoundFile(_open(path, stack)))
            caller, agent, length = _detect(audio, *_channels(audio, caller_channel, agent_channel))
        if record is not None:
            return _merge(record, caller, agent, length, offset_ms or 0)
        events: list[Event] = [{"t_ms": 0, "type": "call.status", "status": "in-progress"}]
        events += _edges(caller, agent, 0, length)
        events.append({"t_ms": length, "type": "call.status", "status": "completed"})
        events += [{"t_ms": length, "type": "evidence.missing", "gate": gate} for gate in ("tool_effect",)]
        events.append({"t_ms": length, "type": "outcome.pending"})
        return Stream(Path(path).stem, parse_events(events))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: cannot be read as WAV, FLAC or MP3: {error.error_string}") from None


def _open(path: str, stack: ExitStack) -> BinaryIO:
    source = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if source.seekable():
        return source
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, copy)
    copy.seek(0)
    return copy


def _channels(audio: soundfile.SoundFile, caller: int, agent: int | None) -> tuple[int, int]:
    if audio.channels == 1:
        raise InputError(
            "is mono, so the caller cannot be told from the agent when both speak. Use the provider's stereo or "
            "dual-channel recording"
        )
    if not MIN_RATE <= audio.samplerate <= MAX_RATE:
        raise InputError(f"its sample rate is {audio.samplerate} Hz, and must be from {MIN_RATE} to {MAX_RATE}")
    if agent is None:
        if audio.channels > 2:
            raise InputError(f"has {audio.channels} channels, so say which is the caller's and which the agent's")
        agent = 0 if caller else 1
    if caller == agent or not (0 <= caller < audio.channels and 0 <= agent < audio.channels):
        raise InputError(f"the caller and the agent need two different channels, from 0 to {audio.channels - 1}")
    return caller, agent


def _blocks(audio: soundfile.SoundFile, channels: list[int]) -> Iterator[Samples]:
    while len(block := audio.read(audio.samplerate * _BLOCK_SECONDS, dtype="float32")):
        yield (np.nan_to_num(block[:, channels]).clip(-1, 1).T * 32767).round().astype(np.int16)


def _detect(audio: soundfile.SoundFile, *channels: int) -> tuple[list[Edge], list[Edge], float]:
    """Each party's edges, and the length in milliseconds."""
    detectors = [SpeechDetector(audio.samplerate) for _ in channels]
    edges: list[list[Edge]] = [[], []]
    products, count = np.zeros((2, 2)), 0
    for block in _blocks(audio, list(channels)):
        count += block.shape[1]
        if count > MAX_HOURS * 3600 * audio.samplerate:
            raise InputError(f"is longer than the limit of {MAX_HOURS} hours")
        centred = block - block.mean(axis=1, keepdims=True)
        products += np.einsum("in,jn->ij", centred, centred)
        for found, detector, samples in zip(edges, detectors, block, strict=True):
            found += detector.feed(samples, count / audio.samplerate)
    if not count:
        raise InputError("holds no audio")
    for found, detector in zip(edges, detectors, strict=True):
        found += detector.finish(count / audio.samplerate)
    if any(edges) and products[0, 1] ** 2 > _SAME**2 * products[0, 0] * products[1, 1]:
        raise InputError(
            "both channels carry the same sound, so it is mono saved as stereo and the caller cannot be told from "
            "the agent. Use the provider's stereo or dual-channel recording"
        )
    return edges[0], edges[1], round(count / audio.samplerate * 1000, 3)


def _edges(caller: list[Edge], agent: list[Edge], origin: float, length: float) -> list[Event]:
    events: list[Event] = [
        {
            "t_ms": round(origin + min(edge.time * 1000, length), 3),
            "type": party + (".started" if edge.started else ".stopped"),
            "basis": "audio",
        }
        for party, edges in (("user.speech", caller), ("assistant.audio", agent))
        for edge in edges
    ]
    return sorted(events, key=lambda event: event["t_ms"])


def _merge(record: Stream, caller: list[Edge], agent: list[Edge], length: float, offset_ms: float) -> Stream:
    """Put the audio on the record's clock. Every response and stop time still lies within the recording alone."""
    connected = [event["t_ms"] for event in record.events if event.get("status") == "in-progress"]
    if not connected:
        raise InputError("the provider's record does not say when the call connected, so the audio cannot be placed")
    origin = min(connected) + offset_ms
    end = origin + length
    kept = [event for event in record.events if not _is_timing(event)]
    ends = [event["t_ms"] for event in kept if event.get("status") in TERMINAL]
    transfers = [event["t_ms"] for event in kept if event["type"] == "call.transferred"]
    if ends and end - min(ends) > _SLACK_MS and not transfers:
        raise InputError(
            f"runs {(end - min(ends)) / 1000:.0f} s past the end of the provider's record. Check that both are of one "
            "call, and give a negative offset if the recording began before the call connected"
        )
    events = _edges(caller, agent, origin, length)
    if offset_ms > _SLACK_MS or min(ends + transfers, default=end) - end > _SLACK_MS:  # a part was not recorded
        events += [{"t_ms": end, "type": "evidence.missing", "gate": gate} for gate in AUDIO_GATES]
    for event in kept:
        # The two ends differ by the provider's delay. The recording's stands, or the gap would count as silence.
        events.append({**event, "t_ms": end} if event.get("status") in TERMINAL and not transfers else event)
    return replace(record, events=parse_events(events))


def _is_timing(event: Event) -> bool:
    if event["type"] == "evidence.missing":
        return event["gate"] in AUDIO_GATES
    return set(KINDS[event["type"]].gates) <= set(AUDIO_GATES)
