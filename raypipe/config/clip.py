"""`ClipSpec`: what one sample holds."""

import pkgutil
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, field_serializer, field_validator, model_validator

from raypipe.config.audio import AudioSetting, parse_audio
from raypipe.config.base import (
    Count,
    Fit,
    Positive,
    PositiveCount,
    Settings,
    Size,
    parse_size,
    suggestion,
)
from raypipe.limits import MAX_SAMPLE_FRAMES

SamplerName = Literal["uniform", "fps", "segments", "window", "random_frame", "times", "indices"]
_DEFAULT_FRAMES = {"uniform": 16, "segments": 16, "window": 16, "random_frame": 1}


class ClipSpec(Settings):
    """Which frames to take, at what size, and which audio features. See docs/settings.md."""

    sampler: SamplerName | Callable[..., Any] = "uniform"
    """A name, or a function from (timeline, generator) to frame numbers, or "module:function"."""
    frames: Count | None = 16
    """0 for audio only. With `fps`, `times`, `indices` or a function: as many as there are."""
    fps: Positive | None = None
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
    keep_truncated: bool = False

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
        try:
            function = pkgutil.resolve_name(sampler)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot import {sampler!r}: {error}") from error
        if not callable(function):
            raise ValueError(f"{sampler!r} is not a function")
        return function

    @field_serializer("sampler", when_used="json")
    def _name_sampler(self, sampler: Any) -> str:
        if isinstance(sampler, str):
            return sampler
        named = sampler if hasattr(sampler, "__qualname__") else type(sampler)
        return f"{named.__module__}:{named.__qualname__}"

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
