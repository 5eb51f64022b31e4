"""Augments samples that come from shards, whose frames are decoded and scaled already."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.nn.functional import interpolate

from raypipe.audio import features_for
from raypipe.config import Augment, ClipSpec
from raypipe.config.augment import AUDIO_AUGMENTS
from raypipe.config.base import Size, parse_size
from raypipe.config.view import View
from raypipe.decode.demux.orientation import Orientation
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Region, Shape, output_shape
from raypipe.errors import ConfigError
from raypipe.sample import Sample, view_key
from raypipe.transforms import values
from raypipe.transforms.boxes import move_boxes
from raypipe.transforms.crops import draw_crop
from raypipe.transforms.seeding import generator_for

_MOVE_WITH_PIXELS = ("crop_box", "motion_vectors", "flow")


class StoredAugment:
    """Applies an `Augment` with the draws of a seed, an epoch and the sample's key.

    Args:
        augment: The settings.
        size: What a random crop is scaled to. None is the stored frames' size.
        seed: Selects the draws.
    """

    def __init__(self, augment: Augment | Mapping[str, Any], size: Any, seed: int) -> None:
        self._augment, self._seed = Augment.model_validate(augment), seed
        self._size: Size = parse_size(size)
        crop = self._augment.random_crop
        if self._size and not self._augment.crops:
            raise ConfigError("size is that of a random crop, and the augment has none")
        if crop and not (self._size or crop.short_side):
            raise ConfigError("random_crop needs a size or a short_side, or it would keep all")

    def __call__(self, sample: Sample, epoch: int, clip_settings: Mapping[str, Any]) -> Sample:
        """Return the sample, augmented. Its arrays are CPU tensors, and may be changed in place."""
        augment, sample = self._augment, dict(sample)
        views = _view_names(sample, clip_settings)
        if augment.moves_pixels or augment.color_jitter or augment.normalize or self._has_layout:
            if not views:
                raise ConfigError("the shards hold no video to augment")
            for view in views:
                self._check_view(sample, view, clip_settings)
                sample |= self._augment_view(sample, view, epoch)
        if augment.time_mask or augment.frequency_mask:
            self._mask_audio(sample, epoch, clip_settings)
        return sample

    @property
    def _has_layout(self) -> bool:
        return self._augment.layout != "TCHW"

    def _check_view(self, sample: Sample, view: str, clip_settings: Mapping[str, Any]) -> None:
        video, indices = (
            sample[view_key("video", view)],
            sample.get(view_key("frame_indices", view)),
        )
        settings = (clip_settings.get("views") or {}).get(view, clip_settings)
        layout = settings.get("augment", {}).get("layout", "TCHW")
        # A transform may have removed the indices.
        leading = video.shape[:-3] if indices is None else indices.shape
        has_frames = video.ndim in (4, 5) and video.shape[:-2] == (*leading, 3)
        if video.dtype == torch.uint16 and (self._augment.color_jitter or self._augment.normalize):
            raise ConfigError("color_jitter and normalize need 8-bit frames, and these have 16")
        if not has_frames or layout != "TCHW" or video.dtype not in (torch.uint8, torch.uint16):
            remedy = "write them without `normalize` and `layout`, and give those here"
            raise ConfigError(f"only uint8 (T, 3, H, W) frames can be augmented; {remedy}")
        for name in _MOVE_WITH_PIXELS if self._augment.moves_pixels else ():
            if view_key(name, view) in sample:
                raise ConfigError(f"a crop or a flip would make the shards' `{name}` wrong")

    def _augment_view(self, sample: Sample, view: str, epoch: int) -> Sample:
        video = sample[view_key("video", view)]
        clips, boxes, flips = [], [], []
        for at, clip in enumerate(video.reshape(-1, *video.shape[-4:])):
            # Views share their draws, so that those of one shape stay aligned.
            generator = generator_for(self._seed, epoch, sample["key"], f"stored clip {at}")
            if self._augment.moves_pixels:
                clip, box, flipped = self._crop_and_flip(clip, generator)
                boxes.append(box)
                flips.append(flipped)
            values.jitter_colours(self._augment, clip, generator)
            clips.append(values.to_model_input(self._augment, clip))
        arrays = {"video": torch.stack(clips)}
        if boxes:
            arrays |= {"crop_box": torch.tensor(boxes).float(), "flipped": torch.tensor(flips)}
        if boxes and view_key("boxes_valid", view) in sample:
            arrays |= self._moved_boxes(sample, view, boxes, flips)
        if self._size and view_key("frame_size", view) in sample:
            arrays["frame_size"] = torch.tensor(
                [output_shape(self._size, Shape(0, 0))] * len(clips)
            )
        has_clips = video.ndim == 5
        return {view_key(name, view): e if has_clips else e[0] for name, e in arrays.items()}

    def _moved_boxes(
        self, sample: Sample, view: str, crops: list[list[int]], flips: list[bool]
    ) -> Sample:
        """Return a view's `boxes` and `boxes_valid` after each clip's crop, with a clips axis."""
        stored = Shape(*sample[view_key("video", view)].shape[-2:])
        size = output_shape(self._size, stored)
        given = sample[view_key("boxes", view)].numpy()
        shares = given.reshape(len(crops), *given.shape[-2:]) / np.tile(stored[::-1], 2)
        moved = []
        for boxes, (top, left, height, width), flipped in zip(shares, crops, flips, strict=True):
            edges = np.divide([top, left, top + height, left + width], [*stored] * 2)
            moved.append(move_boxes(boxes, Region(*edges), flipped, size))
        pixels, valid = map(np.stack, zip(*moved, strict=True))
        return {"boxes": torch.from_numpy(pixels), "boxes_valid": torch.from_numpy(valid)}

    def _crop_and_flip(
        self, clip: torch.Tensor, generator: np.random.Generator
    ) -> tuple[torch.Tensor, list[int], bool]:
        """Return the frames, the crop's top, left, height and width, and whether it is flipped."""
        stored = Shape(*clip.shape[-2:])
        size = output_shape(self._size, stored)
        # The stored frames stand where a video would, so that a crop is drawn as in a job.
        frames = cast(VideoTrack, SimpleNamespace(native_shape=stored, orientation=Orientation()))
        view = View.model_construct(size=tuple(size), augment=self._augment)
        region, flipped = draw_crop(view, frames, generator)
        box = [0, 0, *stored]
        if region:
            top, height = _pixels(region.top, region.bottom, stored.height)
            left, width = _pixels(region.left, region.right, stored.width)
            box, clip = (
                [top, left, height, width],
                clip[..., top : top + height, left : left + width],
            )
            if (height, width) != size:
                clip = _resize(clip, size)
        return _flip(clip) if flipped else clip, box, flipped

    def _mask_audio(self, sample: Sample, epoch: int, clip_settings: Mapping[str, Any]) -> None:
        if "audio" not in sample:
            raise ConfigError("the shards hold no audio to mask")
        value = 0.0
        if "audio" in clip_settings:  # The spec refuses masks that these features cannot take.
            masks = self._augment.model_dump(include=AUDIO_AUGMENTS)
            spec = ClipSpec(audio=clip_settings["audio"], augment=Augment(**masks))
            if self._augment.mask_before_normalize and spec.audio:
                value = features_for(spec.audio).normalised_zero
        elif self._augment.mask_before_normalize:
            raise ConfigError("mask_before_normalize needs the job's folder, with its _job.json")
        indices = sample.get(view_key("frame_indices", clip_settings.get("audio_view") or ""))
        has_clips = indices is not None and indices.ndim == 2
        for at, clip in enumerate(sample["audio"] if has_clips else [sample["audio"]]):
            generator = generator_for(self._seed, epoch, sample["key"], f"stored masks {at}")
            values.mask_audio(self._augment, clip, generator, value)


def _resize(clip: torch.Tensor, size: Shape) -> torch.Tensor:
    if clip.dtype == torch.uint16:  # Torch has few operations for this type.
        return _resize(clip.float(), size).round_().to(torch.uint16)
    resized: torch.Tensor = interpolate(clip, tuple(size), mode="bilinear", antialias=True)
    return resized


def _flip(clip: torch.Tensor) -> torch.Tensor:
    if clip.dtype == torch.uint16:
        return clip.view(torch.int16).flip(-1).view(torch.uint16)
    return clip.flip(-1)


def _view_names(sample: Sample, clip_settings: Mapping[str, Any]) -> list[str]:
    """Name the views whose frames the sample has. Without `_job.json`, their indices show them."""
    indexed = (name for name in sample if name.startswith("frame_indices_"))
    names = ["", *(clip_settings.get("views") or ())]
    names += [name.removeprefix("frame_indices_") for name in indexed]
    return [
        name
        for name in dict.fromkeys(names)
        if torch.is_tensor(sample.get(view_key("video", name)))
    ]


def _pixels(start: float, stop: float, length: int) -> tuple[int, int]:
    """Turn two edges, as shares of a side, into a first pixel and a count."""
    count = min(length, max(1, round((stop - start) * length)))
    return min(round(start * length), length - count), count
