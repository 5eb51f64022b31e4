"""The two configurable front ends. Both give float32 (mel_bins, frames)."""

import functools

import torch
from torch.nn.functional import pad
from torchaudio.compliance import kaldi
from torchaudio.functional import melscale_fbanks

from raypipe.config import KaldiFbank, MelSpectrogram

_HANN_POWERS = {"hanning": 1.0, "povey": 0.85}
_USUAL_SETTINGS = {"channels", "seconds", "frames", "mean", "std", "waveform_scale"}
_USUAL_SETTINGS |= {"mel_bins", "window", "htk_compat"}  # which matters only with use_energy
_FRAMES_IN_CACHE = 256


def fit_length(values: torch.Tensor, length: int) -> torch.Tensor:
    """Cut the last axis, or pad it with 0."""
    return pad(values, (0, length - values.shape[-1]))


def at_least(waveform: torch.Tensor, samples: int) -> torch.Tensor:
    return fit_length(waveform, max(samples, len(waveform)))


def _finish(features: torch.Tensor, settings: KaldiFbank | MelSpectrogram) -> torch.Tensor:
    fitted = fit_length(features, settings.frames or features.shape[-1])
    return ((fitted - settings.mean) / settings.std).contiguous()


def kaldi_fbank(settings: KaldiFbank, waveform: torch.Tensor) -> torch.Tensor:
    scaled = at_least(waveform, settings.window_samples) * settings.waveform_scale
    compute = _usual_fbank if _is_usual(settings) else _any_fbank
    return _finish(compute(settings, scaled).T, settings)


@functools.lru_cache(16)
def _is_usual(settings: KaldiFbank) -> bool:
    changed = settings.model_dump(exclude_defaults=True)
    return settings.window in _HANN_POWERS and changed.keys() <= _USUAL_SETTINGS


@functools.lru_cache(16)
def _kaldi_window_and_filters(window: str, mel_bins: int) -> tuple[torch.Tensor, torch.Tensor]:
    filters, _ = kaldi.get_mel_banks(mel_bins, 512, 16_000, 20.0, 0.0, 100.0, -500.0, 1.0)
    taper = torch.hann_window(400, periodic=False).pow(_HANN_POWERS[window])
    return taper[1:], filters.T.contiguous()


def _usual_fbank(settings: KaldiFbank, waveform: torch.Tensor) -> torch.Tensor:
    """`_any_fbank` for Kaldi's default framing, in half the time. (frames, bins).

    torchaudio builds its filters anew for every call, and copies all frames at every step.
    """
    taper, filters = _kaldi_window_and_filters(settings.window, settings.mel_bins)
    # Pre-emphasis is linear, so it can precede the framing. It would differ in each frame's first
    # sample, but these windows are 0 there, and leaving that out changes only the phase.
    emphasised = waveform[1:].add(waveform[:-1], alpha=-0.97).unfold(0, 399, 160)
    offsets = waveform.unfold(0, 400, 160).mean(dim=1, keepdim=True) * (1 - 0.97)
    energies = torch.empty(len(offsets), settings.mel_bins)
    padded = torch.zeros(_FRAMES_IN_CACHE, 512)
    for frames, offset, out in zip(
        *(each.split(_FRAMES_IN_CACHE) for each in (emphasised, offsets, energies)), strict=True
    ):
        torch.mul(frames - offset, taper, out=padded[: len(frames), :399])
        spectrum = torch.fft.rfft(padded[: len(frames)])[:, :256]
        torch.mm(spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag), filters, out=out)
    return energies.clamp_(min=torch.finfo(torch.float32).eps).log_()


def _any_fbank(settings: KaldiFbank, waveform: torch.Tensor) -> torch.Tensor:
    features: torch.Tensor = kaldi.fbank(
        waveform[None],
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
    return features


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


def mel_spectrogram(settings: MelSpectrogram, waveform: torch.Tensor) -> torch.Tensor:
    window, filters = _window_and_filters(settings)
    spectrum = torch.stft(
        at_least(waveform, settings.fft_samples),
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
    return _finish(features, settings)
