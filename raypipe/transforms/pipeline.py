"""What follows decoding and needs torch: flow, augmentation of values, and a user's transforms."""

import functools
import threading

import numpy as np
import torch

from raypipe.arrays import Array, as_tensor, stack
from raypipe.audio import features_for
from raypipe.config import ClipSpec
from raypipe.config.plugins import build
from raypipe.config.view import View
from raypipe.errors import DroppedError
from raypipe.sample import ClipRequest, Row, Sample, view_key
from raypipe.transforms import values
from raypipe.transforms.flow import FlowEstimator, compute_flow
from raypipe.transforms.seeding import generator_for, seeded_globals
from raypipe.transforms.user_code import running_user_code

_ON_DEVICE = ("video", "motion_vectors", "motion_valid", "flow", "flow_confidence")


class _ViewTransforms:
    """One view's flow model and transform, and the order in which its steps apply."""

    def __init__(self, view: View, name: str, device: torch.device) -> None:
        self._view, self._name, self._device = view, name, device
        self._flow_lock = threading.Lock()
        self._flow = self._video_transform = None
        if view.flow:
            with running_user_code("flow model", view.flow):
                self._flow = FlowEstimator(view.flow, device)
        if view.video_transform is not None:
            with running_user_code("video_transform", view.video_transform):
                self._video_transform = build(view.video_transform)

    def __call__(
        self, arrays: dict[str, Array], request: ClipRequest, seed: int
    ) -> dict[str, Array]:
        if self._flow:  # Flow sees the crop and the flip, but not the changed colours.
            with self._flow_lock, running_user_code("flow model", self._flow.model, request.row):
                arrays = arrays | compute_flow(self._flow, arrays)
        draw = functools.partial(generator_for, seed, request.epoch, request.seed_key)
        clips = [
            self._augment_video(request.row, clip, draw(f"clip {at}", self._name))
            for at, clip in enumerate(as_tensor(arrays["video"]))
        ]
        kept = {name: array for name, array in arrays.items() if not name.startswith("next_")}
        if self._video_transform is not None and "frame_size" in kept and clips[0].ndim == 4:
            size = [clips[0].shape[self._view.augment.layout.index(axis)] for axis in "HW"]
            kept["frame_size"] = np.array([size] * len(clips))
        return kept | {"video": stack(clips)}

    def _augment_video(
        self, row: Row, video: torch.Tensor, generator: np.random.Generator
    ) -> torch.Tensor:
        augment = self._view.augment
        values.jitter_colours(augment, video, generator)
        if self._video_transform is None:
            return values.to_model_input(augment, video)
        video = video.to(self._device)
        with running_user_code("video_transform", self._view.video_transform, row):
            with seeded_globals(generator, self._device):
                changed = self._video_transform(video)
            if not isinstance(changed, torch.Tensor):
                raise TypeError(f"a video_transform must return a tensor, not {type(changed)}")
            return values.to_model_input(augment, changed)


class Transforms:
    """A spec's flow models and transforms, which are built once."""

    def __init__(self, spec: ClipSpec, device: str) -> None:
        self._spec, self._device = spec, torch.device(device)
        views = spec.all_views.items()
        self._views = {name: _ViewTransforms(view, name, self._device) for name, view in views}
        self._on_device = {
            "audio",
            *(view_key(e, name) for e in _ON_DEVICE for name in self._views),
        }
        self._array_names = spec.array_names
        self._transform = None
        if spec.transform is not None:
            with running_user_code("transform", spec.transform):
                self._transform = build(spec.transform)

    def augment_view(
        self, name: str, arrays: dict[str, Array], request: ClipRequest
    ) -> dict[str, Array]:
        """Add a view's flow, and augment its video. Arrays are (clips, ...)."""
        return self._views[name](arrays, request, self._spec.seed)

    def mask_audio(self, audio: Array, request: ClipRequest) -> None:
        """Mask float32 (clips, ...) in place."""
        spec = self._spec
        assert spec.audio is not None
        is_before = spec.augment.mask_before_normalize
        value = features_for(spec.audio).normalised_zero if is_before else 0
        for at, clip in enumerate(as_tensor(audio)):
            generator = generator_for(spec.seed, request.epoch, request.seed_key, f"masks {at}")
            values.mask_audio(spec.augment, clip, generator, value)

    def finish(self, sample: Sample, request: ClipRequest) -> Sample:
        """Turn the arrays into tensors on their devices, and apply the user's `transform`."""
        for name in self._array_names:
            tensor = as_tensor(sample[name])
            sample[name] = tensor.to(self._device) if name in self._on_device else tensor
        if self._transform is None:
            return sample
        generator = generator_for(self._spec.seed, request.epoch, request.seed_key, "transform")
        with running_user_code("transform", self._spec.transform, sample):
            with seeded_globals(generator, self._device):
                changed = self._transform(dict(sample))
            if not isinstance(changed, dict | None):
                expected = "the sample's dict, or None to drop it"
                raise TypeError(f"transform must return {expected}, not {type(changed)}")
        if changed is None:
            raise DroppedError.of(sample["path"])
        # A job counts its clips by these values, so a transform cannot change them.
        return changed | {name: sample[name] for name in ("key", "path", *self._spec.value_types)}
