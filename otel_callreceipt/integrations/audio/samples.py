"""Audio as 16-bit samples."""

import io
from functools import cache
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

Samples = NDArray[np.int16]
Floats = NDArray[np.floating[Any]]
Pcm = bytes | bytearray | memoryview | Samples  # 16-bit, in the machine's byte order, channels interleaved

MIN_RATE, MAX_RATE = 8000, 48000


def mono(pcm: Pcm, channels: int = 1) -> Samples:
    samples = pcm if isinstance(pcm, np.ndarray) else np.frombuffer(pcm, np.int16)
    return samples if channels == 1 else samples.reshape(-1, channels).mean(axis=1).astype(np.int16)


@cache
def _table(law: str) -> Samples:
    codes = io.BytesIO(bytes(range(256)))
    table: Samples = soundfile.read(codes, dtype="int16", samplerate=8000, channels=1, format="RAW", subtype=law)[0]
    return table


def from_mulaw(data: bytes) -> Samples:
    return _table("ULAW").take(np.frombuffer(data, np.uint8))


def from_alaw(data: bytes) -> Samples:
    return _table("ALAW").take(np.frombuffer(data, np.uint8))
