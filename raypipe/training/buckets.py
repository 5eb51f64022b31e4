"""Which bucket each row falls into, which has to be known before any batch is put together."""

import functools

import numpy as np
from numpy.typing import NDArray

from raypipe.config import ClipSpec
from raypipe.decode.geometry import Shape
from raypipe.errors import DecodeError, warn
from raypipe.manifest import Manifest
from raypipe.storage.archives.members import PackedMember
from raypipe.transforms.sizes import frame_size
from raypipe.worker.supervisor import children_for, run_in_children
from raypipe.worker.work import Survey

_QUICK_SURVEY_FILES = 2000
_UNREADABLE = Shape(0, 0)


def row_buckets(
    spec: ClipSpec, manifest: Manifest, timeout_seconds: float = 60
) -> NDArray[np.int64] | None:
    """Number the rows so that those with equal numbers have frames of equal sizes.

    Returns None if the spec has no `buckets`.
    """
    if not (views := [view for view in spec.all_views.values() if view.buckets]):
        return None
    numbers: dict[tuple[Shape, ...], int] = {}

    @functools.cache
    def bucket_of(shape: Shape) -> int:
        return numbers.setdefault(tuple(frame_size(view, shape) for view in views), len(numbers))

    shapes = _source_shapes(spec, manifest, timeout_seconds)
    # A file that cannot be read fails when it is loaded, so it joins the first bucket.
    return np.array([0 if each == _UNREADABLE else bucket_of(each) for each in shapes], np.int64)


def _source_shapes(spec: ClipSpec, manifest: Manifest, timeout_seconds: float) -> list[Shape]:
    """Take each video's size from its pack or its row, and open only the files that have none."""
    paths, absent = manifest.columns["path"], [None] * len(manifest)
    names = ("source_height", "source_width", "source_error")
    known = list(map(_known_shape, paths, *(manifest.columns.get(name, absent) for name in names)))
    unknown = list({path: None for path, shape in zip(paths, known, strict=True) if not shape})
    if len(unknown) > _QUICK_SURVEY_FILES:
        remedy = "`raypipe probe MANIFEST --write FILE` saves them for later runs"
        warn(f"opening {len(unknown):,} videos to find their sizes for the buckets; {remedy}")
    surveyed = {}
    if unknown:
        rows = [{"key": "", "path": path} for path in unknown]
        work = Survey(spec.without_user_code())
        outcomes = run_in_children(work, rows, timeout_seconds, count=children_for(rows))
        for path, facts in zip(unknown, outcomes, strict=True):
            if not isinstance(facts, DecodeError) and "source_height" in facts:
                surveyed[path] = Shape(facts["source_height"], facts["source_width"])
    pairs = zip(paths, known, strict=True)
    return [shape or surveyed.get(path, _UNREADABLE) for path, shape in pairs]


def _known_shape(path: str, height: object, width: object, error: object) -> Shape | None:
    if isinstance(place := getattr(path, "place", None), PackedMember) and place.source_shape:
        return Shape(*place.source_shape)
    if (
        isinstance(height, int | float)
        and isinstance(width, int | float)
        and min(height, width) >= 1
    ):
        return Shape(int(height), int(width))
    return _UNREADABLE if error else None
