"""Synthesized speech with known edges, and lines to put it on."""

import io
import shutil
import subprocess
from functools import cache

import numpy as np
import soundfile
import soxr

PHRASES = [
    "I would like to book an appointment",
    "Six seats please",
    "Wait, stop, that is the wrong day",
    "Yeah",
    "Friday at half past three",
    "Could you check the first of March",
    "No thanks",
    "Hold on a second, I need to ask my wife",
]
REPLY = "Certainly I can see several free times on that day and I will read each of them out for you now one by one"


@cache
def say(text, rate=8000, voice="en-us"):
    """A clip that begins and ends on a sample above 300."""
    if not shutil.which("espeak-ng"):
        import pytest

        pytest.skip("espeak-ng is not installed")
    wav = subprocess.run(["espeak-ng", "-v", voice, "-s", "160", "--stdout", text], capture_output=True, check=True)
    clip, native = soundfile.read(io.BytesIO(wav.stdout), dtype="int16")
    clip = soxr.resample(clip, native, rate)
    loud = np.flatnonzero(np.abs(clip) > 300)
    return clip[loud[0] : loud[-1] + 1]


def noise(count, rate, level, kind="white", seed=0):
    """`level` is the standard deviation. `hum` is rumble with mains hum on top, and `swell` rises and falls."""
    sound = np.random.default_rng(seed).normal(0, 1, count)
    if kind == "hum":
        spectrum = np.fft.rfft(sound) / np.sqrt(np.fft.rfftfreq(count, 1 / rate) + 30)
        sound = np.fft.irfft(spectrum, count)
        sound = sound / sound.std() + np.sin(np.arange(count) * 2 * np.pi * 120 / rate)
    elif kind == "swell":
        sound *= 1 + 0.3 * np.sin(np.arange(count) * 5 / rate)
    return sound / sound.std() * level


def track(seconds, rate, clips, level=0, kind="white", seed=0):
    """A line that carries each (start in seconds, clip)."""
    line = noise(round(seconds * rate), rate, level, kind, seed)
    for start, clip in clips:
        part = line[round(start * rate) :][: len(clip)]
        part += clip[: len(part)]
    return line.clip(-32767, 32767).astype(np.int16)


def spoken(rate, level=0, kind="white", voice="en-us", seed=0):
    """A line with every phrase on it, and the true (start, stop) of each."""
    clips, truth, at = [], [], 1.0
    for text in PHRASES:
        clip = say(text, rate, voice)
        clips.append((at, clip))
        truth.append((at, at + len(clip) / rate))
        at = truth[-1][1] + 1.213
    return track(at, rate, clips, level, kind, seed), truth


def frames(line, rate, seconds=0.02):
    """Each frame, with the position of its end."""
    size = round(rate * seconds)
    for start in range(0, len(line), size):
        frame = line[start : start + size]
        yield frame, (start + len(frame)) / rate


def to_mulaw(samples):
    out = io.BytesIO()
    soundfile.write(out, samples, 8000, format="RAW", subtype="ULAW")
    return out.getvalue()
