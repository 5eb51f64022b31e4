"""The configurable front ends, on torchaudio. Both give float32 (mel_bins, frames)."""

import functools

import torch
from torch.nn.functional import pad
from torchaudio.compliance import kaldi
from torchaudio.functional import melscale_fbanks

from raypipe.audio.lengths import Floats, at_least, normalised
from raypipe.config import KaldiFbank, MelSpectrogram

_FRAMES_AT_ONCE = 4096


def any_fbank(settings: KaldiFbank, waveform: Floats) -> Floats:
    features: torch.Tensor = kaldi.fbank(
        torch.from_numpy(waveform)[None],
        sample_frequency=settings.sample_rate_hz,
        num_mel_bins=settings.mel_bins,
        window_type=settings.window,
        blackman_coeff=settings.blackman_coeff,
        frame_length=settings.frame_length_ms,
        frame_shift=settings.frame_shift_ms,
        low_freq=settings.low_hz,
        high_freq=settings.high_hz,
        preemphasis_coefficient=settings.preemphasis,
        remove_dc_offset=settings.remove_dc_offset,
        round_to_power_of_two=settings.round_to_power_of_two,
        snip_edges=settings.snip_edges,
        use_power=settings.use_power,
        use_log_fbank=settings.use_log,
        use_energy=settings.use_energy,
        raw_energy=settings.raw_energy,
        energy_floor=settings.energy_floor,
        htk_compat=settings.htk_compat,
        subtract_mean=settings.subtract_mean,
        dither=0.0,
    )
    return features.T.numpy()


@functools.lru_cache(16)
def _window_and_filters(settings: MelSpectrogram) -> tuple[torch.Tensor, torch.Tensor]:
    length = settings.window_samples or settings.fft_samples
    make = getattr(torch, f"{settings.window}_window", torch.ones)
    filters = melscale_fbanks(
        n_freqs=settings.fft_samples // 2 + 1,
        f_min=settings.low_hz,
        f_max=settings.high_hz or settings.sample_rate_hz / 2,
        n_mels=settings.mel_bins,
        sample_rate=settings.sample_rate_hz,
        norm=settings.mel_norm,
        mel_scale=settings.mel_scale,
    )
    return make(length), filters.T.contiguous()


def mel_spectrogram(settings: MelSpectrogram, waveform: Floats) -> Floats:
    window, filters = _window_and_filters(settings)
    size, hop = settings.fft_samples, settings.hop_samples
    samples = torch.from_numpy(at_least(waveform, size))
    if settings.center:
        samples = pad(samples[None], (size // 2, size // 2), settings.pad_mode)[0]
    count = min(1 + (len(samples) - size) // hop, settings.frames or len(samples))
    features = torch.empty((settings.mel_bins, count))
    for first in range(0, count, _FRAMES_AT_ONCE):  # The spectra are many times as large.
        block = features[:, first : first + _FRAMES_AT_ONCE]
        stretch = samples[first * hop :][: (block.shape[1] - 1) * hop + size]
        spectrum = torch.stft(
            stretch, size, hop, len(window), window, center=False, return_complex=True
        )
        block[:] = filters @ spectrum.abs().pow(settings.power)
    del samples, stretch
    if settings.log:
        features.add_(settings.log_offset).clamp_(min=settings.log_floor)
        features = features.log_() if settings.log == "ln" else features.log10_()
        features = features.mul_(10) if settings.log == "db" else features
    if settings.dynamic_range:
        features.clamp_(min=features.max() - settings.dynamic_range)
    return normalised(features.numpy(), settings)
