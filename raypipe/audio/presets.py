"""Each model's published audio recipe. docs/audio.md lists them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torchaudio.compliance import kaldi

from raypipe.audio.spectra import at_least, fit_length, kaldi_fbank, mel_spectrogram
from raypipe.config import KaldiFbank, MelSpectrogram, Waveform
from raypipe.config.audio import AudioInput

_RATE_HZ = 16_000


class AudioFeatures(NamedTuple):
    input: AudioInput
    compute: Callable[[torch.Tensor], torch.Tensor]
    max_samples: float = math.inf
    """Later samples cannot change the result, so they need not be decoded."""

    def __call__(self, waveform: torch.Tensor) -> torch.Tensor:
        """float32 ([clips,] bins, frames), or (samples,) for a waveform."""
        if self.input.seconds:
            waveform = fit_length(waveform, round(self.input.seconds * self.input.sample_rate_hz))
        return self.compute(waveform)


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


def _imagebind(waveform: torch.Tensor) -> torch.Tensor:
    """(3, 128, 204): 2 s from the start, the middle and the end."""
    length = 2 * _RATE_HZ
    last = max(0, len(waveform) - length)
    clips = [waveform[start : start + length] for start in (0, last // 2, last)]
    return torch.stack([kaldi_fbank(_IMAGEBIND, clip) for clip in clips])


@functools.cache
def _vggish_filters() -> torch.Tensor:
    # Like Kaldi's and unlike librosa's, VGGish's triangles are straight on the mel scale.
    filters, _ = kaldi.get_mel_banks(64, 512, _RATE_HZ, 125.0, 7500.0, 100.0, -500.0, 1.0)
    return fit_length(filters, 257).T


def _vggish(waveform: torch.Tensor) -> torch.Tensor:
    """(patches, 64, 96). A sound shorter than one patch is padded with silence."""
    frames = at_least(waveform, 95 * 160 + 400).unfold(0, 400, 160) * torch.hann_window(400)
    mel = torch.fft.rfft(frames, 512).abs() @ _vggish_filters()
    patches: torch.Tensor = (mel + 0.01).log().unfold(0, 96, 96)
    return patches.contiguous()


def _vggsound(waveform: torch.Tensor) -> torch.Tensor:
    """(257, 1004): SciPy's default spectrogram of 10 s, the sound repeated to fill them."""
    length, size = 10 * _RATE_HZ, 512
    looped = waveform.double().repeat(-(-length // len(waveform)))[:length].clamp(-1, 1)
    frames = looped.unfold(0, size, size - 353)
    from_edge = size / 2 - (torch.arange(size, dtype=torch.float64) - size / 2).abs()
    tukey = 0.5 - 0.5 * torch.cos(torch.pi * (from_edge / (size / 8)).clamp(max=1))
    spectrum = torch.fft.rfft((frames - frames.mean(dim=1, keepdim=True)) * tukey)
    density = spectrum.abs().square() / (_RATE_HZ * tukey.square().sum())
    density[:, 1:-1] *= 2
    logs: torch.Tensor = (density + 1e-7).log().T
    return ((logs - logs.mean()) / (logs.std(correction=0) + 1e-9)).float().contiguous()


_PRESETS: dict[str, AudioInput | AudioFeatures] = {
    "ast": _AST,
    "cavmae": _CAVMAE,
    "beats": _BEATS,
    "imagebind": AudioFeatures(_IMAGEBIND, _imagebind),
    "whisper": _WHISPER,
    "vggish": AudioFeatures(Waveform(), _vggish),
    "vggsound": AudioFeatures(Waveform(), _vggsound, 10 * _RATE_HZ),
    "waveform": Waveform(),
}


def features_for(setting: str | AudioInput) -> AudioFeatures:
    """What to compute for a `ClipSpec.audio`."""
    found = _PRESETS[setting] if isinstance(setting, str) else setting
    if isinstance(found, AudioFeatures):
        return found
    max_samples = round(found.seconds * found.sample_rate_hz) if found.seconds else math.inf
    if isinstance(found, KaldiFbank):
        if found.frames and not found.subtract_mean:
            shift_samples = math.ceil(found.sample_rate_hz * found.frame_shift_ms / 1000)
            max_samples = min(max_samples, found.frames * shift_samples + found.window_samples)
        return AudioFeatures(found, functools.partial(kaldi_fbank, found), max_samples)
    if isinstance(found, MelSpectrogram):
        if found.frames:
            max_samples = min(max_samples, found.frames * found.hop_samples + found.fft_samples)
        return AudioFeatures(found, functools.partial(mel_spectrogram, found), max_samples)
    return AudioFeatures(found, torch.Tensor.contiguous, max_samples)
