"""Each model's published audio recipe. docs/audio.md lists them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raypipe.audio.kaldi import kaldi_fbank, mel_filters
from raypipe.audio.lengths import Floats, at_least, fit_length
from raypipe.config import KaldiFbank, MelSpectrogram, Waveform
from raypipe.config.audio import AudioInput, Preset

_RATE_HZ = 16_000
_SILENT = 1e-6
_PATCHES_AT_ONCE = 8


class AudioFeatures(NamedTuple):
    input: AudioInput
    compute: Callable[[Floats], Floats]
    max_samples: float = math.inf
    """Later samples cannot change the result, so they need not be decoded."""
    window_samples: int = 1
    hop_samples: int = 1
    max_frames: float = math.inf
    """With the two above, this says how many frames of features some sound gives."""

    def __call__(self, waveform: Floats) -> Floats:
        """Compute float32 ([clips,] bins, frames), or (samples,), with stereo's axis in front."""
        if self.input.seconds:
            waveform = fit_length(waveform, round(self.input.seconds * self.input.sample_rate_hz))
        if self.input.peak and (peak := max(waveform.max(), -waveform.min())) > _SILENT:
            waveform = waveform * np.float32(self.input.peak / peak)
        if waveform.ndim == 1:
            return self.compute(waveform)
        return np.stack([self.compute(channel) for channel in waveform])

    def frames_in(self, samples: int) -> int:
        """Return how many frames of features come from so many samples, and not from padding."""
        return int(
            min(self.max_frames, max(0, (samples - self.window_samples) // self.hop_samples + 1))
        )

    @property
    def normalised_zero(self) -> float:
        """What a feature of 0 becomes when it is normalised."""
        if isinstance(self.input, KaldiFbank | MelSpectrogram):
            return -self.input.mean / self.input.std
        return 0.0


# These recipes also remove the clip's mean first. Kaldi removes each frame's, which includes it.
_AST = KaldiFbank(
    window="hanning", htk_compat=True, frames=1024, mean=-4.2677393, std=2 * 4.5689974
)
_CAVMAE = _AST.model_copy(update={"mean": -5.081, "std": 4.4849, "channels": "first"})
_IMAGEBIND = _CAVMAE.model_copy(update={"mean": -4.268, "std": 9.138, "frames": 204})
_BEATS = KaldiFbank(waveform_scale=32768, mean=15.41663, std=2 * 6.55582)
_WHISPER = MelSpectrogram(
    seconds=30,
    frames=3000,
    mel_scale="slaney",
    mel_norm="slaney",
    log="log10",
    dynamic_range=8,
    mean=-4,
    std=4,
)


def _imagebind(waveform: Floats) -> Floats:
    """Compute (3, 128, 204), of 2 s from the start, the middle and the end."""
    length = 2 * _RATE_HZ
    last = max(0, len(waveform) - length)
    clips = [waveform[start : start + length] for start in (0, last // 2, last)]
    return np.stack([kaldi_fbank(_IMAGEBIND, clip) for clip in clips])


def _vggish(waveform: Floats) -> Floats:
    """Compute (patches, 64, 96). Audio shorter than one patch is padded with silence."""
    frames = sliding_window_view(at_least(waveform, 95 * 160 + 400), 400)[::160]
    frames = frames[: len(frames) // 96 * 96].reshape(-1, 96, 400)
    patches = np.empty((len(frames), 64, 96), np.float32)
    for first in range(0, len(frames), _PATCHES_AT_ONCE):  # The spectra are 30 times as large.
        block = slice(first, first + _PATCHES_AT_ONCE)
        magnitudes = np.abs(np.fft.rfft(frames[block] * np.hanning(401)[:400], 512))[..., :256]
        patches[block] = np.log(mel_filters(64, 125.0, 7500.0) @ magnitudes.swapaxes(1, 2) + 0.01)
    return patches


def _vggsound(waveform: Floats) -> Floats:
    """Compute (257, 1004): SciPy's default spectrogram of the audio, repeated to fill 10 s."""
    size = 512
    looped = np.resize(waveform, 10 * _RATE_HZ).astype(np.float64).clip(-1, 1)
    frames = sliding_window_view(looped, size)[:: size - 353]
    from_edge = size / 2 - np.abs(np.arange(size) - size / 2)
    tukey = 0.5 - 0.5 * np.cos(np.pi * (from_edge / (size / 8)).clip(max=1))
    spectrum = np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * tukey)
    density = np.abs(spectrum) ** 2 / (_RATE_HZ * (tukey**2).sum())
    density[:, 1:-1] *= 2
    logs = np.log(density + 1e-7).T
    return np.ascontiguousarray((logs - logs.mean()) / (logs.std() + 1e-9), np.float32)


def _mel_spectrogram(settings: MelSpectrogram, waveform: Floats) -> Floats:
    from raypipe.audio.spectra import mel_spectrogram  # which loads torch

    return mel_spectrogram(settings, waveform)


_PRESETS: dict[str, AudioInput | AudioFeatures] = {
    "ast": _AST,
    "cavmae": _CAVMAE,
    "beats": _BEATS,
    "imagebind": AudioFeatures(
        _IMAGEBIND, _imagebind, window_samples=400, hop_samples=160, max_frames=198
    ),
    "whisper": _WHISPER,
    "vggish": AudioFeatures(
        Waveform(), _vggish, window_samples=95 * 160 + 400, hop_samples=96 * 160
    ),
    "vggsound": AudioFeatures(
        Waveform(), _vggsound, 10 * _RATE_HZ, window_samples=512, hop_samples=159
    ),
    "waveform": Waveform(),
}


def features_for(setting: str | AudioInput | Preset) -> AudioFeatures:
    """Return what to compute for a `ClipSpec.audio`."""
    if isinstance(setting, Preset):
        usual = features_for(setting.kind)
        changes = setting.model_dump(exclude={"kind"}, exclude_none=True)
        return usual._replace(input=usual.input.model_copy(update=changes))
    found = _PRESETS[setting] if isinstance(setting, str) else setting
    if isinstance(found, AudioFeatures):
        return found
    max_samples = round(found.seconds * found.sample_rate_hz) if found.seconds else math.inf
    if isinstance(found, KaldiFbank):
        if found.frames and not found.subtract_mean:
            shift_samples = math.ceil(found.sample_rate_hz * found.frame_shift_ms / 1000)
            max_samples = min(max_samples, found.frames * shift_samples + found.window_samples)
        hop = int(found.sample_rate_hz * found.frame_shift_ms * 0.001)
        window = found.window_samples if found.snip_edges else hop - hop // 2
        compute = functools.partial(kaldi_fbank, found)
        return AudioFeatures(found, compute, max_samples, window, hop, found.frames or math.inf)
    if isinstance(found, MelSpectrogram):
        if found.frames:
            max_samples = min(max_samples, found.frames * found.hop_samples + found.fft_samples)
        window, hop = 1 if found.center else found.fft_samples, found.hop_samples
        compute = functools.partial(_mel_spectrogram, found)
        return AudioFeatures(found, compute, max_samples, window, hop, found.frames or math.inf)
    return AudioFeatures(found, np.ascontiguousarray, max_samples)
