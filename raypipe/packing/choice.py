"""Which of a source's frames go into a packed clip."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from raypipe.clips.sampling import Indices, Selection
from raypipe.clips.spans import IndexedFile, span_seconds, timeline_for


class FrameChoice(NamedTuple):
    """Frames are counted as the source track's index counts them."""

    listed: range
    """The frames whose times the table lists."""
    held: Indices
    """Those that are encoded."""
    has_every_frame: bool
    end_seconds: float


def frames_of_span(video: IndexedFile, max_fps: float | None) -> FrameChoice:
    """Choose all that any sampler could take within the row's span."""
    whole = video.frames.timeline
    timeline = timeline_for(video)
    span = span_seconds(video.file, timeline)
    first, part = timeline.span(*span)
    # One more frame is kept after the span, as optical flow looks at the next frame.
    stop = min(first + len(part) + 1, len(whole))
    held = np.arange(first, stop)
    if max_fps:
        # A frame stays if it is on screen at one of the times i / max_fps.
        edges = np.append(part.timestamps, part.duration) - part.slack_seconds
        is_seen = np.diff(np.ceil(edges * max_fps)) > 0
        is_seen[0] = True
        held = held if is_seen.all() else first + np.flatnonzero(is_seen)
    end_seconds = max(span.end, whole.end_of(int(held[-1])))
    listed = _listed(video, first, stop)
    return FrameChoice(listed, held, len(held) == stop - first, end_seconds)


def selected_frames(video: IndexedFile, selections: Iterable[Selection]) -> FrameChoice:
    """Choose only the frames at the row's `times`."""
    whole = video.frames.timeline
    held = np.unique(np.concatenate([each.indices.ravel() for each in selections]))
    # With their neighbours' times, a reader finds the same frames and can tell any other apart.
    listed = _listed(video, max(0, int(held[0]) - 1), min(int(held[-1]) + 2, len(whole)))
    return FrameChoice(listed, held, False, whole.end_of(int(held[-1])))


def _listed(video: IndexedFile, first: int, stop: int) -> range:
    """A span in frames counts from the source's first frame, so all their times are needed."""
    if video.file.spec.span_unit == "frames":
        return range(len(video.frames.timeline))
    return range(first, stop)
