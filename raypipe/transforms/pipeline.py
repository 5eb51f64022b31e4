"""What follows decoding and needs torch: flow, augmentation of values, and a user's transforms."""

import functools
import threading

import numpy as np
import torch

from raypipe.arrays import Array, as_tensor, stack
from raypipe.config import ClipSpec
from raypipe.config.plugins import build
from raypipe.sample import VALUE_COLUMNS, ClipRequest, Row, Sample
from raypipe.transforms import values
from raypipe.transforms.flow import FlowEstimator, compute_flow
from raypipe.transforms.global_seeds import seeded_globals
from raypipe.transforms.seeding import generator_for
from raypipe.transforms.user_code import running_user_code

_ON_DEVICE = ("video", "audio", "motion_vectors", "motion_valid", "flow", "flow_confidence")


class Transforms:
    """A spec's flow model and transforms, built once, and the order in which they apply."""

    def __init__(self, spec: ClipSpec, device: str) -> None:
        self._spec, self._device = spec, torch.device(device)
        self._flow_lock = threading.Lock()
        self._flow = self._video_transform = self._transform = None
        if spec.flow:
            with running_user_code("flow model", spec.flow):
                self._flow = FlowEstimator(spec.flow, self._device)
        if spec.video_transform is not None:
            with running_user_code("video_transform", spec.video_transform):
                self._video_transform = build(spec.video_transform)
        if spec.transform is not None:
            with running_user_code("transform", spec.transform):
                self._transform = build(spec.transform)

    def augment(self, arrays: dict[str, Array], request: ClipRequest) -> dict[str, Array]:
        """Add the flow, and augment the video and the audio. Arrays are (windows, ...)."""
        seed = (self._spec.seed, request.epoch, request.row["key"])
        if self._flow:  # Flow sees the crop and the flip, but not the changed colours.
            with self._flow_lock, running_user_code("flow model", self._flow.model, request.row):
                arrays = arrays | compute_flow(self._flow, arrays)
        if "video" in arrays:
            windows = as_tensor(arrays["video"])
            augment_video = functools.partial(self._augment_video, request.row)
            generators = (generator_for(*seed, f"clip {at}") for at in range(len(windows)))
            arrays["video"] = stack(list(map(augment_video, windows, generators)))
        if "audio" in arrays:
            for at, window in enumerate(as_tensor(arrays["audio"])):
                values.mask_audio(self._spec.augment, window, generator_for(*seed, f"masks {at}"))
        return {name: array for name, array in arrays.items() if not name.startswith("next_")}

    def _augment_video(
        self, row: Row, video: torch.Tensor, generator: np.random.Generator
    ) -> torch.Tensor:
        augment = self._spec.augment
        values.jitter_colours(augment, video, generator)
        if self._video_transform is None:
            return values.to_model_input(augment, video)
        video = video.to(self._device)
        with running_user_code("video_transform", self._spec.video_transform, row):
            with seeded_globals(generator, self._device):
                changed = self._video_transform(video)
            if not isinstance(changed, torch.Tensor):
                raise TypeError(f"a video_transform must return a tensor, not {type(changed)}")
            return values.to_model_input(augment, changed)

    def finish(self, sample: Sample, epoch: int) -> Sample:
        """Turn the arrays into tensors on their devices, and apply the user's `transform`."""
        for name in self._spec.array_names:
            tensor = as_tensor(sample[name])
            sample[name] = tensor.to(self._device) if name in _ON_DEVICE else tensor
        if self._transform is None:
            return sample
        generator = generator_for(self._spec.seed, epoch, sample["key"], "transform")
        with running_user_code("transform", self._spec.transform, sample):
            with seeded_globals(generator, self._device):
                changed = self._transform(dict(sample))
            if not isinstance(changed, dict):
                raise TypeError(f"transform must return the sample's dict, not {type(changed)}")
        # A job counts its clips by these values, so a transform cannot change them.
        return changed | {name: sample[name] for name in ("key", "path", *VALUE_COLUMNS)}
