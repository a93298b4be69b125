"""Moves a voice detector's rough edge to where the sound really rises from, or sinks into, the line's noise."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from .samples import Floats, Samples
from .tape import Tape

CONTEXT = 0.9  # seconds heard on each side of the rough edge
_HOP = 0.008  # seconds between spectra, each of two hops. The counts below are of spectra.
_BINS = slice(2, 60)  # 125 to 3,700 Hz at any sample rate
_QUIETEST = 16  # stand for the noise at first
_NOISE_FLOOR = 6.0  # in sample units: a line is never taken for quieter than this
_EVIDENCE = 1.4  # mean log-likelihood ratio, of speech to noise, that steady noise does not reach
# Echo and breath are not speech: they are both weaker than this level, and this far below the loudest moment.
_WEAK, _RANGE = 90.0, 10 ** (-31 / 10)
_SYLLABLE = 10
_PAUSE, _CLOSURE = 30, 14  # silence crossed to reach a syllable, and to reach a shorter sound
_STEADY = 1.6  # how much more the noise may vary over a syllable than chance would have it
_FAINT = 28  # the longest "f" or "s" to look for under the noise
_FAINT_RISE, _FAINT_TOTAL = 0.9, 5  # what it must add to each spectrum, and to all, in deviations of the noise


def refine(tape: Tape, rough: float, *, start: bool) -> float | None:
    """The position at which the speech nearest to `rough` starts or stops. None if no sound stands out."""
    samples, offset = tape.between(rough - CONTEXT, rough + CONTEXT)
    hop = round(tape.rate * _HOP)
    if len(samples) < hop * 2 * _QUIETEST:
        return None
    power, step = _spectra(samples, hop, tape.rate), hop / tape.rate
    near = (rough - offset) / step - 1
    if start:  # the same search, backwards
        last = _last_sound(power[::-1], len(power) - 1 - near)
        return None if last is None else offset + (len(power) - last) * step
    last = _last_sound(power, near)
    return None if last is None else offset + (last + 1) * step


def is_cut(tape: Tape, stop: float) -> bool:
    """Whether sound that stops at this position fell from a speaking level to silence at once. Speech dies away."""
    samples, hop = tape.between(stop - 0.5, stop + 0.06)[0], tape.rate // 100
    energy = (samples[len(samples) % hop :].reshape(-1, hop).astype(np.float32) ** 2).mean(axis=1)
    return any(
        energy[last] > energy.mean() / 30 and energy[last] > 300 * energy[last + 2 :].max()
        for last in range(max(len(energy) - 9, 0), len(energy) - 3)
    )


@cache
def _taper(length: int) -> Floats:
    taper = np.hanning(length).astype(np.float32)
    return taper / np.linalg.norm(taper)


def _spectra(samples: Samples, hop: int, rate: int) -> Floats:
    hops = samples[: len(samples) // hop * hop].reshape(-1, hop)
    frames = np.concatenate([hops[:-1], hops[1:]], axis=1) * _taper(2 * hop)
    size = round(2 * hop / 32) * 32  # odd lengths, as at 44.1 kHz, are slow
    power: Floats = np.abs(np.fft.rfft(frames, size)[:, _BINS]) ** 2 * (8000 / rate) + _NOISE_FLOOR**2
    return power


def _last_sound(power: Floats, near: float) -> int | None:
    ratio = np.maximum(power / _noise(power, power[max(round(near), 0) :]), 1)
    level = power.mean(axis=1) - _NOISE_FLOOR**2
    in_range = level > min(_WEAK**2, level.max() * _RANGE)
    evidence = (ratio - 1 - np.log(ratio)).mean(axis=1)
    sounding = (evidence > _EVIDENCE) & in_range
    changes = np.flatnonzero(np.diff(sounding, prepend=False, append=False)).reshape(-1, 2).tolist()
    runs: list[list[int]] = [run for run in changes if run[1] - run[0] > 1]
    if not runs:
        return None
    syllables = [run for run in runs if run[1] - run[0] >= _SYLLABLE] or runs
    edge = min(syllables, key=lambda run: max(run[0] - near, near - run[1]))[1]
    for begin, end in runs:
        if end > edge and begin - edge <= (_PAUSE if end - begin >= _SYLLABLE else _CLOSURE):
            edge = end
    return edge - 1 + _faint(power, sounding, in_range, edge)


def _noise(power: Floats, beyond: Floats) -> Floats:
    """The spectrum of the quietest moments, raised to the usual one beyond the edge where the noise wavers."""
    # Loudness is judged over several spectra, or the choice would favour the noise's own low moments.
    loudness = np.convolve(np.log(power).mean(axis=1), np.ones(5), "valid")
    spectrum = power[np.argpartition(loudness, _QUIETEST)[:_QUIETEST] + 2].mean(axis=0)
    smooth = np.convolve(np.concatenate([spectrum[[0, 0]], spectrum, spectrum[[-1, -1]]]), np.ones(5) / 5, "valid")
    # Compression leaves holes in the spectrum that come and go.
    noise: Floats = np.maximum(np.maximum(spectrum, smooth), np.sort(smooth)[len(smooth) * 3 // 4] / 3)
    if len(beyond) > 2 * _QUIETEST:
        usual = np.partition(beyond, len(beyond) // 2, axis=0)[len(beyond) // 2] / np.log(2)
        noise = np.clip(usual, noise, 4 * noise)
    return noise


def _faint(power: Floats, sounding: NDArray[np.bool_], in_range: NDArray[np.bool_], edge: int) -> int:
    """How many more spectra hold a sound too weak to show in any one of them, by a cumulative sum test."""
    quiet = ~sounding
    quiet[: edge + _FAINT] = False
    if quiet.sum() < 2 * _QUIETEST:
        return 0
    excess = (power / power[quiet].mean(axis=0)).mean(axis=1) - 1
    tail = slice(edge, edge + _FAINT)
    # Noise that swells and fades could pass for such a sound, so only steady noise is searched.
    deviation = max(float(np.diff(excess[quiet]).std()) * 0.8, 0.1)
    if np.convolve(excess[quiet], np.ones(_SYLLABLE), "valid").std() > _STEADY * deviation * _SYLLABLE**0.5:
        return 0
    deviations = np.minimum(excess[tail] / deviation, 3) * in_range[tail]
    # The sum starts again after a dip, because silence comes before the burst of a "k" or a "t".
    total = np.cumsum(deviations - _FAINT_RISE)
    since_low = total - np.minimum.accumulate(np.minimum(total, 0))
    best = int(since_low.argmax())
    after = excess[edge + best + 1 :][:_CLOSURE].mean() / deviation  # speech ends, where a swell fades
    return best + 1 if since_low[best] > _FAINT_TOTAL and after < _FAINT_RISE * 0.6 else 0
