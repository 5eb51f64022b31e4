"""The steps after decoding, which run in whichever process has the frames."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from raypipe.arrays import Array
from raypipe.clips.video import Arrays, view_arrays
from raypipe.config import ClipSpec
from raypipe.decode.decoder import Frames
from raypipe.decode.nvdec.plan import NvdecPlan
from raypipe.errors import cuda_errors_as_gpu_errors
from raypipe.sample import ClipRequest, Sample, check_no_column_is_replaced, plain_row, view_key

if TYPE_CHECKING:
    from raypipe.transforms.pipeline import Transforms

_building_lock = threading.Lock()


class ClipVideo(NamedTuple):
    """What was read from one of a row's videos."""

    views: dict[str, Arrays]
    """For each view that shows it, the arrays that need no decoding, such as `timestamps`."""
    frames: Frames | NvdecPlan
    """It is still a plan if a trainer is to decode it."""


class Clip(NamedTuple):
    """What was read from a row's files, before any transform. A `Forwarder`'s can be pickled."""

    videos: list[ClipVideo]
    frames_counted: bool
    audio: Arrays
    facts: dict[str, Any]

    @property
    def decoder(self) -> str:
        """The decoder that has made its frames, or is to make them: NVDEC only if it has all."""
        decoded = [each.frames for each in self.videos if isinstance(each.frames, Frames)]
        uses_cpu = not self.videos or any(frames.decoder == "cpu" for frames in decoded)
        return "cpu" if uses_cpu else "nvdec"

    @property
    def fallback_reason(self) -> str:
        decoded = [each.frames for each in self.videos if isinstance(each.frames, Frames)]
        return next((frames.fallback_reason for frames in decoded if frames.fallback_reason), "")


class Finisher:
    """Makes a sample of a decoded clip. It can be pickled, and builds the user's code once.

    Args:
        spec: What a sample holds.
        device: Where the frames, audio and motion go when they become tensors.
        tensors: Whether all arrays become tensors even if no `transform` needs that.
    """

    def __init__(self, spec: ClipSpec, device: str, *, tensors: bool) -> None:
        self._spec, self._device = spec, device
        self._changes_values = spec.changes_values
        self._makes_tensors = tensors or spec.transform is not None
        self._transforms: Transforms | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transforms": None}

    def prepare(self) -> "Transforms | None":
        """Build the transforms once. Return None if nothing needs them, as they load torch."""
        if self._makes_tensors or self._changes_values:
            from raypipe.transforms.pipeline import Transforms

            with _building_lock:
                self._transforms = self._transforms or Transforms(self._spec, self._device)
        return self._transforms

    @cuda_errors_as_gpu_errors()
    def __call__(self, request: ClipRequest, clip: Clip) -> Sample:
        """Augment the arrays, add the row's columns, and apply the user's transforms."""
        transforms = self.prepare()
        by_view: dict[str, Arrays] = {}
        for video in clip.videos:
            assert isinstance(video.frames, Frames)
            by_view |= view_arrays(video.views, video.frames)
        augmenting = transforms if self._changes_values else None
        arrays: Arrays = {}
        for name in self._spec.all_views:
            own = by_view.pop(name)
            own = augmenting.augment_view(name, own, request) if augmenting else own
            arrays |= {view_key(key, name): _squeezed(array) for key, array in own.items()}
        if clip.audio and augmenting:
            augmenting.mask_audio(clip.audio["audio"], request)
        arrays |= {key: _squeezed(array) for key, array in clip.audio.items()}
        check_no_column_is_replaced(arrays, request.row, self._spec.box_columns)
        values = {
            "frames_counted": clip.frames_counted,
            "decoder": clip.decoder,
            "fallback_reason": clip.fallback_reason,
        }
        sample = plain_row(request.row) | arrays | values | clip.facts
        if transforms and self._makes_tensors:
            return transforms.finish(sample, request)
        return sample


def _squeezed(array: Array) -> Array:
    """Leave out the first axis, of clips, if there is only one."""
    return array[0, ...] if len(array) == 1 else array
