"""When each frame is on screen."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FLOAT_SLACK_SECONDS = 1e-6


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
    def from_ticks(cls, ticks: NDArray[np.int64], last_ticks: float, tick: Fraction) -> Self:
        """From rising times since the first frame, and the last frame's length, in ticks."""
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
        """The frame on screen at each time. Times outside the video give the nearest end."""
        later = np.asarray(seconds, np.float64) + self.slack_seconds
        found = np.searchsorted(self.timestamps, later, side="right") - 1
        return np.maximum(found, 0).astype(np.int64)

    def end_of(self, index: int) -> float:
        """When a frame leaves the screen."""
        return float(self.timestamps[index + 1]) if index + 1 < len(self) else self.duration

    def span(self, start_seconds: float, end_seconds: float) -> tuple[int, "Timeline"]:
        """The frames on screen from start until end, on a clock that begins at start.

        Also gives the number of the first of them.
        """
        first = int(self.indices_at(start_seconds))
        stop = int(np.searchsorted(self.timestamps, end_seconds - self.slack_seconds))
        timestamps = self.timestamps[first : max(stop, first + 1)] - start_seconds
        timestamps[0] = 0
        return first, Timeline(timestamps, end_seconds - start_seconds, self.slack_seconds)
