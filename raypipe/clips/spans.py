"""A row's span and its listed times, and where they lie in each of its files."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe.clips.row_files import RowFile
from raypipe.decode.demux.index import FrameIndex
from raypipe.decode.demux.timeline import Timeline
from raypipe.errors import OutOfRangeError

_MIN_HELD_SECONDS = 1


class Span(NamedTuple):
    """Seconds on a file's clock, or on a row's. The two differ by the file's offset."""

    start: float
    end: float

    def shifted(self, seconds: float) -> "Span":
        return Span(self.start + seconds, self.end + seconds)


class IndexedFile(NamedTuple):
    """What choosing frames has to know of a video."""

    file: RowFile
    frames: FrameIndex
    audio_seconds: float = 0
    """When the file's own audio ends. The last frame stays on screen until then."""


def has_span(row: Mapping[str, Any]) -> bool:
    return row.get("start") is not None or row.get("end") is not None


def row_span(row: Mapping[str, Any], length: float, unit: str = "s", offset: float = 0) -> Span:
    """Return a row's `start` and `end` in a file of this length, which the `offset` leads into.

    Negative values count from the end. With a negative offset, the span may begin before the file.
    """
    start = float(row.get("start") or 0)
    end = math.inf if row.get("end") is None else float(row["end"])
    first, last = (edge + length if edge < 0 else edge + offset for edge in (start, end))
    span = Span(first, min(last, length))
    if span.start < offset or span.end <= max(0, span.start):
        shift = f" at an offset of {offset:g}" if offset else ""
        cause = f"its span, {start:g} to {end:g}{shift}, holds none of its {length:g} {unit}"
        raise OutOfRangeError.of(row["path"], cause)
    return span


def span_seconds(file: RowFile, timeline: Timeline) -> Span:
    """Return the part of a video that the row's span covers, on the video's clock."""
    if file.spec.span_unit == "seconds":
        start, end = row_span(file.row, timeline.duration, offset=file.offset_seconds)
        return Span(max(0, start), end)
    first, stop = row_span(file.row, len(timeline), "frames")
    return Span(float(timeline.timestamps[int(first)]), timeline.end_of(math.ceil(stop) - 1))


def listed_numbers(row: Mapping[str, Any], column: str) -> NDArray[np.float64]:
    """Parse a row's `times` or `indices`: a list, or text such as "1 2.5" or "[1, 2.5]"."""
    value = row.get(column)
    parts = value
    if isinstance(value, str):
        text = value.strip("[]() ")
        # Commas are decimal where something else parts the numbers, as in "0,5 1,5".
        if re.search(r"\d,\d", text) and re.search(r"\d\s*[;|]\s*\d|\d\s+\d", text):
            text = text.replace(",", ".")
        parts = re.split(r"[\s,;|]+", text)
    try:
        numbers = np.atleast_1d(np.asarray(parts, np.float64))
    except (TypeError, ValueError):
        numbers = np.empty(0)
    usable = numbers.ndim == 1 and numbers.size and np.isfinite(numbers).all()
    if not usable or (column == "indices" and (numbers % 1).any()):
        kind = "whole numbers" if column == "indices" else "numbers"
        raise ValueError(f"the {column} sampler needs a column {column!r} of {kind}, not {value!r}")
    return numbers


def timeline_for(video: IndexedFile) -> Timeline:
    """Fit a video's timeline to the times that a row names."""
    spec, row, offset = video.file.spec, video.file.row, video.file.offset_seconds
    timeline = video.frames.timeline
    if offset:
        timeline = timeline.allowing_for([offset])
    times = listed_numbers(row, "times").tolist() if spec.has_sampler("times") else []
    if spec.span_unit == "seconds":
        times += [float(row[edge]) for edge in ("start", "end") if row.get(edge) is not None]
    if not times:
        return timeline
    timeline = timeline.allowing_for(times)
    # A player holds the last frame while the audio goes on. But audio often outlasts the video by
    # a packet or two, and a span that merely reaches into those is cut to the video.
    start = float(row.get("start") or 0) + offset
    starts_after_video = spec.has_sampler("times") or start >= timeline.duration
    margin = 0 if starts_after_video else _MIN_HELD_SECONDS
    is_held = video.audio_seconds > timeline.duration + margin
    if is_held and min(times) >= 0 and max(times) + offset >= timeline.duration:
        return replace(timeline, duration=video.audio_seconds)
    return timeline
