"""`collate`: samples to a batch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raypipe.arrays import Array, as_lists, as_tensor, is_array
from raypipe.config import ClipSpec
from raypipe.failures import BATCH_COLUMNS
from raypipe.manifest import Manifest
from raypipe.manifest.column_types import (
    ColumnTypes,
    TypedSample,
    array_type,
    as_numbers,
    type_names,
    types_of,
)
from raypipe.sample import Sample, rename_reserved

Batch = dict[str, Any]
IGNORED_LABEL = -100
"""The class number that torch's losses ignore."""
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def column_types_in_batches(manifest: Manifest, spec: ClipSpec) -> ColumnTypes:
    computed = {*spec.value_types, *spec.array_names}
    return types_of(rename_reserved(manifest.columns, BATCH_COLUMNS), computed)


def collate(samples: Sequence[Sample], *, pin_memory: bool = False) -> Batch:
    """Join samples into a batch, for a DataLoader's `collate_fn`.

    Arrays and numbers become tensors with a first axis of clips, on the device that they were on.
    Values of unlike types are promoted to a common one. Other values become lists.

    For a dataset's samples, a column has the same type in every batch. If some of the manifest's
    rows lack it, it is a list with None for those. A `label` of class numbers stays a tensor then,
    with -100 for those rows and for clips that are not `ok`. A column whose cells are all lists of
    numbers with one shape is a tensor. For samples from no dataset, that holds for lists of floats.

    Arrays of unlike shapes are padded with zeros at the end of each axis. `frame_valid` then marks
    the real frames, `frame_size` gives their real height and width, and `audio_lengths` gives the
    real length of each `audio`'s last axis. `boxes_valid` marks the real `boxes`.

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
    types = next((each.column_types for each in samples if isinstance(each, TypedSample)), {})
    sparse = [name for name, kinds in types.items() if "none" in kinds and kinds != ["none"]]
    for name in dict.fromkeys([*(name for sample in samples for name in sample), *sparse]):
        values = [sample.get(name) for sample in samples]
        kinds = types.get(name, [])
        if any(isinstance(each, np.ndarray) and each.dtype == object for each in values):
            values = list(map(as_lists, values))  # Such are the nested lists that pandas has read.
            kinds = []
        try:
            column = _collate_column(name, values, is_ok, kinds, pin_memory)
            if column is None:
                batch |= _collate_field(name, values, is_ok, pin_memory)
            else:
                batch[name] = column
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            error.args = (f"cannot collate {name!r}: {error}",)
            raise
    return batch


def _collate_column(
    name: str, values: list[Any], is_ok: list[bool], kinds: list[str], pinned: bool
) -> Any:
    """Join a manifest's column by its types, or return None if its values have to decide."""
    real = [each if ok else None for each, ok in zip(values, is_ok, strict=True)]
    if declared := array_type(kinds):
        return _collate_lists(values, is_ok, *declared, pinned)
    # Such are the lists of a column that has several shapes.
    kinds = ["list" if "[" in kind else kind for kind in kinds]
    if not kinds and type_names(real) in (["list"], ["list", "none"]):
        return _collate_untyped_lists(values, is_ok, pinned)
    is_transformed = not set(type_names(real)) <= {*kinds, "none"}
    if is_transformed or kinds in ([], ["other"]):
        return None
    if name == "label" and kinds == ["int", "none"]:
        numbers = [IGNORED_LABEL if each is None else each for each in real]
        return torch.tensor(numbers, dtype=torch.int64, pin_memory=pinned)
    if {"none", "list", "other"}.intersection(kinds):
        return values
    if any(ok and each is None for each, ok in zip(values, is_ok, strict=True)):
        return None  # A transform has removed it.
    dtype = next(_NUMBERS[kind] for kind in (float, int, bool) if kind.__name__ in kinds)
    numbers = [
        each if isinstance(each, int | float | np.number | np.bool_) else 0 for each in values
    ]
    return torch.tensor(numbers, dtype=dtype, pin_memory=pinned)


def _collate_lists(
    values: list[Any], is_ok: list[bool], dtype: np.dtype[Any], shape: tuple[int, ...], pinned: bool
) -> torch.Tensor | None:
    """Join a column's lists of numbers, or return None if a transform has made others of them."""
    arrays = []
    for value, ok in zip(values, is_ok, strict=True):
        numbers = as_numbers([value]) if isinstance(value, list | tuple) else None
        has_shape = numbers is not None and numbers.shape[1:] == shape
        if numbers is not None and has_shape and np.can_cast(numbers.dtype, dtype, "same_kind"):
            arrays.append(numbers[0].astype(dtype))
        elif ok:
            return None
        else:
            arrays.append(np.zeros(shape, dtype))
    return _stack(arrays, arrays, pinned)


def _collate_untyped_lists(values: list[Any], is_ok: list[bool], pinned: bool) -> Any:
    """Lists of whole numbers stay lists here, as tokens and classes vary in their count."""
    numbers = as_numbers([each for each, ok in zip(values, is_ok, strict=True) if ok])
    if numbers is None or numbers.dtype.kind != "f":
        return None
    return _collate_lists(values, is_ok, numbers.dtype, numbers.shape[1:], pinned)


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
