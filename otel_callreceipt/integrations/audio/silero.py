"""How likely it is that each 32 ms of a stream is speech, by the Silero VAD model.

The model file is unchanged from silero-vad 6.3 (MIT; see silero_vad.LICENSE). That package requires torch, which
the model itself does not need.
"""

import os
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from .samples import Floats, Samples

_RATE, _WINDOW, _CONTEXT = 16000, 512, 64
WINDOW_SECONDS = _WINDOW / _RATE
_BATCH_SECONDS = 0.25  # one run over several windows costs little more than a run over one


@cache
def load_model() -> Any:
    """The model, shared by all calls. Loading blocks for a moment, so servers do it before their first call."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # official builds report to their vendor otherwise
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    model = files(__package__).joinpath("silero_vad_16k_sequence.onnx").read_bytes()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Silero:
    def __init__(self, rate: int) -> None:
        self._model = load_model()
        self._resampler = soxr.ResampleStream(rate, _RATE, 1, quality="LQ") if rate != _RATE else None
        self._batch = rate * _BATCH_SECONDS
        self._waiting: list[Samples] = []
        self._count = 0
        self._rest: Floats = np.zeros(_CONTEXT, np.float32)
        self._state = [np.zeros((1, 1, 128), np.float32)] * 2

    def scores(self, samples: Samples, *, last: bool = False) -> list[float]:
        """Probabilities for the next windows of the stream. Often none, as samples wait for a batch."""
        self._waiting.append(samples)
        self._count += len(samples)
        if self._count < self._batch and not last:
            return []
        audio = np.concatenate(self._waiting).astype(np.float32) / np.float32(32768)
        self._waiting, self._count = [], 0
        if self._resampler:
            audio = self._resampler.resample_chunk(audio, last=last)
        audio = np.concatenate([self._rest, audio])
        whole = (len(audio) - _CONTEXT) // _WINDOW
        self._rest = audio[whole * _WINDOW :]
        if not whole:
            return []
        windows = np.ascontiguousarray(sliding_window_view(audio, _CONTEXT + _WINDOW)[::_WINDOW])
        inputs = {"input": windows, "h": self._state[0], "c": self._state[1]}
        probabilities, *self._state = self._model.run(["speech_probs", "hn", "cn"], inputs)
        scores: list[float] = probabilities.ravel().tolist()
        return scores
