"""Settings for audio features. `raypipe.audio` computes them, and defines the named presets."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from raypipe.config.base import Positive, PositiveCount, Settings, means_none, suggestion
from raypipe.limits import MAX_SAMPLE_BYTES

PresetName = Literal[
    "ast", "cavmae", "beats", "imagebind", "whisper", "vggish", "vggsound", "waveform"
]
Channels = Literal["mix", "first", "stereo"]
NonNegative = Annotated[float, Field(ge=0)]


class AudioInput(Settings):
    """The waveform that features start from."""

    sample_rate_hz: Annotated[int, Field(ge=1000, le=384_000)] = 16_000
    channels: Channels = "mix"
    """With "stereo", the result has a first axis of left and right."""
    peak: Positive | None = None
    """Scale the waveform so that its largest magnitude is this. Silence stays as it is."""
    seconds: Positive | None = None
    """Cut the waveform, or pad it with silence, to this length."""

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """The axes that come before the samples."""
        return (2,) if self.channels == "stereo" else ()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        samples = (self.seconds or 0) * self.sample_rate_hz
        values = (getattr(self, "frames", None) or 0) * getattr(self, "mel_bins", 0)
        if 4 * max(samples, values) > MAX_SAMPLE_BYTES:
            raise ValueError(f"seconds or frames asks for more than {MAX_SAMPLE_BYTES:,} bytes")
        return self


class Waveform(AudioInput):
    kind: Literal["waveform"] = "waveform"


class _Features(AudioInput):
    frames: PositiveCount | None = None
    """Cut the features, or pad them with 0 before normalising, to this length."""
    mean: float = 0.0
    std: Positive = 1.0


class KaldiFbank(_Features):
    """Kaldi's `compute-fbank-feats`, without dither, which would make samples unrepeatable."""

    kind: Literal["fbank"] = "fbank"
    mel_bins: Annotated[int, Field(ge=4, le=4096)] = 128
    window: Literal["povey", "hanning", "hamming", "blackman", "rectangular"] = "povey"
    blackman_coeff: float = 0.42
    frame_length_ms: Annotated[Positive, Field(le=10_000)] = 25.0
    frame_shift_ms: Annotated[Positive, Field(le=10_000)] = 10.0
    low_hz: NonNegative = 20.0
    high_hz: float = 0.0
    """Zero or less counts down from the Nyquist frequency."""
    preemphasis: Annotated[float, Field(ge=0, le=1)] = 0.97
    remove_dc_offset: bool = True
    round_to_power_of_two: bool = True
    snip_edges: bool = True
    use_power: bool = True
    use_log: bool = True
    use_energy: bool = False
    raw_energy: bool = True
    energy_floor: NonNegative = 1.0
    htk_compat: bool = False
    subtract_mean: bool = False
    waveform_scale: Positive = 1.0
    """Multiplies the samples, which run from -1 to 1. Kaldi itself works at 32768."""

    @property
    def window_samples(self) -> int:
        return int(self.sample_rate_hz * self.frame_length_ms * 0.001)

    @model_validator(mode="after")
    def _check(self) -> Self:
        nyquist_hz = self.sample_rate_hz / 2
        high_hz = self.high_hz if self.high_hz > 0 else nyquist_hz + self.high_hz
        _check_band(self.low_hz, high_hz, nyquist_hz)
        if self.window_samples < 2 or self.sample_rate_hz * self.frame_shift_ms < 1000:
            raise ValueError("frame_length_ms and frame_shift_ms are too short for the sample rate")
        if self.window_samples % 2 and not self.round_to_power_of_two:
            raise ValueError("a window with an odd number of samples needs round_to_power_of_two")
        return self


class MelSpectrogram(_Features):
    """A mel spectrogram as torchaudio and librosa define it."""

    kind: Literal["mel"] = "mel"
    mel_bins: Annotated[PositiveCount, Field(le=4096)] = 80
    fft_samples: Annotated[int, Field(ge=2, le=1 << 17)] = 400
    window_samples: PositiveCount | None = None
    hop_samples: PositiveCount = 160
    window: Literal["hann", "hamming", "blackman", "rectangular"] = "hann"
    center: bool = True
    pad_mode: Literal["reflect", "constant"] = "reflect"
    power: Positive = 2.0
    low_hz: NonNegative = 0.0
    high_hz: Positive | None = None
    mel_scale: Literal["htk", "slaney"] = "htk"
    mel_norm: Literal["slaney"] | None = None
    log: Literal["ln", "log10", "db"] | None = "ln"
    log_offset: NonNegative = 0.0
    log_floor: Positive = 1e-10
    dynamic_range: Positive | None = None
    """Raise values to at least the clip's maximum minus this, after the logarithm."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        nyquist_hz = self.sample_rate_hz / 2
        _check_band(self.low_hz, self.high_hz or nyquist_hz, nyquist_hz)
        if (self.window_samples or 0) > self.fft_samples:
            raise ValueError("window_samples cannot exceed fft_samples")
        return self


def _check_band(low_hz: float, high_hz: float, nyquist_hz: float) -> None:
    if not low_hz < high_hz <= nyquist_hz:
        raise ValueError(f"low_hz and high_hz must rise, and end by {nyquist_hz:g} Hz")


class Preset(Settings):
    """A preset that starts from other channels than it usually does, or at another level."""

    kind: PresetName
    channels: Channels | None = None
    peak: Positive | None = None


AudioSetting = PresetName | Waveform | KaldiFbank | MelSpectrogram | Preset | None
_KINDS: dict[str, type[Settings]] = dict.fromkeys(get_args(PresetName), Preset)
_KINDS |= {"waveform": Waveform, "fbank": KaldiFbank, "mel": MelSpectrogram}


def preset_name(setting: AudioSetting) -> str | None:
    if isinstance(setting, Preset):
        return setting.kind
    return setting if isinstance(setting, str) else None


def parse_audio(value: Any) -> Any:
    """An `AudioSetting` from a name, a mapping with a `kind`, or a word for none."""
    if isinstance(value, dict):
        if str(value.get("kind")) not in _KINDS:
            raise ValueError("needs a kind: waveform, fbank, mel or a preset's name")
        return _KINDS[value["kind"]].model_validate(value)
    if isinstance(value, AudioInput | Preset):
        return value
    name = str(value).strip().lower()
    if means_none(name):
        return None
    if name not in get_args(PresetName):
        known = [*get_args(PresetName), "none"]
        raise ValueError(f"unknown preset {value!r}; {suggestion(name, known)}")
    return name
