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


class Clip(NamedTuple):
    """What was read from a file, before any transform. With a `Forwarder` it can be pickled."""

    views: dict[str, Arrays]
    """Each view's arrays that need no decoding, such as `timestamps`."""
    video: Frames | NvdecPlan | None
    """It is still a plan if a trainer is to decode it, and None if the spec takes no frames."""
    frames_counted: bool
    audio: Arrays
    facts: dict[str, Any]

    @property
    def decoder(self) -> str:
        """The decoder that has made its frames, or is to make them."""
        if isinstance(self.video, NvdecPlan):
            return "nvdec"
        return self.video.decoder if self.video else "cpu"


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
        transforms, frames = self.prepare(), clip.video
        assert not isinstance(frames, NvdecPlan)
        augmenting = transforms if self._changes_values else None
        arrays: Arrays = {}
        for name, own in (view_arrays(clip.views, frames) if frames else {}).items():
            own = augmenting.augment_view(name, own, request) if augmenting else own
            arrays |= {view_key(key, name): _squeezed(array) for key, array in own.items()}
        if clip.audio and augmenting:
            augmenting.mask_audio(clip.audio["audio"], request)
        arrays |= {key: _squeezed(array) for key, array in clip.audio.items()}
        check_no_column_is_replaced(arrays, request.row)
        values = {
            "frames_counted": clip.frames_counted,
            "decoder": clip.decoder,
            "fallback_reason": frames.fallback_reason if frames else "",
        }
        sample = plain_row(request.row) | arrays | values | clip.facts
        if transforms and self._makes_tensors:
            return transforms.finish(sample, request)
        return sample


def _squeezed(array: Array) -> Array:
    """Leave out the first axis, of clips, if there is only one."""
    return array[0, ...] if len(array) == 1 else array
