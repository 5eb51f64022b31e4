"""`collate`: samples to a batch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raypipe.arrays import Array, as_tensor, is_array
from raypipe.sample import Sample

Batch = dict[str, Any]
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def collate(samples: Sequence[Sample], *, pin_memory: bool = False) -> Batch:
    """Join samples into a batch, for a DataLoader's `collate_fn`.

    Arrays and numbers become tensors with a first axis of clips, on the device that they were on.
    Values of unlike types are promoted to a common one. Other values become lists.

    Arrays of unlike shapes are padded with zeros at the end of each axis. `frame_valid` then marks
    the real frames, `frame_size` gives their real height and width, and `audio_lengths` gives the
    real length of each `audio`'s last axis.

    Args:
        samples: The samples, such as those of a `ClipDataset` or a `ShardDataset`.
        pin_memory: Whether tensors on the host are made in pinned memory, ready for an upload.
            That needs CUDA, so it is not for a DataLoader's workers.

    Returns:
        A dict with the samples' keys. By default `video` is uint8 (N, T, 3, H, W), `audio` is
        float32 (N, bins, frames), and `audio_lengths` is int64 (N,) on the CPU. The arrays of a
        sample that is not `ok` are zeros.

    Raises:
        ValueError: The arrays of one key have different numbers of axes.

    Example:
        ```python
        from raypipe import ClipLoader, collate

        loader = ClipLoader()
        batch = collate([loader("a.mp4"), loader("b.mp4")])
        assert batch["video"].shape == (2, 16, 3, 224, 224)
        ```
    """
    is_ok = [sample.get("ok", True) for sample in samples]
    batch: Batch = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values = [sample.get(name) for sample in samples]
        try:
            batch |= _collate_field(name, values, is_ok, pin_memory)
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            error.args = (f"cannot collate {name!r}: {error}",)
            raise
    return batch


def _collate_field(name: str, values: list[Any], is_ok: list[bool], pinned: bool) -> Batch:
    known = [each for each, ok in zip(values, is_ok, strict=True) if ok and each is not None]
    known = known or [each for each in values if each is not None]
    if not (known and all(map(is_array, known))):
        return {name: _numbers(values, is_ok, known, pinned)}
    real = [each if ok else None for each, ok in zip(values, is_ok, strict=True)]
    fields = {name: _stack(real, known, pinned)}
    if name == "audio":
        lengths = [0 if each is None else each.shape[-1] for each in real]
        fields["audio_lengths"] = torch.tensor(lengths, pin_memory=pinned)
    return fields


def _stack(arrays: Sequence["Array | None"], known: Sequence[Array], pinned: bool) -> torch.Tensor:
    if len({each.ndim for each in known}) > 1:
        shapes = sorted({tuple(each.shape) for each in known})
        raise ValueError(f"its arrays have the shapes {shapes}")
    shape = tuple(max(sizes) for sizes in zip(*(each.shape for each in known), strict=True))
    tensors = [as_tensor(np.empty(0, e.dtype) if isinstance(e, np.ndarray) else e) for e in known]
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    if dtype.is_floating_point and not all(each.is_floating_point() for each in tensors):
        dtype = torch.promote_types(dtype, torch.float32)  # An integer could overflow float16.
    pinned = pinned and tensors[0].is_cpu
    out = tensors[0].new_empty((len(arrays), *shape), dtype=dtype, pin_memory=pinned)
    for place, array in zip(out, arrays, strict=True):
        if array is None or array.shape != shape:
            place.zero_()
        if isinstance(array, np.ndarray):  # which may be read-only, as torch's cannot
            place.numpy()[(*map(slice, array.shape), ...)] = array
        elif array is not None:
            place[(*map(slice, array.shape), ...)] = array
    return out


def _numbers(values: list[Any], is_ok: list[bool], known: list[Any], pinned: bool) -> Any:
    """Return a tensor if every clip that loaded has a number, and otherwise the list."""
    kinds = {type(each.item() if isinstance(each, np.generic) else each) for each in known}
    has_gap = any(ok and each is None for each, ok in zip(values, is_ok, strict=True))
    if not kinds or has_gap or not kinds <= _NUMBERS.keys():
        return values
    numbers = [
        each if isinstance(each, int | float | np.number | np.bool_) else 0 for each in values
    ]
    # A failed clip keeps its row's value, which may be the only fraction.
    kinds |= {float for each in numbers if float(each) % 1}
    dtype = _NUMBERS[max(kinds, key=list(_NUMBERS).index)]
    return torch.tensor(numbers, dtype=dtype, pin_memory=pinned)
