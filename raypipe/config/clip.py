"""`ClipSpec`: what one sample holds."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from raypipe.config.audio import AudioSetting, Waveform, parse_audio, preset_name
from raypipe.config.augment import AUDIO_AUGMENTS, Augment
from raypipe.config.base import Count, suggestion
from raypipe.config.plugins import Plugin
from raypipe.config.view import (
    PIXEL_BUDGET,
    SAMPLING_SETTINGS,
    NamedView,
    View,
    with_dependent_defaults,
)
from raypipe.limits import MAX_SAMPLE_FRAMES
from raypipe.sample import METADATA_COLUMNS, VALUE_COLUMNS, view_key

_MAX_VIEWS = 64
# If a view has one of these settings, it does not take the clip's that would contradict it.
_REPLACES = {
    "sampler": tuple(
        set(SAMPLING_SETTINGS) - {"frames", "position", "tolerance_seconds", "match", "clamp"}
    ),
    "path_column": ("boxes",),  # They are drawn on another camera's picture.
    "same_frames_as": SAMPLING_SETTINGS,
    "fps": ("stride",),
    "stride": ("fps",),
    "size": ("buckets", *PIXEL_BUDGET),
    "buckets": ("size", "short_side", *PIXEL_BUDGET),
    **dict.fromkeys(PIXEL_BUDGET, ("size", "buckets")),
}
_CROP_SETTINGS = {"random_resized_crop", "random_crop", "flip"}


class ClipSpec(View):
    """What one sample holds: which frames, at what size, and which audio features.

    In a job file, this is `clip`.

    Raises:
        ConfigError: A setting is unknown, has a bad value, or contradicts another.

    Example:
        ```python
        from raypipe import ClipLoader, ClipSpec

        spec = ClipSpec(sampler="window", frames=8, stride=4, size=224, audio="whisper")
        sample = ClipLoader(spec)("match.mp4")
        assert sample["video"].shape == (8, 3, 224, 224)
        ```
    """

    views: dict[str, NamedView] | None = None
    """Several arrays of frames from one decode, by name. Each view starts from this spec's own
    settings. See docs/shapes.md#views.
    """
    audio: Annotated[AudioSetting, BeforeValidator(parse_audio)] = "ast"
    """The audio features: a preset (`ast`, `cavmae`, `beats`, `imagebind`, `whisper`, `vggish`,
    `vggsound` or `waveform`), your own settings, or `none`. See docs/audio.md.
    """
    audio_view: str | None = None
    """The view whose windows the audio covers. The default is the first."""
    audio_offset_column: str | None = None
    """The column of the seconds to add to the row's times, to find them in its `audio_path`. See
    docs/several-files.md#a-separate-audio-file.
    """
    metadata: bool = False
    """Add the source's rate, length and size, and how much of the audio is not padding. See
    docs/shapes.md#metadata.
    """
    seed: Count = 0
    """Random draws depend only on this seed, the epoch and the row's key."""
    span_unit: Literal["seconds", "frames"] = "seconds"
    """The unit of a row's `start` and `end`: `seconds` or `frames`."""
    video_stream: Count | None = None
    """Which video stream to read, counting from 0 and without cover art. The default is FFmpeg's
    choice. `raypipe probe` lists the streams.
    """
    audio_stream: Count | None = None
    """Which audio stream to read, counting from 0. The default is the one that the ffmpeg command
    takes.
    """
    keep_truncated: bool = False
    """Keep what can be decoded of a truncated file, and set the sample's `truncated`. Otherwise
    such a file fails.
    """
    count_frames: bool = False
    """Read the whole file even for a short span, so that frame numbers are counted and never
    estimated. See docs/long-videos.md#spans.
    """
    fast: bool = False
    """Decode faster on the CPU, at the price of inexact pixels. See
    docs/sampling.md#trading-exactness-for-speed.
    """
    tone_map: bool = True
    """Convert HDR video, and BT.2020 colours, to look as ordinary video does. Without this they are
    washed out. See docs/decoding.md#hdr.
    """
    bit_depth: Literal[8, 16] = 8
    """`8` gives uint8 frames. `16` gives uint16 frames, in which grey video such as a depth map
    keeps its codes. See docs/decoding.md#depth-maps.
    """
    transform: Plugin | None = None
    """Your own function, class or `module:name`. It takes the whole sample, and returns a sample,
    or None to drop it. See docs/training.md#your-own-code.
    """

    @property
    def all_views(self) -> Mapping[str, View]:
        """The views by name. Without `views`, the spec is its own, and that one's name is ""."""
        if self.frames == 0:
            return {}
        return self.views or {"": self}

    @property
    def audio_clips(self) -> int:
        """The length of the audio's first axis, which is left out if it is 1."""
        return self.all_views.get(self.audio_view or "", self).clips

    def has_sampler(self, *names: str) -> bool:
        return any(view.sampler in names for view in self.all_views.values())

    @property
    def takes_only_times(self) -> bool:
        """Whether all its frames are at the times that the rows list."""
        return self.frames != 0 and all(view.sampler == "times" for view in self.all_views.values())

    @property
    def file_columns(self) -> list[str]:
        """The columns other than `path` that name the views' videos."""
        named = (view.path_column for view in (self.views or {}).values())
        return [column for column in dict.fromkeys(named) if column and column != "path"]

    @property
    def offset_columns(self) -> list[str]:
        named = [view.offset_column for view in (self.views or {}).values()]
        return [column for column in dict.fromkeys([*named, self.audio_offset_column]) if column]

    @property
    def box_columns(self) -> list[str]:
        return list(dict.fromkeys(view.boxes for view in self.all_views.values() if view.boxes))

    @property
    def listed_columns(self) -> list[str]:
        """The columns in which the rows list their frames: `times`, `indices`, both or neither."""
        return [column for column in ("times", "indices") if self.has_sampler(column)]

    @property
    def changes_values(self) -> bool:
        """Whether anything is computed from the decoded arrays, a `transform` aside."""
        steps: list[object] = [self.augment.time_mask, self.augment.frequency_mask]
        for view in self.all_views.values():
            steps += [view.augment.color_jitter, view.augment.normalize]
            steps += [view.flow, view.video_transform]
        has_layout = any(view.augment.layout != "TCHW" for view in self.all_views.values())
        return has_layout or any(step is not None for step in steps)

    @property
    def user_code(self) -> dict[str, Callable[..., Any]]:
        """The user's own samplers, transforms and flow models, by the names of their settings."""
        code: dict[str, Any] = {"transform": self.transform}
        for name, view in self.all_views.items():
            prefix = f"views.{name}." if name else ""
            for setting in ("sampler", "video_transform", "flow"):
                code[prefix + setting] = getattr(view, setting)
        return {setting: each for setting, each in code.items() if callable(each)}

    def without_user_code(self) -> Self:
        """Return this spec without the user's own samplers, transforms and flow models."""
        plain = self._without_user_code()
        if plain is self and not self.user_code:
            return self
        views = self.views and {
            name: each._without_user_code() for name, each in self.views.items()
        }
        return plain.model_copy(update={"transform": None, "views": views})

    def with_raw_frames(self) -> Self:
        """Return this spec without `normalize` and `layout`, unless its `transform` sees them."""
        if self.transform is not None:
            return self
        views = self.views and {name: each._with_raw_frames() for name, each in self.views.items()}
        return self._with_raw_frames().model_copy(update={"views": views})

    def bytes_per_pixel_of(self, view: View) -> int:
        """Return the bytes that one pixel of a view's frame takes, with its flow and confidence."""
        bytes_per_value = max(view.augment.bytes_per_value, self.bit_depth // 8)
        return 3 * bytes_per_value + (12 if view.flow else 0)

    def arrays_of(self, view: View) -> list[str]:
        """Return the arrays that a view gives, without the view's name."""
        has_own_size = view.size is None and (
            self.metadata or view.short_side or view.buckets or view.has_pixel_budget
        )
        groups = {
            ("video", "timestamps", "frame_indices", "frame_valid"): True,
            ("crop_box", "flipped"): view.augment.moves_pixels,
            ("boxes", "boxes_valid"): view.boxes is not None,
            ("motion_vectors", "motion_valid"): view.motion_vectors,
            ("flow", "flow_confidence"): view.flow is not None,
            ("frame_size",): has_own_size,
        }
        return [name for names, is_present in groups.items() if is_present for name in names]

    @property
    def array_names(self) -> list[str]:
        """The arrays that a sample holds, before a user's `transform`."""
        views = self.all_views.items()
        names = [view_key(each, name) for name, view in views for each in self.arrays_of(view)]
        if self.audio is not None:
            names.insert(4, "audio")  # Shards have always had it after the first four.
            names += ["audio_valid_length"] if self.metadata else []
        return names

    @property
    def value_types(self) -> dict[str, type]:
        """The plain values that a sample holds beside its row's columns."""
        if not self.metadata:
            return VALUE_COLUMNS
        return VALUE_COLUMNS | (METADATA_COLUMNS if self.all_views else {"source_duration": float})

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if isinstance(views := values.get("views"), dict) and views:
            values = values | {"views": _with_inherited_settings(views, values)}
            values["audio_view"] = values.get("audio_view") or next(iter(views))
        return with_dependent_defaults(values)

    @model_validator(mode="after")
    def _check_video(self) -> Self:
        if self.views is None:
            self._check()
            self._check_time_settings()
        elif self.frames == 0:
            raise ValueError("frames=0 reads no video, so it takes no views")
        else:
            _check_views(self.views)
            _check_each_setting_is_used(self, self.views)
            if self.span_unit == "frames" and next(iter(self.views.values())).offset_column:
                cause = "a span in frames counts from the first frame of the first view's file"
                raise ValueError(f"{cause}, so that view takes no offset_column")
        if self.audio_view is not None and self.audio_view not in (self.views or ()):
            raise ValueError(f"audio_view: there is no view {self.audio_view!r}")
        if len(set(self.array_names)) < len(self.array_names):
            raise ValueError("views: two of their arrays would have the same name")
        views = self.all_views.values()
        if sum((view.frames or 0) * view.clips for view in views) > MAX_SAMPLE_FRAMES:
            raise ValueError(f"a sample holds at most {MAX_SAMPLE_FRAMES:,} frames")
        return self

    def _check_time_settings(self) -> None:
        """With views these may be meant for only some, or for one that shares another's frames."""
        if self.clamp and self.sampler != "times":
            raise ValueError("clamp goes with the times sampler")
        goes_by_time = self.sampler in ("times", "uniform", "fps")
        goes_by_time |= self.sampler == "window" and self.fps is not None
        if self.match != "on_screen" and not goes_by_time:
            raise ValueError("match goes with times, uniform, fps, or a window at an fps")

    @model_validator(mode="after")
    def _check_bit_depth(self) -> Self:
        if self.bit_depth == 8:
            return self
        if self.frames == 0:
            raise ValueError("frames=0 reads no video, so it takes no bit_depth")
        for view in self.all_views.values():
            if view.augment.color_jitter or view.augment.normalize or view.flow:
                raise ValueError(
                    "color_jitter, normalize and flow need 8-bit frames, so they cannot go with "
                    "bit_depth=16; scale the values in a video_transform"
                )
        return self

    @model_validator(mode="after")
    def _check_audio_only(self) -> Self:
        if self.frames != 0:
            return self
        if self.audio is None:
            raise ValueError("frames=0 with no audio leaves nothing to load")
        if self.sampler != "uniform" or self.span_unit == "frames":
            raise ValueError("frames=0 reads no video, so it takes no sampler and no span_unit")
        changes_video = self.augment.model_dump(exclude_defaults=True, exclude=AUDIO_AUGMENTS)
        if self.motion_vectors or self.flow or self.video_transform or changes_video:
            raise ValueError("frames=0 reads no video, so it has none to augment and no motion")
        if self.crops > 1 or self.short_side or self.buckets or self.has_pixel_budget:
            raise ValueError("frames=0 reads no video, so it takes no crops, short_side or buckets")
        if self.boxes:
            raise ValueError("frames=0 reads no video, so it takes no boxes")
        return self

    @model_validator(mode="after")
    def _check_audio(self) -> Self:
        augment = self.augment
        if (augment.time_mask or augment.frequency_mask) and self.audio is None:
            raise ValueError("time_mask and frequency_mask need audio")
        if self.audio_stream is not None and self.audio is None:
            raise ValueError("audio_stream needs audio")
        if self.audio_offset_column is not None and self.audio is None:
            raise ValueError("audio_offset_column needs audio")
        is_waveform = self.audio == "waveform" or isinstance(self.audio, Waveform)
        if augment.frequency_mask and is_waveform:
            raise ValueError("a waveform has no frequency axis to mask")
        if augment.mask_before_normalize and preset_name(self.audio) == "vggsound":
            raise ValueError("mask_before_normalize needs a fixed mean, and vggsound has none")
        return self


def _with_inherited_settings(views: dict[Any, Any], clip: dict[str, Any]) -> dict[Any, Any]:
    """Give each view the settings of the clip that it does not set itself."""
    inherited = {name: value for name, value in clip.items() if name in View.model_fields}
    if isinstance(augment := inherited.get("augment"), Augment | dict):
        inherited["augment"] = {k: v for k, v in dict(augment).items() if k not in AUDIO_AUGMENTS}
    filled: dict[Any, Any] = {}
    for name, own in views.items():
        if own is not None and not isinstance(own, dict):  # It is complete, or no view at all.
            filled[name] = own
            continue
        own = own or {}
        replaced = {
            other for key in own if own[key] is not None for other in _REPLACES.get(key, ())
        }
        base = {key: value for key, value in inherited.items() if key not in replaced}
        if (source := filled.get(str(own.get("same_frames_as")))) is not None:
            shared = (*SAMPLING_SETTINGS, "pad")
            base = base | {key: value for key, value in dict(source).items() if key in shared}
        filled[name] = base | own
    return filled


def _check_views(views: dict[str, NamedView]) -> None:
    if not 1 <= len(views) <= _MAX_VIEWS:
        raise ValueError(f"views should name from 1 to {_MAX_VIEWS} views")
    earlier: dict[str, NamedView] = {}
    for name, view in views.items():
        if not re.fullmatch(r"[a-z0-9_]{1,32}", name):
            rule = "up to 32 small letters, digits and _"
            raise ValueError(f"views: a name should be {rule}, not {name!r:.100}")
        for setting in ("same_frames_as", "same_crop_as"):
            if (other := getattr(view, setting)) is not None and other not in earlier:
                hint = suggestion(other, earlier) if earlier else "this is the first"
                raise ValueError(f"views.{name}.{setting} should name an earlier view; {hint}")
        if view.same_frames_as:
            _check_same_frames(name, view, earlier[view.same_frames_as])
        if view.same_crop_as:
            _check_same_crop(name, view, earlier[view.same_crop_as])
        earlier[name] = view


def _check_each_setting_is_used(clip: ClipSpec, views: dict[str, NamedView]) -> None:
    """Refuse a setting of the clip, such as the command's --size, that every view replaces."""
    skipped = {"augment": AUDIO_AUGMENTS}
    plain, own, *of_views = (e.model_dump(exclude=skipped) for e in (View(), clip, *views.values()))
    implied = with_dependent_defaults({"fps": clip.fps})["sampler"]
    for name in View.model_fields:
        is_default = own[name] in (None, plain[name]) or (name, own[name]) == ("sampler", implied)
        if name == "frames" and clip.sampler == "random_frame":
            continue
        if not is_default and all(view[name] != own[name] for view in of_views):
            raise ValueError(f"{name} has no effect, as no view takes it; set it in the views")


def _check_same_frames(name: str, view: NamedView, source: NamedView) -> None:
    for setting in (*SAMPLING_SETTINGS, "pad"):
        if getattr(view, setting) != getattr(source, setting):
            raise ValueError(
                f"views.{name} has same_frames_as, so it takes no {setting} of its own"
            )


def _check_same_crop(name: str, view: NamedView, source: NamedView) -> None:
    own, others = (each.augment.model_dump(include=_CROP_SETTINGS) for each in (view, source))
    is_alike = (own, view.windows, view.short_side) == (others, source.windows, source.short_side)
    if not (source.augment.moves_pixels and is_alike):
        needs = "the same random crop, flip, short_side and windows"
        raise ValueError(f"views.{name}.same_crop_as needs both views to have {needs}")
