"""`View`: which frames of a clip to take, at what size, and what to do to them."""

import importlib.util
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from raypipe.config.augment import Augment
from raypipe.config.base import (
    MAX_SIDE_PIXELS,
    Count,
    Fit,
    Interpolation,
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
from raypipe.limits import MAX_FRAME_PIXELS, MAX_SAMPLE_FRAMES

SamplerName = Literal[
    "uniform", "fps", "linspace", "segments", "window", "random_frame", "times", "indices"
]
SAMPLING_SETTINGS = (
    *("sampler", "frames", "fps", "stride", "position", "windows", "align_to_stride"),
    *("min_frames", "max_frames", "frame_count", "tolerance_seconds", "match", "clamp"),
)
_DEFAULT_FRAMES = {"uniform": 16, "linspace": 16, "segments": 16, "window": 16, "random_frame": 1}
PIXEL_BUDGET = ("min_pixels", "max_pixels", "max_total_pixels", "size_multiple")
_MAX_BUCKETS = 1000

Side = Annotated[PositiveCount, Field(le=MAX_SIDE_PIXELS)]
Pixels = Annotated[PositiveCount, Field(le=MAX_FRAME_PIXELS)]
FrameCount = Annotated[PositiveCount, Field(le=MAX_SAMPLE_FRAMES)]


def _parse_count_rule(rule: object) -> tuple[int, int]:
    """Return (step, remainder) for "even", "odd", "4k" or "4k+1"."""
    text = str(rule).lower().replace(" ", "")
    text = {"even": "2k", "odd": "2k+1"}.get(text, text)
    found = re.fullmatch(r"([1-9]\d{0,3})[kn](?:\+(\d{1,4}))?", text)
    if not found or int(found[2] or 0) >= int(found[1]):
        raise ValueError(f"should be even, odd or a rule such as 4k+1, not {rule!r:.100}")
    return int(found[1]), int(found[2] or 0)


def _parse_buckets(buckets: Any) -> Any:
    if buckets is None:
        return None
    is_list = isinstance(buckets, list | tuple) and 1 <= len(buckets) <= _MAX_BUCKETS
    sizes = [parse_size(each) for each in buckets] if is_list else [None]
    # [256, 448] could be one bucket or two squares.
    if None in sizes or all(isinstance(each, int) for each in buckets):
        example = "[[256, 448], [336, 336]]"
        raise ValueError(f"should list up to {_MAX_BUCKETS:,} sizes, as {example} does")
    return [(each, each) if isinstance(each, int) else each for each in sizes]


def _one_or_three(crops: int) -> int:
    if crops not in (1, 3):
        raise ValueError(f"should be 1 or 3, not {crops}")
    return crops


class View(Settings):
    """The settings for one array of frames. A `ClipSpec` has them all, and may name more views."""

    sampler: SamplerName | Callable[..., Any] = "uniform"
    """How the frames are chosen: `uniform`, `fps`, `linspace`, `segments`, `window`,
    `random_frame`, `times`, `indices`, or your own function. If only `fps` is set, the default is
    `fps`. See docs/sampling.md.
    """
    frames: Count | None = 16
    """The frames in a clip. 0 reads only the audio, and so also takes files with no video. If a
    rate, a column or your own function chooses the frames, the default is all that it gives.
    """
    fps: Annotated[Positive, Field(ge=1e-9, le=1e9)] | None = None
    """The rate of the `fps` and `linspace` samplers, or of a window, in frames a second."""
    min_frames: FrameCount | None = None
    """If `fps` would give fewer frames, this many are spread over the whole clip."""
    max_frames: FrameCount | None = None
    """If `fps` would give more frames, this many are spread over the whole clip."""
    frame_count: str | None = None
    """A rule, such as `even` or `4k+1`, to which the number of frames is rounded down. See
    docs/shapes.md#lengths.
    """
    stride: PositiveCount | None = None
    """The step between a window's frames. With neither this nor `fps`, the step is 1."""
    position: Literal["random", "center"] = "random"
    """Where `segments`, `window` and `random_frame` take their frames: `random` or `center`."""
    windows: PositiveCount = 1
    """The windows from each video. More than one adds a first axis to every array."""
    align_to_stride: bool = False
    """Start windows only at multiples of the stride, as VideoMAE's evaluation does."""
    pad: Literal["repeat", "loop", "black", "error"] = "repeat"
    """What fills a clip that has too few frames: `repeat`, `loop`, `black` or `error`. See
    docs/sampling.md#short-clips.
    """
    match: Literal["on_screen", "nearest"] = "on_screen"
    """Which frame a time gives: the one that is `on_screen` then, or the one whose own time is
    `nearest`. See docs/sampling.md#frames-by-time.
    """
    clamp: bool = False
    """Let a listed time outside the row's span give the frame at that edge, with `frame_valid`
    false. Otherwise such a row fails.
    """
    tolerance_seconds: Annotated[float, Field(ge=0)] = 0.0
    """How far a sample may move to reach frames that are cheaper to decode. See
    docs/sampling.md#trading-exactness-for-speed.
    """
    size: Annotated[Size, BeforeValidator(parse_size)] = 224
    """The frames' size in pixels: `N` for a square, `HxW`, or `native` (None in Python). With
    `buckets` or a limit on the pixels, the default is native. See docs/shapes.md#sizes.
    """
    fit: Fit = "crop"
    """`crop` scales a frame to cover `size`, and crops its centre. `stretch` distorts it instead.
    """
    short_side: Side | None = None
    """Scale the short side to this many pixels. If there is a `size`, that is then cropped from the
    result.
    """
    min_pixels: Pixels | None = None
    """Scale a frame with fewer pixels up to at least this many, and keep its aspect."""
    max_pixels: Pixels | None = None
    """Scale a frame with more pixels down to at most this many, and keep its aspect."""
    max_total_pixels: PositiveCount | None = None
    """Scale the frames down until those of one window have at most this many pixels together."""
    size_multiple: Side | None = None
    """Round both sides to multiples of this, as Qwen-VL does."""
    buckets: Annotated[tuple[tuple[int, int], ...] | None, BeforeValidator(_parse_buckets)] = None
    """A list of sizes, as (height, width). Each video gets the one that is nearest to its own
    aspect.
    """
    interpolation: Interpolation = "bilinear"
    """`bilinear` or `bicubic`, both with antialiasing."""
    crops: Annotated[PositiveCount, AfterValidator(_one_or_three)] = 1
    """1 crops the centre. 3 takes each window from the start, the centre and the end of the long
    side. See docs/shapes.md#three-crops.
    """
    crop_rounding: Literal["even", "down"] = "even"
    """How a centre crop that falls on half a pixel is rounded: `even` as in torchvision, or `down`
    as in transformers.
    """
    augment: Annotated[Augment, BeforeValidator(empty_is_default)] = Augment()
    """Random crops, flips, colour, normalising and audio masks. See docs/settings.md#augment."""
    video_transform: Plugin | None = None
    """Your own function, class or `module:name`. It takes and returns one clip's frames, as uint8
    `T,3,H,W`. See docs/training.md#your-own-code.
    """
    boxes: str | None = None
    """The column that lists boxes as [x1, y1, x2, y2] from 0 to 1. The sample then has `boxes` in
    its own pixels, and `boxes_valid`. See docs/several-files.md#boxes.
    """
    motion_vectors: bool = False
    """Add the codec's motion vectors. Such clips are always decoded on the CPU. See docs/motion.md.
    """
    motion_block_pixels: PositiveCount = 16
    """The side of the square of output pixels that one motion vector stands for."""
    flow: Literal["dis"] | Callable[..., Any] | None = None
    """Add optical flow: `dis` for OpenCV's DIS, or your own model. See docs/motion.md#optical-flow.
    """
    flow_to: Literal["next_sample", "next_frame"] = "next_sample"
    """The flow leads from each frame to the next sampled one with `next_sample`, or to the source's
    next with `next_frame`.
    """

    @property
    def clips(self) -> int:
        """The length of the arrays' first axis, which is left out if it is 1."""
        return self.windows * self.crops

    @property
    def count_rule(self) -> tuple[int, int]:
        """The number of frames is step * k + remainder, for this (step, remainder)."""
        return _parse_count_rule(self.frame_count) if self.frame_count else (1, 0)

    @property
    def has_pixel_budget(self) -> bool:
        return any(getattr(self, name) for name in PIXEL_BUDGET)

    @property
    def grows_with_length(self) -> bool:
        """Whether a longer video gives more frames, with no rule for their number."""
        return self.sampler == "fps" and not (self.frames or self.max_frames or self.frame_count)

    def _without_user_code(self) -> Self:
        names = ("sampler", "video_transform", "flow")
        changes: dict[str, Any] = {name: None for name in names if callable(getattr(self, name))}
        if callable(self.sampler):
            changes |= {"sampler": "uniform", "frames": self.frames or 1}
        return self.model_copy(update=changes) if changes else self

    def _with_raw_frames(self) -> Self:
        augment = self.augment.model_copy(update={"normalize": None, "layout": "TCHW"})
        return self.model_copy(update={"augment": augment})

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: Any) -> Any:
        return with_dependent_defaults(values) if isinstance(values, dict) else values

    @field_validator("sampler", mode="before")
    @classmethod
    def _find_sampler(cls, sampler: Any) -> Any:
        if callable(sampler) or sampler in get_args(SamplerName):
            return sampler
        if ":" not in str(sampler):
            hint = suggestion(str(sampler), get_args(SamplerName))
            raise ValueError(f"unknown sampler {sampler!r}; {hint}")
        return find_callable(sampler)

    @field_validator("frame_count", mode="before")
    @classmethod
    def _check_count_rule(cls, rule: Any) -> Any:
        if rule is not None:
            _parse_count_rule(rule)
        return rule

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

    def _check_sampling(self) -> None:
        if self.sampler == "fps" and self.fps is None:
            raise ValueError("the fps sampler needs fps")
        if self.fps is not None and self.sampler not in ("fps", "window", "linspace"):
            raise ValueError("fps goes with the fps or window sampler, or with linspace")
        if self.sampler == "linspace" and self.fps is not None and self.frames is not None:
            raise ValueError("linspace takes frames or fps, not both")
        if (self.stride is not None or self.windows > 1) and self.sampler != "window":
            raise ValueError("stride and windows go with the window sampler")
        if self.stride is not None and self.fps is not None:
            raise ValueError("a window has a stride or an fps, not both")
        if self.align_to_stride and (self.stride is None or self.tolerance_seconds):
            raise ValueError("align_to_stride needs a stride, and takes no tolerance_seconds")
        if self.sampler == "random_frame" and self.frames != 1:
            raise ValueError("random_frame takes one frame; use segments for more")
        if self.flow and self.flow_to == "next_sample" and self.frames == 1:
            raise ValueError("flow between samples needs two frames; or set flow_to to next_frame")

    def _check_length(self) -> None:
        follows_length = self.fps is not None and self.frames is None
        for name in ("min_frames", "max_frames"):
            if getattr(self, name) and not follows_length:
                raise ValueError(f"{name} limits what fps gives, so it needs fps and no frames")
        step, remainder = self.count_rule
        if self.frame_count and not follows_length:
            if self.frames is None:
                raise ValueError("frame_count needs fps")
            if self.frames % step != remainder:
                raise ValueError(f"frames={self.frames} breaks frame_count={self.frame_count!r}")
        least, most = self.min_frames or 1, self.max_frames or MAX_SAMPLE_FRAMES
        if least > most:
            raise ValueError("min_frames is above max_frames")
        if least + (remainder - least) % step > most:
            raise ValueError(f"frame_count={self.frame_count!r} allows no count up to max_frames")

    def _check_size(self) -> None:
        budget = [name for name in PIXEL_BUDGET if getattr(self, name)]
        if self.buckets and (self.size is not None or self.short_side or budget):
            other = "size" if self.size is not None else (*budget, "short_side")[0]
            raise ValueError(f"buckets set the size, so they take no {other}")
        if budget and self.size is not None:
            raise ValueError(f"{budget[0]} chooses the size, so it needs size=None (native)")
        if (self.min_pixels or 0) > (most := self.max_pixels or MAX_FRAME_PIXELS):
            raise ValueError("min_pixels is above max_pixels")
        if (self.size_multiple or 1) ** 2 > most:
            raise ValueError("max_pixels is less than one square of size_multiple")
        if self.short_side and self.size is not None:
            if self.fit == "stretch":
                raise ValueError("short_side keeps the aspect, so it cannot go with fit='stretch'")
            if self.short_side < (self.size if isinstance(self.size, int) else min(self.size)):
                raise ValueError(
                    "short_side is too small to crop size from; raise it, or make size native"
                )

    def _check_crops(self) -> None:
        augment, has_size = self.augment, self.size is not None or self.buckets
        if augment.crops and not has_size:
            raise ValueError("a random crop needs a size")
        has_own_zoom = augment.random_crop and augment.random_crop.short_side
        if self.short_side and (augment.random_resized_crop or has_own_zoom):
            raise ValueError("the random crop chooses its own scale, so it takes no short_side")
        if self.crops > 1 and (not has_size or self.fit == "stretch"):
            raise ValueError("crops=3 needs a size, and fit='crop'")
        if self.crops > 1 and augment.moves_pixels:
            raise ValueError("crops=3 are fixed, so they take no random crop and no flip")

    def _check(self) -> None:
        """Refuse the settings that contradict each other, or that would have no effect."""
        self._check_sampling()
        self._check_length()
        self._check_size()
        self._check_crops()


def with_dependent_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in the defaults that depend on other settings."""
    has_rate = values.get("fps") is not None
    sampler = values.get("sampler", "fps" if has_rate else "uniform")
    filled = {**values, "sampler": sampler}
    if filled.get("frames") is None:
        follows_length = not isinstance(sampler, str) or (sampler == "linspace" and has_rate)
        filled["frames"] = None if follows_length else _DEFAULT_FRAMES.get(sampler)
    if any(values.get(name) for name in ("buckets", *PIXEL_BUDGET)):
        filled.setdefault("size", None)
    return filled


class NamedView(View):
    """One of a `ClipSpec`'s `views`. Its random draws are its own, unless it shares another's."""

    path_column: str | None = None
    """The column that names this view's video. The default is the row's own `path`. See
    docs/several-files.md#cameras.
    """
    offset_column: str | None = None
    """The column of the seconds to add to the row's times, to find them in this view's video."""
    same_frames_as: str | None = None
    """The name of an earlier view, whose frames this one shows too. From another file, it shows
    the same instants.
    """
    every_nth_frame: PositiveCount = 1
    """Keep only every nth of those frames, as SlowFast's slow pathway does."""
    same_crop_as: str | None = None
    """The name of an earlier view, whose random crop and flip this one has too."""

    @model_validator(mode="after")
    def _check_view(self) -> Self:
        self._check()
        if self.frames == 0:
            raise ValueError("a view needs frames")
        if self.augment.time_mask or self.augment.frequency_mask:
            raise ValueError("a view has no audio to mask; put the masks in the clip's own augment")
        if self.every_nth_frame > 1 and not self.same_frames_as:
            raise ValueError("every_nth_frame needs same_frames_as")
        if self.offset_column and self.sampler == "indices" and not self.same_frames_as:
            raise ValueError("indices count from a file's first frame, so they take no offset")
        return self
