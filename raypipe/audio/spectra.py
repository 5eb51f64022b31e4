"""The configurable front ends, on torchaudio. Both give float32 (mel_bins, frames)."""

import functools

import torch
from torchaudio.compliance import kaldi
from torchaudio.functional import melscale_fbanks

from raypipe.audio.lengths import Floats, at_least, normalised
from raypipe.config import KaldiFbank, MelSpectrogram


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
    spectrum = torch.stft(
        torch.from_numpy(at_least(waveform, settings.fft_samples)),
        settings.fft_samples,
        settings.hop_samples,
        len(window),
        window,
        center=settings.center,
        pad_mode=settings.pad_mode,
        return_complex=True,
    )
    features = filters @ spectrum[:, : settings.frames].abs().pow(settings.power)
    if settings.log:
        features = (features + settings.log_offset).clamp(min=settings.log_floor)
        features = features.log() if settings.log == "ln" else features.log10()
        features = features * 10 if settings.log == "db" else features
    if settings.dynamic_range:
        features = features.maximum(features.max() - settings.dynamic_range)
    return normalised(features.numpy(), settings)
