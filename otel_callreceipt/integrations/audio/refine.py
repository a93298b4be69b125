"""Moves a voice detector's rough edge to where the sound really rises from, or sinks into, the line's noise."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .samples import Floats, Samples
from .tape import Tape

_HOP = 0.008  # seconds between spectra, each of two hops
_BINS = slice(2, 60)  # 125 to 3,700 Hz at any sample rate
_CONTEXT = 0.9  # seconds heard on each side of the rough edge
_QUIETEST = 16  # spectra that stand for the noise
_NOISE_FLOOR = 6.0  # in sample units: a line is never taken for quieter than this
_EVIDENCE = 0.9  # mean log-likelihood ratio, of speech to noise, that steady noise does not reach
_RANGE = 10 ** (-35 / 10)  # echo and breath this far below the loudest moment are not speech
_SYLLABLE = 0.08
_PAUSE, _CLOSURE = 0.25, 0.12  # silence crossed to reach a syllable, and to reach a shorter sound


def refine(tape: Tape, rough: float, *, start: bool, reach: float, after: float) -> float | None:
    """The position of the edge, within `reach` seconds of `rough` and not before `after`.

    None if the samples show no such edge, as when other sound runs straight into the speech.
    """
    samples, offset = tape.between(rough - _CONTEXT, rough + _CONTEXT)
    runs = [(offset + begin, offset + end) for begin, end in _sounds(samples, tape.rate) if offset + end > after]
    if start:
        found = _follow([(-end, -begin) for begin, end in reversed(runs)], -rough)
        edge = None if found is None else max(-found, after)
    else:
        edge = _follow(runs, rough)
    return edge if edge is not None and abs(edge - rough) <= reach else None


def _follow(runs: list[tuple[float, float]], rough: float) -> float | None:
    """Where the speech nearest to `rough` ends. A start is the same search, backwards."""
    syllables = [run for run in runs if run[1] - run[0] >= _SYLLABLE] or runs
    if not syllables:
        return None
    edge = min(syllables, key=lambda run: max(run[0] - rough, rough - run[1]))[1]
    for begin, end in runs:
        if end > edge and begin - edge <= (_PAUSE if end - begin >= _SYLLABLE else _CLOSURE):
            edge = end
    return edge


def _sounds(samples: Samples, rate: int) -> list[tuple[float, float]]:
    """Stretches, in seconds, whose spectrum stands out from that of the quietest moments."""
    hop = round(rate * _HOP)
    if len(samples) < hop * 2 * _QUIETEST:
        return []
    taper = np.hanning(2 * hop).astype(np.float32)
    frames = sliding_window_view(samples, 2 * hop)[::hop] * (taper / np.linalg.norm(taper))
    power = np.abs(np.fft.rfft(frames)[:, _BINS]) ** 2 * (8000 / rate) + _NOISE_FLOOR**2
    ratio = np.maximum(power / _noise(power), 1)
    level = power.sum(axis=1)
    sounding = ((ratio - 1 - np.log(ratio)).mean(axis=1) > _EVIDENCE) & (level > level.max() * _RANGE)
    changes = np.flatnonzero(np.diff(sounding, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [((begin + 1) * hop / rate, end * hop / rate) for begin, end in changes if end - begin > 1]


def _noise(power: Floats) -> Floats:
    # Loudness is judged over several spectra, or the choice would favour the noise's own low moments.
    loudness = np.convolve(np.log(power).mean(axis=1), np.ones(5), "valid")
    quietest = np.argpartition(loudness, _QUIETEST)[:_QUIETEST] + 2
    spectrum = power[quietest].mean(axis=0)
    smooth = np.convolve(np.pad(spectrum, 2, "edge"), np.ones(5) / 5, "valid")
    noise: Floats = np.maximum(spectrum, smooth)
    return noise
