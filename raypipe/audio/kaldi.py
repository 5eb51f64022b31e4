"""Kaldi's filter bank. Its usual framing, which all the presets share, needs no torch."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raypipe.audio.lengths import Floats, at_least, normalised
from raypipe.config import KaldiFbank

_HANN_POWERS = {"hanning": 1.0, "povey": 0.85}
_USUAL_SETTINGS = {"channels", "peak", "seconds", "frames", "mean", "std", "waveform_scale"}
_USUAL_SETTINGS |= {"mel_bins", "window", "htk_compat"}  # which matters only with use_energy
# Small enough to stay in the cache, and for BLAS to start no threads.
_FRAMES_AT_ONCE, _BINS_AT_ONCE = 128, 16


def kaldi_fbank(settings: KaldiFbank, waveform: Floats) -> Floats:
    """Compute float32 (mel_bins, frames) from a mono waveform."""
    waveform = at_least(waveform, settings.window_samples)
    if _is_usual(settings):
        return normalised(_usual_fbank(settings, waveform), settings)
    from raypipe.audio.spectra import any_fbank

    return normalised(any_fbank(settings, waveform * np.float32(settings.waveform_scale)), settings)


@functools.lru_cache(16)
def _is_usual(settings: KaldiFbank) -> bool:
    changed = settings.model_dump(exclude_defaults=True)
    return settings.window in _HANN_POWERS and changed.keys() <= _USUAL_SETTINGS


@functools.lru_cache(16)
def mel_filters(bins: int, low_hz: float, high_hz: float) -> Floats:
    """(bins, 256), for a 512-point FFT at 16 kHz. The triangles are straight on the mel scale."""
    mels = np.log1p(np.arange(256) * 16_000 / 512 / 700)
    low, high = np.log1p(low_hz / 700), np.log1p(high_hz / 700)
    edges, width = np.linspace(low, high, bins + 2, retstep=True)
    filters: Floats = (1 - np.abs(mels - edges[1:-1, None]) / width).clip(0).astype(np.float32)
    return filters


@functools.lru_cache(16)
def _bands(bins: int) -> list[tuple[slice, slice, Floats]]:
    """The filters in groups, as (bins, frequencies, weights), without the zeros around them."""
    bands = []
    for first in range(0, bins, _BINS_AT_ONCE):
        weights = mel_filters(bins, 20.0, 8000.0)[rows := slice(first, first + _BINS_AT_ONCE)]
        used = np.flatnonzero(weights.any(axis=0))
        reach = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        bands.append((rows, reach, weights[:, reach].copy()))
    return bands


def _usual_fbank(settings: KaldiFbank, waveform: Floats) -> Floats:
    """Give torchaudio's result, without building filters at every call or copying every frame."""
    taper = np.zeros(512, np.float32)
    taper[:399] = np.hanning(400)[1:] ** _HANN_POWERS[settings.window]
    taper *= 512 * settings.waveform_scale
    offsets = np.einsum("ij->i", sliding_window_view(waveform, 400)[::160])[:, None]
    offsets *= np.float32((1 - 0.97) / 400)
    energies = np.empty((settings.mel_bins, len(offsets)), np.float32)
    emphasised = np.zeros(160 * (_FRAMES_AT_ONCE - 1) + 512, np.float32)
    stretches = sliding_window_view(emphasised, 512)[::160]
    for first in range(0, len(offsets), _FRAMES_AT_ONCE):
        part = slice(first, first + _FRAMES_AT_ONCE)
        # Pre-emphasis is linear, so it can precede the framing. It would differ in each frame's
        # first sample, but these windows are 0 there, and leaving that out changes only the phase.
        block = waveform[160 * first :][: len(emphasised)]
        emphasised[: len(block) - 1] = block[1:] - np.float32(0.97) * block[:-1]
        frames = stretches[: len(offsets[part])] - offsets[part]
        frames *= taper
        # With any other norm, numpy works in float64. The taper makes up for this one's 1 / 512.
        squares = np.square(np.fft.rfft(frames, norm="forward").view(np.float32))
        power = squares[:, 0::2] + squares[:, 1::2]
        for rows, reach, weights in _bands(settings.mel_bins):
            np.matmul(weights, power[:, reach].T, out=energies[rows, part])
    np.maximum(energies, np.finfo(np.float32).eps, out=energies)
    logs: Floats = np.log(energies, out=energies)
    return logs
