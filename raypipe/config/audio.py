"""Settings for audio features. `raypipe.audio` computes them, and defines the named presets."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from raypipe.config.base import Positive, PositiveCount, Settings, means_none, suggestion
from raypipe.limits import MAX_SAMPLE_BYTES

PresetName = Literal[
    "ast", "cavmae", "beats", "imagebind", "whisper", "vggish", "vggsound", "waveform"
]
Channels = Literal["auto", "mix", "first", "stereo"]
NonNegative = Annotated[float, Field(ge=0)]


class AudioInput(Settings):
    """The waveform that all audio features start from."""

    sample_rate_hz: Annotated[int, Field(ge=1000, le=384_000)] = 16_000
    """The audio is resampled to this rate."""
    channels: Channels = "auto"
    """`mix` mixes the channels to one, and `first` takes the first. `auto` mixes them, but takes
    the first where left and right cancel. `stereo` adds a first axis of left and right.
    """
    peak: Positive | None = None
    """Scale the waveform so that its largest magnitude is this. Silence stays as it is."""
    seconds: Positive | None = None
    """Cut the waveform, or pad it with silence, to this length. That comes before `peak`."""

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
    """The audio's samples themselves, as float32.

    Example:
        ```python
        from raypipe import ClipSpec
        from raypipe.config import Waveform

        spec = ClipSpec(audio=Waveform(sample_rate_hz=44100, channels="stereo"))
        ```
    """

    kind: Literal["waveform"] = "waveform"
    """In a job file, `waveform` selects these settings."""


class _Features(AudioInput):
    frames: PositiveCount | None = None
    """Cut the features, or pad them with 0 before normalising, to this length."""
    mean: float = 0.0
    """This is subtracted from the features."""
    std: Positive = 1.0
    """The features are then divided by this."""


class KaldiFbank(_Features):
    """Kaldi's `compute-fbank-feats`, without dither, which would make samples unrepeatable.

    Example:
        ```python
        from raypipe import ClipSpec
        from raypipe.config import KaldiFbank

        spec = ClipSpec(audio=KaldiFbank(mel_bins=64, frames=1024, mean=-4.3, std=4.6))
        ```
    """

    kind: Literal["fbank"] = "fbank"
    """In a job file, `fbank` selects these settings."""
    mel_bins: Annotated[int, Field(ge=4, le=4096)] = 128
    """The number of mel filters."""
    window: Literal["povey", "hanning", "hamming", "blackman", "rectangular"] = "povey"
    """The window function: `povey`, `hanning`, `hamming`, `blackman` or `rectangular`."""
    blackman_coeff: float = 0.42
    """The constant of the Blackman window."""
    frame_length_ms: Annotated[Positive, Field(le=10_000)] = 25.0
    """The length of each audio frame."""
    frame_shift_ms: Annotated[Positive, Field(le=10_000)] = 10.0
    """The step from one audio frame to the next."""
    low_hz: NonNegative = 20.0
    """Where the lowest filter starts."""
    high_hz: float = 0.0
    """Where the highest filter ends. Zero or less counts down from the Nyquist frequency."""
    preemphasis: Annotated[float, Field(ge=0, le=1)] = 0.97
    """The coefficient of the pre-emphasis filter."""
    remove_dc_offset: bool = True
    """Subtract each frame's mean from its samples."""
    round_to_power_of_two: bool = True
    """Pad each frame with zeros to a power of two for the FFT."""
    snip_edges: bool = True
    """Give only the frames that fit wholly in the waveform. Otherwise its ends are reflected."""
    use_power: bool = True
    """Use the power spectrum, and not the magnitude."""
    use_log: bool = True
    """Take the natural logarithm of the filters' outputs."""
    use_energy: bool = False
    """Add a row with each frame's log energy."""
    raw_energy: bool = True
    """Measure that energy before pre-emphasis and windowing."""
    energy_floor: NonNegative = 1.0
    """The least energy, before its logarithm is taken."""
    htk_compat: bool = False
    """Put the energy last, as HTK does, and not first."""
    subtract_mean: bool = False
    """Subtract each bin's mean over the clip."""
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
    """A mel spectrogram as torchaudio and librosa define it.

    Example:
        ```python
        from raypipe import ClipSpec
        from raypipe.config import MelSpectrogram

        spec = ClipSpec(audio=MelSpectrogram(mel_bins=64, fft_samples=1024, log="db"))
        ```
    """

    kind: Literal["mel"] = "mel"
    """In a job file, `mel` selects these settings."""
    mel_bins: Annotated[PositiveCount, Field(le=4096)] = 80
    """The number of mel filters."""
    fft_samples: Annotated[int, Field(ge=2, le=1 << 17)] = 400
    """The size of the FFT."""
    window_samples: PositiveCount | None = None
    """The length of the window. The default is `fft_samples`."""
    hop_samples: PositiveCount = 160
    """The step from one audio frame to the next."""
    window: Literal["hann", "hamming", "blackman", "rectangular"] = "hann"
    """The window function: `hann`, `hamming`, `blackman` or `rectangular`."""
    center: bool = True
    """Pad the waveform, so that each frame is centred on its time."""
    pad_mode: Literal["reflect", "constant"] = "reflect"
    """What that padding holds: `reflect`, or `constant` for zeros."""
    power: Positive = 2.0
    """The exponent of the spectrum: 2 for power, or 1 for magnitude."""
    low_hz: NonNegative = 0.0
    """Where the lowest filter starts."""
    high_hz: Positive | None = None
    """Where the highest filter ends. The default is the Nyquist frequency."""
    mel_scale: Literal["htk", "slaney"] = "htk"
    """The formula of the mel scale: `htk` or `slaney`."""
    mel_norm: Literal["slaney"] | None = None
    """`slaney` divides each filter by its width, as librosa does."""
    log: Literal["ln", "log10", "db"] | None = "ln"
    """The logarithm to take: `ln`, `log10`, `db`, or null for none."""
    log_offset: NonNegative = 0.0
    """This is added before the logarithm."""
    log_floor: Positive = 1e-10
    """The sum is raised to at least this before the logarithm."""
    dynamic_range: Positive | None = None
    """After the logarithm, raise the values to at least the clip's maximum minus this."""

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
    """A preset that starts from other channels than it usually does, or at another level.

    Example:
        ```python
        from raypipe import ClipSpec
        from raypipe.config import Preset

        spec = ClipSpec(audio=Preset(kind="ast", channels="first"))
        ```
    """

    kind: PresetName
    """The preset: `ast`, `cavmae`, `beats`, `imagebind`, `whisper`, `vggish`, `vggsound` or
    `waveform`.
    """
    channels: Channels | None = None
    """`auto`, `mix`, `first` or `stereo`, in place of the preset's own choice."""
    peak: Positive | None = None
    """Scale the waveform so that its largest magnitude is this."""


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
