"""What follows decoding and needs torch: flow, augmentation of values, and a user's transforms."""

import functools
import threading

import numpy as np
import torch

from raypipe.arrays import Array, as_tensor, stack
from raypipe.clips.sampling import generator_for
from raypipe.clips.video import Pictures
from raypipe.config import ClipSpec
from raypipe.config.plugins import build
from raypipe.sample import VALUE_COLUMNS, Sample
from raypipe.transforms import values
from raypipe.transforms.flow import FlowEstimator, compute_flow
from raypipe.transforms.user_code import seeded_globals

_ON_DEVICE = ("video", "audio", "motion_vectors", "motion_valid", "flow", "flow_confidence")


class Finisher:
    """Builds the spec's models once."""

    def __init__(self, spec: ClipSpec, device: str) -> None:
        self._spec, self._device = spec, torch.device(device)
        self._lock = threading.Lock()
        self._flow = FlowEstimator(spec.flow, self._device) if spec.flow else None
        self._video_transform, self._transform = (
            None if each is None else build(each) for each in (spec.video_transform, spec.transform)
        )

    def finish_arrays(
        self, arrays: dict[str, Array], pictures: Pictures | None, epoch: int, key: str
    ) -> None:
        """Changes `arrays`, which have a first axis of windows, in place."""
        draw = functools.partial(generator_for, self._spec.seed, epoch, key)
        if pictures:
            if self._flow:  # before the colours change, and after the crop and the flip
                with self._lock:
                    arrays.update(compute_flow(self._flow, pictures))
            clips = enumerate(as_tensor(arrays["video"]))
            arrays["video"] = stack(
                [self._finish_clip(clip, draw(f"clip {at}")) for at, clip in clips]
            )
        for at, clip in enumerate(as_tensor(arrays["audio"]) if "audio" in arrays else ()):
            values.mask_audio(self._spec.augment, clip, draw(f"masks {at}"))

    def _finish_clip(self, clip: torch.Tensor, generator: np.random.Generator) -> torch.Tensor:
        values.jitter_colours(self._spec.augment, clip, generator)
        if self._video_transform is not None:
            with seeded_globals(generator, self._device):
                clip = self._video_transform(clip.to(self._device))
        return values.to_model_input(self._spec.augment, clip)

    def finish_sample(self, sample: Sample, epoch: int) -> Sample:
        """With tensors on their devices, and through the user's `transform`."""
        for name in self._spec.array_names:
            tensor = as_tensor(sample[name])
            sample[name] = tensor.to(self._device) if name in _ON_DEVICE else tensor
        if self._transform is None:
            return sample
        generator = generator_for(self._spec.seed, epoch, sample["key"], "transform")
        with seeded_globals(generator, self._device):
            changed = self._transform(dict(sample))
        if not isinstance(changed, dict):
            raise TypeError(f"transform must return the sample's dict, not {type(changed)}")
        # A job's accounts are kept by these.
        return changed | {name: sample[name] for name in ("key", "path", *VALUE_COLUMNS)}
