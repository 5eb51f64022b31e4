"""`PackSpec`: how `pack` encodes each video."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from raypipe.config.base import MAX_SIDE_PIXELS, Positive, PositiveCount, Settings, means_none
from raypipe.config.clip import ClipSpec

_MIN_RATE_HZ, _MAX_RATE_HZ = 8000, 192_000


def _audio(value: Any) -> Any:
    text = str(value).strip().lower()
    if means_none(text) or text == "copy":
        return "copy" if text == "copy" else None
    if not (text.isdecimal() and len(text) < 7 and _MIN_RATE_HZ <= int(text) <= _MAX_RATE_HZ):
        rates = f"a sample rate from {_MIN_RATE_HZ} to {_MAX_RATE_HZ}"
        raise ValueError(f"should be copy, none or {rates}, not {value!r:.100}")
    return int(text)


def _optional(value: Any) -> Any:
    return None if means_none(value) else value


class PackSpec(Settings):
    """What a pack holds of each video. In a job file, this is `pack`. See docs/packs.md.

    Raises:
        ConfigError: A setting is unknown or has a bad value.

    Example:
        ```python
        from raypipe import Job, PackSpec

        job = Job(manifest="videos", output="pack", pack=PackSpec(short_side=320, crf=20))
        ```
    """

    short_side: Annotated[PositiveCount, Field(ge=16, le=MAX_SIDE_PIXELS)] = 256
    """Larger videos are scaled down until their short side has this many pixels. None is scaled up.
    """
    crf: Annotated[Positive, Field(ge=1, le=51)] = 23.0
    """x264's quality, from 1 to 51. One less gives about 0.7 dB more, and 10% more bytes."""
    x264_preset: Literal["veryfast", "faster", "fast", "medium"] = "fast"
    """`veryfast`, `faster`, `fast` or `medium`. The slower ones lose less for their bytes."""
    key_frame_interval: Annotated[PositiveCount, Field(le=1000)] = 32
    """The number of frames from one key frame to the next."""
    reference_interval: Annotated[PositiveCount, Field(le=17)] = 16
    """The number of frames from one reference frame to the next. Those between are decoded only
    when they are wanted.
    """
    max_fps: Annotated[Annotated[Positive, Field(le=1e6)] | None, BeforeValidator(_optional)] = None
    """Faster videos keep only the frames that are on screen at this rate. By default all are kept.
    """
    audio: Annotated[Literal["copy"] | int | None, BeforeValidator(_audio)] = "copy"
    """`copy` keeps the audio as it is, a sample rate such as `16000` stores it as mono FLAC, and
    `none` leaves it out.
    """
    ready_audio: Annotated[Literal["mono", "first", "both"] | None, BeforeValidator(_optional)] = (
        "mono"
    )
    """Beside copied audio, hold the sound at 16 kHz too, so that the presets need no decoding.
    `mono` serves `channels: auto`, and `first` serves `channels: first`, as in `cavmae` and
    `imagebind`. Each takes 32 kB a second. It may also be `both` or `none`.
    """
    channels: Literal["auto", "mix"] = "auto"
    """How stereo becomes mono at such a sample rate. `auto` takes the first channel where left and
    right cancel, and `mix` mixes them even there.
    """
    tone_map: bool = True
    """Convert HDR video to look as ordinary video does. `clip.tone_map: false` turns this off too.
    See docs/decoding.md#hdr.
    """
    cut_to_8_bits: bool = False
    """Pack grey video of more than 8 bits, such as a depth map, and lose its low bits. Otherwise
    such a row fails.
    """


def clip_settings_of_pack(clip: ClipSpec) -> dict[str, Any]:
    """Return the clip settings that matter to a pack: those that say what is read for a row."""
    names = {"span_unit", "video_stream", "audio_stream", "keep_truncated", "tone_map"}
    settings = clip.model_dump(include=names) | {
        "frames": 0 if clip.frames == 0 else None,
        "count_frames": clip.count_frames or clip.metadata,
    }
    if clip.audio_offset_column:
        settings["audio_offset_column"] = clip.audio_offset_column
    view_names = {"path_column", "offset_column"}
    if clip.takes_only_times:  # The pack then holds just what these settings take.
        settings |= clip.model_dump(mode="json", include={"audio"}) | {"sampler": "times"}
        view_names |= {"same_frames_as", "match", "clamp"}
        if not clip.views:
            settings |= clip.model_dump(include={"match", "clamp"})
    if clip.views and (clip.takes_only_times or clip.file_columns or clip.offset_columns):
        views = clip.views.items()
        settings["views"] = {name: view.model_dump(include=view_names) for name, view in views}
    return settings


def clip_of_pack(settings: dict[str, Any]) -> ClipSpec:
    """Return the spec by which rows are read, given what `clip_settings_of_pack` has returned."""
    return ClipSpec(**{"audio": "waveform", **settings})
