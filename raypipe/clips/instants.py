"""Finds the frames for given instants: a row's `times`, or those of another file's frames."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from raypipe.clips.row_files import RowFile
from raypipe.clips.spans import Span
from raypipe.config.view import View
from raypipe.decode.demux.timeline import Timeline
from raypipe.errors import OutOfRangeError

Seconds = NDArray[np.float64]
Matcher = Callable[[Seconds], NDArray[np.int64]]
"""Gives the frame for each time. Both count from the start of the row's span."""
# Times that need `match: nearest` were rounded, and so were the edges of their spans.
_ROUNDING_SECONDS = 1e-3


def part_for_samplers(
    view: View, file: RowFile, timeline: Timeline, span: Span
) -> tuple[int, Timeline, Matcher]:
    """Return the span's first frame, its own timeline, and the view's way to match times in it."""
    first, part = timeline.span(*span)
    if view.match == "on_screen":
        return first, part, part.indices_at

    # The part has its first frame at 0, however long ago that appeared, so it cannot tell nearness.
    def nearest(seconds: Seconds) -> NDArray[np.int64]:
        return frames_at(view, file, timeline, span, span.start + seconds) - first

    return first, part.with_more_slack(_ROUNDING_SECONDS / 2), nearest


def frames_at(
    view: View, file: RowFile, timeline: Timeline, span: Span, seconds: Seconds
) -> NDArray[np.int64]:
    """Return the frame for each of the file's times. None is outside the span."""
    within = seconds.clip(*span)
    if within.min() < timeline.timestamps[0] - timeline.slack_seconds:
        raise lacking_frames_error(file)
    rounding = _ROUNDING_SECONDS if view.match == "nearest" else 0
    first, part = timeline.span(span.start, span.end - rounding)
    match = timeline.indices_nearest if view.match == "nearest" else timeline.indices_at
    return match(within).clip(first, first + len(part) - 1)


def times_inside(
    view: View, file: RowFile, timeline: Timeline, span: Span, seconds: Seconds
) -> NDArray[np.bool_]:
    """Tell which listed times are in the span. Without `clamp`, any other fails the row."""
    rounding = timeline.slack_seconds if view.clamp else 0
    if view.match == "nearest":
        rounding = _ROUNDING_SECONDS
    is_inside = (seconds >= span.start - rounding) & (seconds < span.end - rounding)
    if not (view.clamp or is_inside.all()):
        raise outside_error(file, span, seconds[~is_inside][0])
    return is_inside


def outside_error(file: RowFile, span: Span, seconds: float) -> OutOfRangeError:
    """The span and the time are on the file's clock, and the message is on the row's."""
    start, end = span.shifted(-file.offset_seconds)
    cause = f"time {seconds - file.offset_seconds:g} s is outside {start:g} to {end:g} s"
    if file.offset_seconds:
        cause += f", at an offset of {file.offset_seconds:g}"
    return OutOfRangeError.of(file.path, cause)


def lacking_frames_error(file: RowFile) -> OutOfRangeError:
    cause = "the pack holds only the frames at the `times` and with the `match` it was made with"
    return OutOfRangeError.of(file.path, cause)
