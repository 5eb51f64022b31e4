"""`ClipSpec`: what one sample holds."""

import importlib.util
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from raypipe.config.audio import AudioSetting, Waveform, parse_audio
from raypipe.config.augment import Augment
from raypipe.config.base import (
    Count,
    Fit,
    Positive,
    PositiveCount,
    Settings,
    Size,
    empty_is_default,
    means_none,
    parse_size,
    suggestion,
)
from raypipe.config.plugins import Plugin, find_callable, name_of
from raypipe.limits import MAX_SAMPLE_FRAMES

SamplerName = Literal["uniform", "fps", "segments", "window", "random_frame", "times", "indices"]
USER_CODE_SETTINGS = ("sampler", "video_transform", "transform", "flow")
_DEFAULT_FRAMES = {"uniform": 16, "segments": 16, "window": 16, "random_frame": 1}


class ClipSpec(Settings):
    """Which frames to take, at what size, and which audio features. See docs/settings.md."""

    sampler: SamplerName | Callable[..., Any] = "uniform"
    """A name, or a function from (timeline, generator) to frame numbers, or "module:function"."""
    frames: Count | None = 16
    """0 for audio only. With `fps`, `times`, `indices` or a function: as many as there are."""
    fps: Annotated[Positive, Field(ge=1e-9, le=1e9)] | None = None
    stride: PositiveCount | None = None
    position: Literal["random", "center"] = "random"
    windows: PositiveCount = 1
    pad: Literal["repeat", "loop", "black", "error"] = "repeat"
    seed: Count = 0
    span_unit: Literal["seconds", "frames"] = "seconds"
    """The unit of a row's `start` and `end`."""
    size: Annotated[Size, BeforeValidator(parse_size)] = 224
    fit: Fit = "crop"
    audio: Annotated[AudioSetting, BeforeValidator(parse_audio)] = "ast"
    video_stream: Count | None = None
    """0 is the first video stream, cover art aside. The default is FFmpeg's choice."""
    audio_stream: Count | None = None
    """0 is the first audio stream. The default is the one that the ffmpeg command takes."""
    keep_truncated: bool = False
    count_frames: bool = False
    """Read the whole file even for a short span, so that frame numbers are always counted."""
    tolerance_seconds: Annotated[float, Field(ge=0)] = 0.0
    """How far a sample may move to reach a frame that is cheaper to decode."""
    fast: bool = False
    """Allow inexact short cuts in decoding."""
    augment: Annotated[Augment, BeforeValidator(empty_is_default)] = Augment()
    video_transform: Plugin | None = None
    """Takes and gives a clip's `video`."""
    transform: Plugin | None = None
    """Takes and gives the whole sample."""
    motion_vectors: bool = False
    motion_block_pixels: PositiveCount = 16
    flow: Literal["dis"] | Callable[..., Any] | None = None
    flow_to: Literal["next_sample", "next_frame"] = "next_sample"

    @property
    def changes_values(self) -> bool:
        """Whether anything is computed from the decoded arrays, a `transform` aside."""
        augment = self.augment
        masks = (augment.time_mask, augment.frequency_mask)
        extras = (augment.color_jitter, augment.normalize, *masks, self.flow, self.video_transform)
        return augment.layout != "TCHW" or any(each is not None for each in extras)

    def without_user_code(self) -> Self:
        """Return this spec without the user's own sampler, transforms and flow model."""
        names = [name for name in USER_CODE_SETTINGS if callable(getattr(self, name))]
        changes: dict[str, Any] = dict.fromkeys(names)
        if callable(self.sampler):
            changes |= {"sampler": "uniform", "frames": self.frames or 1}
        return self.model_copy(update=changes) if changes else self

    @property
    def bytes_per_pixel(self) -> int:
        """The bytes that one pixel of one frame takes, with its flow and confidence."""
        return 3 * self.augment.bytes_per_value + (12 if self.flow else 0)

    @property
    def array_names(self) -> list[str]:
        """The arrays that a sample holds, before a user's `transform`."""
        has_video = self.frames != 0
        groups = {
            ("video", "timestamps", "frame_indices", "frame_valid"): has_video,
            ("audio",): self.audio is not None,
            ("crop_box", "flipped"): self.augment.moves_pixels,
            ("motion_vectors", "motion_valid"): self.motion_vectors,
            ("flow", "flow_confidence"): self.flow is not None,
        }
        return [name for names, present in groups.items() if present for name in names]

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        sampler = values.get("sampler", "uniform" if values.get("fps") is None else "fps")
        filled = {**values, "sampler": sampler}
        if filled.get("frames") is None:
            filled["frames"] = _DEFAULT_FRAMES.get(sampler) if isinstance(sampler, str) else None
        return filled

    @field_validator("sampler", mode="before")
    @classmethod
    def _find_sampler(cls, sampler: Any) -> Any:
        if callable(sampler) or sampler in get_args(SamplerName):
            return sampler
        if ":" not in str(sampler):
            hint = suggestion(str(sampler), get_args(SamplerName))
            raise ValueError(f"unknown sampler {sampler!r}; {hint}")
        return find_callable(sampler)

    @field_validator("flow", mode="before")
    @classmethod
    def _find_flow(cls, flow: Any) -> Any:
        if means_none(flow):
            return None
        if isinstance(flow, str) and flow != "dis" and ":" not in flow:
            raise ValueError(f"should be 'dis', a model or 'module:name', not {flow!r}")
        if flow == "dis" and not importlib.util.find_spec("cv2"):
            raise ValueError("'dis' needs OpenCV: pip install opencv-python-headless")
        return flow if flow == "dis" else find_callable(flow)

    @field_serializer("sampler", "flow", when_used="json-unless-none")
    def _name_callable(self, value: Any) -> str:
        return name_of(value)

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.sampler == "fps" and self.fps is None:
            raise ValueError("the fps sampler needs fps")
        if self.fps is not None and self.sampler not in ("fps", "window"):
            raise ValueError("fps goes with the fps or window sampler")
        if (self.stride is not None or self.windows > 1) and self.sampler != "window":
            raise ValueError("stride and windows go with the window sampler")
        if self.stride is not None and self.fps is not None:
            raise ValueError("a window has a stride or an fps, not both")
        if self.sampler == "random_frame" and self.frames != 1:
            raise ValueError("random_frame takes one frame; use segments for more")
        if (self.frames or 0) * self.windows > MAX_SAMPLE_FRAMES:
            raise ValueError(f"a sample holds at most {MAX_SAMPLE_FRAMES:,} frames")
        if self.frames == 0 and self.audio is None:
            raise ValueError("frames=0 with no audio leaves nothing to load")
        if self.frames == 0 and (self.sampler != "uniform" or self.span_unit == "frames"):
            raise ValueError("frames=0 reads no video, so it takes no sampler and no span_unit")
        return self

    @model_validator(mode="after")
    def _refuse_extras_without_input(self) -> Self:
        augment = self.augment
        masks = {"time_mask", "frequency_mask"}
        changes_video = augment.model_dump(exclude_defaults=True, exclude=masks)
        needs_video = self.motion_vectors or self.flow or self.video_transform or changes_video
        if self.frames == 0 and needs_video:
            raise ValueError("frames=0 reads no video, so it has none to augment and no motion")
        if augment.crops and self.size is None:
            raise ValueError("a random crop needs a size")
        if (augment.time_mask or augment.frequency_mask) and self.audio is None:
            raise ValueError("time_mask and frequency_mask need audio")
        if self.audio_stream is not None and self.audio is None:
            raise ValueError("audio_stream needs audio")
        is_waveform = self.audio == "waveform" or isinstance(self.audio, Waveform)
        if augment.frequency_mask and is_waveform:
            raise ValueError("a waveform has no frequency axis to mask")
        if self.flow and self.flow_to == "next_sample" and self.frames == 1:
            raise ValueError("flow between samples needs two frames; or set flow_to to next_frame")
        return self
