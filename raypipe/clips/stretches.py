"""Which stretch of a file a row needs, where that is known before the file is opened."""

import math

import numpy as np

from raypipe.audio import features_for
from raypipe.clips.row_files import RowFile
from raypipe.clips.spans import has_span, listed_numbers
from raypipe.config import ClipSpec

Stretch = tuple[float, float]
"""A start and an end, in seconds on the file's clock."""


def stretch_of(file: RowFile) -> Stretch | None:
    """Return all that is needed of a file, or None if it has to be read whole."""
    if file.spec.audio is None and (listed := listed_stretch(file)):
        return listed
    is_bounded = has_span(file.row) or file.offset_seconds or file.max_seconds < math.inf
    span = _known_span(file)
    if span is None or not is_bounded:
        return None
    start, end = span
    return _in_file(file, start, min(end, start + file.max_seconds))


def listed_stretch(file: RowFile) -> Stretch | None:
    """Return the stretch from the first of the row's `times` to the last, if no view needs more."""
    span = _known_span(file)
    if span is None or not file.spec.takes_only_times:
        return None
    views = file.spec.all_views.values()
    start, end = span
    times = listed_numbers(file.row, "times")
    within = np.clip(times, start, end)
    is_far_outside = np.abs(times - within).max() > 1e-3
    if is_far_outside and not all(view.clamp for view in views):
        return None  # The row fails, and its message needs the span's true end.
    tolerance = max(view.tolerance_seconds for view in views)
    return _in_file(file, float(within.min()) - tolerance, float(within.max()) + tolerance)


def heard_seconds(spec: ClipSpec) -> float:
    """Return how much of a span the audio features take in. It may be infinite."""
    assert spec.audio is not None
    features = features_for(spec.audio)
    return features.max_samples / features.input.sample_rate_hz


def _known_span(file: RowFile) -> tuple[float, float] | None:
    """Return the row's span on its own clock, unless it takes the whole file to tell."""
    spec, row = file.spec, file.row
    counts = spec.count_frames or spec.span_unit == "frames" or spec.has_sampler("indices")
    if counts or spec.metadata:
        return None
    start = float(row.get("start") or 0)
    end = math.inf if row.get("end") is None else float(row["end"])
    return (start, end) if 0 <= start < end else None


def _in_file(file: RowFile, start: float, end: float) -> Stretch:
    return max(0, start + file.offset_seconds), max(0, end + file.offset_seconds)
