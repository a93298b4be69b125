"""A call's speech and playback edges from a recording that has each party on a channel of its own."""

import os
import re
import shutil
import sys
import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile

from ...core.errors import InputError
from ...core.events import KINDS, TERMINAL, Event, in_order, parse_events
from ...core.stream import Stream
from ..hosted.story import Told
from .channels import are_swapped
from .detector import Edge, SpeechDetector
from .live import AUDIO_GATES, NOTICE_SECONDS, near_speech
from .refine import is_cut
from .samples import MAX_RATE, MIN_RATE, Samples

MAX_HOURS = 24
_BLOCK_SECONDS = 2
_SAME = 0.9  # correlation above which two channels carry one signal
_WHY_NOT_MONO = ", and the caller cannot be told from the agent. Use the provider's stereo or dual-channel recording"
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
            audio = stack.enter_context(_OnePass(source := _open(path, stack)))
            channels = _channels(audio, caller_channel, agent_channel)
            heard = _detect(audio, *channels)
            if not _was_read_whole(audio, source, heard.length):
                raise InputError(
                    f"the audio that can be read ends at {heard.length:.1f} s, which does not fit the file's header "
                    "or size. Download it again, or convert it to WAV or FLAC"
                )
        return _alone(Path(path).stem, heard) if record is None else _merge(record, heard, offset_ms or 0, *channels)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: cannot be read as WAV, FLAC or MP3: {error.error_string}") from None


class _OnePass(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after every read, which makes the MP3 decoder drop audio."""
        return False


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
        raise InputError(f"is mono{_WHY_NOT_MONO}")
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


class _Heard(NamedTuple):
    caller: list[Edge]
    agent: list[Edge]
    cuts: list[float]  # when the agent's audio was cut off in mid-sound
    length: float  # in seconds, as all of these are

    def replies(self) -> int:
        """How many of the caller's utterances were followed by the agent's voice."""
        speech = [edge.time for edge in self.caller]
        passed = {bisect_right(speech, edge.time) for edge in self.agent if edge.started}
        return sum(count > 0 and count % 2 == 0 for count in passed)

    def events(self, origin_ms: float, declared: list[float]) -> list[Event]:
        """The edges on another clock. `declared` are the times at which a provider noticed an interruption."""
        speech = [edge.time for edge in self.caller]  # starts and stops, in turn
        playback = [edge.time for edge in self.agent]

        def stays_silent(time: float) -> bool:
            return bisect_right(playback, time + NOTICE_SECONDS) == bisect_right(playback, time)

        # A cut is the runtime's own declaration, made audible: the one sign that a short overlap was a barge-in.
        declared = declared + [time - 0.001 for time in self.cuts if stays_silent(time)]
        timed: list[tuple[float, Any]] = [
            (time, {"type": "user.interrupted"}) for time in declared if near_speech(speech, time)
        ]
        for party, edges in (("user.speech", self.caller), ("assistant.audio", self.agent)):
            for time, started, _ in edges:
                timed.append((time, {"type": party + (".started" if started else ".stopped"), "basis": "audio"}))
        return in_order(fields | {"t_ms": round(origin_ms + time * 1000, 3)} for time, fields in timed)


def _detect(audio: soundfile.SoundFile, *channels: int) -> _Heard:
    caller, agent = SpeechDetector(audio.samplerate), SpeechDetector(audio.samplerate)
    heard, products, length = _Heard([], [], [], 0), np.zeros((2, 2)), 0.0

    def keep(theirs: list[Edge], its: list[Edge]) -> None:
        heard.caller.extend(theirs)
        heard.agent.extend(its)
        heard.cuts.extend(edge.time for edge in its if not edge.started and is_cut(agent.tape, edge.time))

    for block in _blocks(audio, list(channels)):
        length += block.shape[1] / audio.samplerate
        if length > MAX_HOURS * 3600:
            raise InputError(f"is longer than the limit of {MAX_HOURS} hours")
        centred = block - block.mean(axis=1, keepdims=True)
        products += np.einsum("in,jn->ij", centred, centred)
        keep(caller.feed(block[0], length), agent.feed(block[1], length))
    if not length:
        raise InputError("holds no audio")
    keep(caller.finish(length), agent.finish(length))
    if heard.caller and products[0, 1] ** 2 > _SAME**2 * products[0, 0] * products[1, 1]:
        raise InputError(f"both channels carry the same sound, so it is mono saved as stereo{_WHY_NOT_MONO}")
    return heard._replace(length=length)


def _was_read_whole(audio: soundfile.SoundFile, source: BinaryIO, length: float) -> bool:
    # For a WAV file libsndfile says so only in its log. One that was streamed claims 2 GiB or more.
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", audio.extra_info, re.MULTILINE)
    if sizes and int(sizes[2]) + 4096 < int(sizes[1]) < 2**31 - 2**16:
        return False
    # It guesses the length of a variable-rate MP3 that has no header, and stops reading there.
    if audio.format == "MP3" and source.tell() + 4096 < source.seek(0, os.SEEK_END):
        return False
    return not (length + 1 < audio.frames / audio.samplerate * 0.98 < MAX_HOURS * 3600)


def _alone(name: str, heard: _Heard) -> Stream:
    """The recording stands for the whole call. It shows nothing of tools or outcomes."""
    end = round(heard.length * 1000, 3)
    events: list[Event] = [
        {"t_ms": 0, "type": "call.status", "status": "in-progress"},
        *heard.events(0, []),
        {"t_ms": end, "type": "call.status", "status": "completed"},
        {"t_ms": end, "type": "outcome.none"},
        {"t_ms": end, "type": "evidence.missing", "gate": "tool_effect"},
        {"t_ms": end, "type": "evidence.missing", "gate": "outcome"},
    ]
    return Stream(name, parse_events(events))


def _merge(record: Stream, heard: _Heard, offset_ms: float, caller: int, agent: int) -> Stream:
    """Put the audio on the record's clock. Every response and stop time still lies within the recording alone."""
    connected = [event["t_ms"] for event in record.events if event.get("status") == "in-progress"]
    if not connected:
        raise InputError("the provider's record does not say when the call connected, so the audio cannot be placed")
    origin = min(connected) + offset_ms
    end = round(origin + heard.length * 1000, 3)
    kept = [event for event in in_order(record.events) if not _is_timing(event)]
    ends = [event["t_ms"] for event in kept if event.get("status") in TERMINAL]
    transfers = [event["t_ms"] for event in kept if event["type"] == "call.transferred"]
    if ends and end - ends[0] > _SLACK_MS and not transfers:
        raise InputError(
            f"runs {(end - ends[0]) / 1000:.0f} s past the end of the provider's record. Check that both are of one "
            "call, and give a negative offset if the recording began before the call connected"
        )
    events = heard.events(
        origin, [(e["t_ms"] - origin) / 1000 for e in record.events if e["type"] == "user.interrupted"]
    )
    told = in_order([*record.events, *(record.rough_edges() if isinstance(record, Told) else ())])
    if are_swapped(events, told, origin, end):
        raise InputError(
            f"by the provider's record, channel {caller} is the agent and channel {agent} the caller. "
            f"Give --caller-channel {agent} --agent-channel {caller}"
        )
    partial = offset_ms > _SLACK_MS or min(ends + transfers, default=end) - end > _SLACK_MS
    # Providers count turns in their own ways, so only a wide difference shows that the audio lacks some.
    if partial or sum(event["type"] == "turn.reported" for event in record.events) > 2 * heard.replies():
        events += [{"t_ms": end, "type": "evidence.missing", "gate": gate} for gate in AUDIO_GATES]
    for event in kept:
        # Where the two ends differ, the recording's stands. Otherwise audio would be lost, or silence made up.
        ending = event.get("status") in TERMINAL or event["type"] == "call.transferred"
        moved = ending and event["t_ms"] >= end - (0 if transfers else _SLACK_MS)
        events.append({**event, "t_ms": end} if moved else event)
    return replace(record, events=parse_events(events))


def _is_timing(event: Event) -> bool:
    if event["type"] == "evidence.missing":
        return event["gate"] in AUDIO_GATES
    return set(KINDS[event["type"]].gates) <= set(AUDIO_GATES)
