"""Samples as the arguments of a Hugging Face processor or model."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe.arrays import as_numpy, as_tensor
from raypipe.errors import ConfigError
from raypipe.sample import METADATA_COLUMNS, Sample, view_key

if TYPE_CHECKING:
    import torch


class _Clip(NamedTuple):
    """One window of one sample, without padding."""

    video: "torch.Tensor"
    numbers: NDArray[np.int64]
    seconds: NDArray[np.float64]
    source: dict[str, float]


def collate_for_transformers(
    samples: Sequence[Sample], view: str = "", name: str = "pixel_values"
) -> dict[str, "torch.Tensor"]:
    """Join samples into a video classifier's inputs, for a `Trainer`'s `data_collator`.

    Clips that are not `ok`, and rows without a label, get the label -100, which the model's loss
    ignores. Wrap your metrics in `without_ignored` to leave them out there too.

    Args:
        samples: Those of a `ClipDataset` or a `ShardDataset`, with `augment.normalize` as the model
            needs it, and with class numbers from `read.classes`.
        view: The view to take, if the spec has several.
        name: What the model calls its frames. V-JEPA 2 has `pixel_values_videos`.

    Returns:
        `pixel_values` as float (N, T, 3, H, W), unless the spec has another `layout`, on the device
        that they were on. If the manifest has labels, `labels` is int64 (N,) on the CPU.

    Raises:
        ConfigError: The Trainer has removed the samples' keys, the frames are not normalised, or
            the labels are not single class numbers.

    Example:
        ```python
        from raypipe import ClipDataset, ClipSpec, collate_for_transformers

        spec = ClipSpec(audio=None, augment={"normalize": True})
        dataset = ClipDataset("videos/list.csv", spec, options={"classes": ["cat", "dog"]})
        inputs = collate_for_transformers([dataset[0], dataset[1]])
        assert inputs["pixel_values"].shape == (2, 16, 3, 224, 224)
        ```
    """
    import torch

    from raypipe.training.batches import IGNORED_LABEL, collate

    if "key" not in samples[0]:
        raise ConfigError("the samples lack their keys; pass remove_unused_columns=False")
    batch = collate(samples)
    video = batch.get(view_key("video", view))
    if video is None:
        raise ConfigError(f"the sample has no {view_key('video', view)!r}; give its view's name")
    if not video.is_floating_point():
        raise ConfigError("a model takes normalised frames; write augment={'normalize': True}")
    if "label" not in batch:
        return {name: video}
    labels = batch["label"]
    if not (torch.is_tensor(labels) and labels.dtype == torch.int64 and labels.ndim == 1):
        raise ConfigError(
            "only a loss over one class number for each clip can ignore failed clips; write "
            "options={'classes': list_classes(MANIFEST)}, or use `collate` and weigh by `ok`"
        )
    is_ok = batch.get("ok", torch.ones(len(labels), dtype=torch.bool))
    return {name: video, "labels": labels.where(is_ok, IGNORED_LABEL)}


def without_ignored(compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `Trainer`'s `compute_metrics`, so that it sees no clip whose label is -100.

    Args:
        compute_metrics: Takes an `EvalPrediction` of a classifier.

    Returns:
        The function to give to the Trainer.

    Example:
        ```python
        from raypipe import without_ignored


        @without_ignored
        def accuracy(found):
            return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}
        ```
    """
    from raypipe.training.batches import IGNORED_LABEL

    @functools.wraps(compute_metrics)
    def on_real_clips(found: Any, **options: Any) -> Any:
        is_real = found.label_ids != IGNORED_LABEL

        def real_part(values: Any) -> Any:
            if isinstance(values, tuple | list):
                return type(values)(map(real_part, values))
            if isinstance(values, Mapping):
                return {name: real_part(each) for name, each in values.items()}
            return None if values is None else values[is_real]

        parts = real_part([found.predictions, found.label_ids, found.inputs])
        return compute_metrics(type(found)(*parts, losses=real_part(found.losses)), **options)

    return on_real_clips


def for_transformers(
    samples: Mapping[str, Any] | Sequence[Mapping[str, Any]], view: str = ""
) -> dict[str, Any]:
    """Return the keywords that give a processor these frames, with their true times.

    Use it as `processor(text=..., **for_transformers(sample))`. The spec needs `metadata=True`.

    Args:
        samples: A sample, a list of samples, or a batch. Clips that are not `ok` are left out.
        view: The view to take, if the spec has several.

    Returns:
        `videos`, a list of uint8 (T, 3, H, W) on the device that they were on, without padding
        and with an entry for each window and crop; their `video_metadata`; and
        `do_sample_frames=False`, without which a processor would sample from the frames again.

    Raises:
        ConfigError: The samples lack that view or the metadata, or their frames are not uint8 in
            the layout TCHW.
        ImportError: `transformers` is not installed.

    Example:
        ```python
        from transformers import Qwen3VLVideoProcessor
        from raypipe import ClipLoader, Job, for_transformers

        sample = ClipLoader(Job.from_yaml("qwen_vl").clip)("match.mp4")
        processor = Qwen3VLVideoProcessor(cap_pixels_per_frame=False)
        inputs = processor(**for_transformers(sample), do_resize=False, return_tensors="pt")
        ```
    """
    from transformers.video_utils import VideoMetadata

    given = [samples] if isinstance(samples, Mapping) else samples
    clips = [clip for sample in given for clip in _clips_of(sample, view)]
    metadata = []
    for clip in clips:
        numbers = _numbers_at_even_rate(clip)
        metadata.append(
            VideoMetadata(
                total_num_frames=_frames_covered(numbers, int(clip.source["source_frames"])),
                fps=clip.source["source_fps"],
                width=int(clip.source["source_width"]),
                height=int(clip.source["source_height"]),
                duration=clip.source["source_duration"],
                frames_indices=numbers.tolist(),
            )
        )
    videos = [clip.video for clip in clips]
    return {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}


def _clips_of(sample: Mapping[str, Any], view: str) -> Iterator[_Clip]:
    """Split a sample or a batch along the axes that come before its frames."""
    if view_key("video", view) not in sample:
        raise ConfigError(f"the sample has no {view_key('video', view)!r}; give its view's name")
    if not sample.keys() >= METADATA_COLUMNS.keys():
        raise ConfigError("for_transformers needs samples of a spec with metadata=True")
    video = as_tensor(sample[view_key("video", view)])
    names = ("frame_valid", "frame_indices", "timestamps")
    valid, numbers, seconds = (as_numpy(sample[view_key(name, view)]) for name in names)
    if str(video.dtype) != "torch.uint8" or video.shape[:-2] != (*valid.shape, 3):
        raise ConfigError("a processor takes uint8 TCHW frames; leave out normalize and layout")
    sizes, is_batch = sample.get(view_key("frame_size", view)), isinstance(sample["key"], list)
    for at in np.ndindex(valid.shape[:-1]):
        if count := int(valid[at].sum()):  # A clip that failed has no valid frame.
            height, width = video.shape[-2:] if sizes is None else sizes[at].tolist()
            source = {
                name: float(sample[name][at[0]] if is_batch else sample[name])
                for name in METADATA_COLUMNS
            }
            frames = video[at][:count, :, :height, :width]
            yield _Clip(frames, numbers[at][:count], seconds[at][:count], source)


def _numbers_at_even_rate(clip: _Clip) -> NDArray[np.int64]:
    """Return frame numbers that give the true times when a processor divides them by the rate.

    They are the frames' own numbers, unless the rate varies.
    """
    exact = clip.seconds * clip.source["source_fps"]
    is_even = np.abs(clip.numbers - exact).max() <= 1
    return clip.numbers if is_even else exact.round().astype(np.int64)


def _frames_covered(numbers: NDArray[np.int64], source_frames: int) -> int:
    """Return the length of what the frames were taken from, which may be a span or a window.

    Qwen2.5-VL works out the time between frames from this length and their count.
    """
    if len(numbers) < 2:
        return source_frames
    step = np.ptp(numbers) / (len(numbers) - 1)
    covers_all = numbers.min() <= step and source_frames - numbers.max() <= 2 * step
    return source_frames if covers_all else max(1, round(step * len(numbers)))
