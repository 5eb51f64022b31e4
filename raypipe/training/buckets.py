"""Which bucket each row falls into, which has to be known before any batch is put together."""

import functools

import numpy as np
from numpy.typing import NDArray

from raypipe.config import ClipSpec
from raypipe.decode.geometry import Shape
from raypipe.errors import DecodeError, warn
from raypipe.job.survey import SMALL_SURVEY_FILES, Survey
from raypipe.manifest import Manifest
from raypipe.storage.archives.members import PackedMember
from raypipe.transforms.sizes import frame_size

_UNREADABLE = Shape(0, 0)


def paths_to_survey(spec: ClipSpec, manifest: Manifest) -> set[str]:
    """Return the videos whose sizes the buckets need, and which neither a pack nor a row gives."""
    if not any(view.buckets for view in spec.all_views.values()):
        return set()
    shapes = zip(manifest.columns["path"], _known_shapes(manifest), strict=True)
    paths = {path for path, shape in shapes if shape is None}
    if len(paths) > SMALL_SURVEY_FILES:
        remedy = "`raypipe probe MANIFEST --write FILE` saves them for later runs"
        warn(f"opening {len(paths):,} videos to find their sizes for the buckets; {remedy}")
    return paths


def row_buckets(spec: ClipSpec, manifest: Manifest, survey: Survey) -> NDArray[np.int64] | None:
    """Number the rows so that those with equal numbers have frames of equal sizes.

    Args:
        spec: If it has no `buckets`, the result is None.
        manifest: The rows.
        survey: It has the contents of `paths_to_survey`.
    """
    views = [view for view in spec.all_views.values() if view.buckets]
    if not views or not manifest:
        return None
    bucket_by_sizes: dict[tuple[Shape, ...], int] = {}

    @functools.cache
    def bucket_of(shape: Shape) -> int:
        if shape == _UNREADABLE:
            return 0  # It fails when it is loaded, so any bucket will do.
        sizes = tuple(frame_size(view, shape) for view in views)
        return bucket_by_sizes.setdefault(sizes, len(bucket_by_sizes))

    buckets = []
    for path, known in zip(manifest.columns["path"], _known_shapes(manifest), strict=True):
        buckets.append(bucket_of(known or _surveyed_shape(survey, path)))
    return np.array(buckets, np.int64)


def _known_shapes(manifest: Manifest) -> list[Shape | None]:
    absent = [None] * len(manifest)
    heights = manifest.columns.get("source_height", absent)
    widths = manifest.columns.get("source_width", absent)
    errors = manifest.columns.get("source_error", absent)
    return list(map(_known_shape, manifest.columns["path"], heights, widths, errors))


def _known_shape(path: str, height: object, width: object, error: object) -> Shape | None:
    """Take a video's size from its pack, or from the columns that `raypipe probe` has saved."""
    place = getattr(path, "place", None)
    if isinstance(place, PackedMember) and place.source_shape:
        return Shape(*place.source_shape)
    if (
        isinstance(height, int | float)
        and isinstance(width, int | float)
        and min(height, width) >= 1
    ):
        return Shape(int(height), int(width))
    if error:
        return _UNREADABLE
    return None


def _surveyed_shape(survey: Survey, path: str) -> Shape:
    facts = survey.contents[path]
    if isinstance(facts, DecodeError) or "source_height" not in facts:
        return _UNREADABLE
    return Shape(facts["source_height"], facts["source_width"])
