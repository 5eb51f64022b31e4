"""Which packet holds which frame. Built from the packets, never from a header's counts."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raypipe.decode.demux.bitstream import CLOSED, DROPPABLE, ENTRY
from raypipe.decode.demux.clock import RESTART_SECONDS, without_outliers
from raypipe.decode.demux.timeline import Timeline

_SQUEEZED_SECONDS = 1e-4  # how long a frame stays on screen if a later one is due before it
_MAX_OVERLAPPED_FRAMES = 32


class TimestampError(Exception):
    """The timestamps go back in a way that no join explains."""


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """A packet's *position* is its place in decode order, and its *rank* that in display order."""

    positions: NDArray[np.int64]
    """The position of each shown frame's packet. Shape (frames,)."""
    ranks: list[int]
    """By position, counting the frames that are decoded but not shown."""
    traits: list[int]
    """By position; see `bitstream`."""
    entries: list[int]
    """The positions at which decoding can start, rising. Never empty."""
    timeline: Timeline
    origin_seconds: float
    """The container's clock when the first frame is shown."""
    surveyed: bool
    """Whether this comes from decoding the stream, as its timestamps could not be trusted."""
    frames_before: int = 0
    """Where only a stretch of the file was read: the number of its first frame in the whole."""
    is_counted: bool = True
    """False if `frames_before` follows from the frame rate."""
    held: NDArray[np.int64] | None = None
    """In a pack that lacks some of the timeline's frames: those that it has, rising."""

    @cached_property
    def key_frames(self) -> NDArray[np.int64]:
        """The frames at which decoding can start, rising."""
        return np.flatnonzero(np.isin(self.positions, self.entries))

    def needs_earlier_gop(self, position: int, entry: int) -> bool:
        """Whether a packet after `entry` is a leading frame that predicts from before it."""
        return _needs_earlier_gop(self.ranks, self.traits, position, entry)

    def is_reference(self, position: int, entry: int) -> bool:
        """Whether later frames can predict from a packet, when decoding starts at `entry`."""
        return not self.traits[position] & DROPPABLE and not self.needs_earlier_gop(position, entry)

    def dependencies(self, position: int, extra_gops: int = 0) -> range:
        """Return the positions that a frame's packet can depend on, its own included."""
        at = bisect_right(self.entries, position) - 1
        while at > 0 and self.needs_earlier_gop(position, self.entries[at]):
            at -= 1
        stop = position + 1
        # A frame can end in a packet that shows nothing of its own, such as its second field.
        while stop < len(self.ranks) and self.ranks[stop] < 0:
            stop += 1
        return range(self.entries[max(at - extra_gops, 0)], stop)


def nearest(rising: NDArray[np.int64], values: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the place in `rising` that is nearest to each value. A tie goes to the earlier."""
    places: NDArray[np.int64] = np.searchsorted(rising[:-1] + rising[1:], 2 * values)
    return places


def _needs_earlier_gop(ranks: list[int], traits: list[int], position: int, entry: int) -> bool:
    return ranks[position] < ranks[entry] and not (traits[position] | traits[entry]) & CLOSED


def index_from_timestamps(
    stamps: Sequence[int | None],
    durations: Sequence[int],
    traits: list[int],
    hidden: set[int],
    tick: Fraction,
    origin_ticks: int | None,
) -> FrameIndex | None:
    """Index a stream with one frame in each packet, and distinct and true timestamps.

    `hidden` holds the positions that an edit list leaves out. `origin_ticks` is the timestamp of
    the file's first frame, if that is not among these packets. Returns None if no frame is shown.
    """
    pts = np.array(stamps, np.int64)
    order = np.argsort(pts)
    ranks: list[int] = np.argsort(order).tolist()
    entries = [position for position, each in enumerate(traits) if each & ENTRY]
    # A recording that starts mid-stream opens with frames whose references it lacks.
    first = entries[0]
    shown = [
        position
        for position in order.tolist()
        if position >= first
        and position not in hidden
        and not _needs_earlier_gop(ranks, traits, position, first)
    ]
    if not shown:
        return None
    origin_ticks = int(pts[shown[0]]) if origin_ticks is None else origin_ticks
    timeline = _timeline(pts[shown] - origin_ticks, durations[shown[-1]], tick)
    origin_seconds = float(origin_ticks * tick)
    return FrameIndex(np.array(shown), ranks, traits, entries, timeline, origin_seconds, False)


def index_from_survey(
    stamps: Sequence[int | None],
    durations: Sequence[int],
    traits: list[int],
    shown: list[int],
    entries: list[int],
    tick: Fraction,
    guessed: Collection[int],
) -> FrameIndex:
    """Index a stream from `shown`, the positions in the order in which a decoder gave them.

    `guessed` holds the positions whose stamps FFmpeg has made up.
    """
    if guessed:
        stamps = _believed_stamps(stamps, durations, shown, set(guessed))
    known = [stamp for stamp in stamps if stamp is not None]
    # Stamps that rise in decode order give the times in turn, and do not follow the frames.
    stamp_order = sorted(shown) if len(known) == len(stamps) and is_rising(known) else shown
    ticks = _rising_ticks(
        [stamps[at] for at in stamp_order], [durations[at] for at in stamp_order], tick
    )
    ranks = [-1] * len(stamps)
    for rank, position in enumerate(shown):
        ranks[position] = rank
    # The survey began at the first key frame, so what it showed before that needs nothing earlier.
    traits = traits.copy()
    for position in shown[: max(0, ranks[entries[0]])]:
        traits[position] |= CLOSED
    timeline = _timeline(ticks - ticks[0], durations[stamp_order[-1]], tick)
    origin_seconds = float(Fraction(ticks[0]) * tick)
    return FrameIndex(np.array(shown), ranks, traits, entries, timeline, origin_seconds, True)


def _believed_stamps(
    stamps: Sequence[int | None], durations: Sequence[int], shown: list[int], guessed: set[int]
) -> list[int | None]:
    """Drop the guessed stamps, and each lone one that FFmpeg has given to the wrong frame."""
    # A frame's lag is its stamp less the time that all earlier frames last. It seldom changes.
    elapsed = accumulate((durations[at] for at in shown), initial=0)
    lags = {
        at: stamp - earlier
        for at, earlier in zip(shown, elapsed, strict=False)
        if at not in guessed and (stamp := stamps[at]) is not None
    }
    believed: list[int | None] = [None] * len(stamps)
    series = list(lags.values())
    for place, (at, lag) in enumerate(lags.items()):
        before = series[max(0, place - 1)]
        after = series[place + 1] if place + 1 < len(series) else before
        is_misplaced = abs(after - before) < durations[at] / 2 < abs(lag - before)
        believed[at] = None if is_misplaced else stamps[at]
    return believed


def is_rising(values: Sequence[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(values))


def _timeline(ticks: NDArray[Any], last_ticks: int, tick: Fraction) -> Timeline:
    if last_ticks <= 0:
        last_ticks = int(ticks[-1] - ticks[-2]) if len(ticks) > 1 else _default_step(tick)
    return Timeline.from_ticks(ticks, last_ticks, tick)


def _default_step(tick: Fraction) -> int:
    return max(1, round(Fraction(1, 25) / tick))  # FFmpeg's rate for a stream that states none


def _rising_ticks(
    stamps: list[int | None], durations: Sequence[int], tick: Fraction
) -> NDArray[np.float64]:
    """Return when each frame appears, given the frames' stamps in display order.

    A frame with no stamp follows the one before it. Where stamps step back, as at the joins of
    `ffmpeg -f concat`, the earlier frames give way. So no later frame moves against the audio.
    """
    ticks = without_outliers(np.array(stamps, np.float64), RESTART_SECONDS / tick)
    steps = np.diff(ticks)
    usual = int(np.median(steps[steps > 0])) if (steps > 0).any() else _default_step(tick)
    lengths = [duration if duration > 0 else usual for duration in durations]
    first = int(np.isnan(ticks).argmin())
    ticks[0] = np.nan_to_num(ticks[first]) - sum(lengths[:first])
    for at in np.flatnonzero(np.isnan(ticks)).tolist():
        ticks[at] = ticks[at - 1] + lengths[at - 1]

    # Each frame appears at least one `least` before the next.
    least = min(1.0, _SQUEEZED_SECONDS / tick)
    rising = ticks.copy()
    for at in reversed(range(len(ticks) - 1)):
        rising[at] = min(rising[at], rising[at + 1] - least)
    if (ticks - rising > RESTART_SECONDS / tick).sum() > _MAX_OVERLAPPED_FRAMES:
        raise TimestampError("its video timestamps go back, and its decoding times do not")
    return rising
