"""When each frame is on screen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FLOAT_SLACK_SECONDS = 1e-6
_LONGEST_SECONDS = 1e9


@dataclass(frozen=True, eq=False)
class Timeline:
    """The frames of a video, or of a span of one, in the order they are shown.

    Time 0 is the first of them, except in the index of a stretch that was reached by seeking.
    """

    timestamps: NDArray[np.float64]
    """Seconds at which each frame appears, rising. Shape (frames,), read-only."""
    duration: float
    """Seconds until the last frame leaves the screen."""
    slack_seconds: float = _FLOAT_SLACK_SECONDS
    """How far rounding may have moved a timestamp."""

    def __post_init__(self) -> None:
        self.timestamps.flags.writeable = False

    @classmethod
    def from_ticks(cls, ticks: NDArray[Any], last_ticks: float, tick: Fraction) -> Self:
        """Make one from rising times since the first frame and the last frame's length."""
        seconds = ticks.astype(np.float64) * tick.numerator / tick.denominator
        steps = np.diff(ticks)
        # Matroska stores 30 fps as steps of 33 and 34 ms. Taken at their word, those times would
        # make sampling at 30 fps repeat some frames and skip others.
        rounded = tick <= Fraction(1, 1000) and len(steps) > 1 and np.ptp(steps) == 1
        if rounded and abs(last_ticks - steps.mean()) < 1:
            last_ticks = float(steps.mean())
        duration = float(seconds[-1]) + last_ticks * tick.numerator / tick.denominator
        return cls(seconds, duration, _FLOAT_SLACK_SECONDS + (float(tick) / 2 if rounded else 0))

    def __len__(self) -> int:
        return len(self.timestamps)

    @property
    def is_variable_rate(self) -> bool:
        steps = np.diff(self.timestamps)
        return len(steps) > 1 and bool(np.ptp(steps) > 2 * self.slack_seconds)

    def count_at_rate(self, fps: float, start_seconds: float = 0.0) -> int:
        """How many of the times start + i / fps fall before the end."""
        return max(1, math.ceil((self.duration - start_seconds - 2 * self.slack_seconds) * fps))

    def indices_at(self, seconds: ArrayLike) -> NDArray[np.int64]:
        """Return the frame on screen at each time. Times outside the video give the nearest end."""
        times = np.asarray(seconds)
        later = times.astype(np.float64) + self.slack_seconds
        if times.dtype == np.float32:
            later += np.spacing(np.abs(times))
        found = np.searchsorted(self.timestamps, later, side="right") - 1
        return np.maximum(found, 0).astype(np.int64)

    def indices_nearest(self, seconds: ArrayLike) -> NDArray[np.int64]:
        """Return the frame whose own time is nearest to each time. A tie goes to the earlier."""
        halfway = (self.timestamps[:-1] + self.timestamps[1:]) / 2
        earlier = np.asarray(seconds, np.float64) - _FLOAT_SLACK_SECONDS
        return np.searchsorted(halfway, earlier).astype(np.int64)

    def with_more_slack(self, seconds: float) -> Self:
        return replace(self, slack_seconds=self.slack_seconds + seconds)

    def allowing_for(self, times: Sequence[float]) -> Self:
        """Return this timeline, with slack for float32 rounding if a user's times show it.

        Parquet and torch hold times as float32, in which frame 1000 of 30 fps is at 33.333332 s,
        just before it appears. Such a time is a float32 exactly, or as Python prints one. Whole
        milliseconds are taken at their word, as that is how people type times.
        """
        rounded = [np.float32(min(abs(time), _LONGEST_SECONDS)) for time in times]
        pairs = zip(map(abs, times), rounded, strict=True)
        if all(round(time, 3) == time for time in times):
            return self
        if not all(time in (float(each), float(str(each))) for time, each in pairs):
            return self
        return self.with_more_slack(float(np.spacing(max(rounded))))

    def end_of(self, index: int) -> float:
        """When a frame leaves the screen."""
        return float(self.timestamps[index + 1]) if index + 1 < len(self) else self.duration

    def span(self, start_seconds: float, end_seconds: float) -> tuple[int, "Timeline"]:
        """Return the number of the first frame on screen in a span, and the span's timeline.

        That timeline's clock begins at the span's start.
        """
        first = int(self.indices_at(start_seconds))
        stop = int(np.searchsorted(self.timestamps, end_seconds - self.slack_seconds))
        timestamps = self.timestamps[first : max(stop, first + 1)] - start_seconds
        timestamps[0] = 0
        return first, Timeline(timestamps, end_seconds - start_seconds, self.slack_seconds)
