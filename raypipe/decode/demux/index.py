"""Which packet holds which frame. Built from the packets, never from a header's counts."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from raypipe.decode.demux.bitstream import CLOSED, DROPPABLE, ENTRY
from raypipe.decode.demux.packets import PacketStore
from raypipe.decode.demux.timeline import Timeline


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


def _needs_earlier_gop(ranks: list[int], traits: list[int], position: int, entry: int) -> bool:
    return ranks[position] < ranks[entry] and not (traits[position] | traits[entry]) & CLOSED


def index_from_timestamps(
    packets: PacketStore,
    traits: list[int],
    hidden: set[int],
    tick: Fraction,
    origin_ticks: int | None,
) -> FrameIndex | None:
    """For streams with one frame per packet and distinct, true timestamps. None if none shows.

    `hidden` holds the positions that an edit list leaves out. `origin_ticks` is the timestamp of
    the file's first frame, if that is not among these packets.
    """
    pts = np.array(packets.pts, np.int64)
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
    timeline = _timeline(pts[shown] - origin_ticks, packets.durations[shown[-1]], tick)
    origin_seconds = float(origin_ticks * tick)
    return FrameIndex(np.array(shown), ranks, traits, entries, timeline, origin_seconds, False)


def index_from_survey(
    packets: PacketStore,
    traits: list[int],
    shown: list[int],
    entries: list[int],
    tick: Fraction,
    has_display_times: bool,
) -> FrameIndex:
    """From `shown`, the positions in the order that an in-order decode gave their frames."""
    stamps = packets.pts if has_display_times else packets.dts
    known = [stamp for stamp in stamps if stamp is not None]
    # Stamps that rise in decode order belong to the time slots, not to the frames.
    slots = sorted(shown) if len(known) == len(stamps) and is_rising(known) else shown
    ticks = _mend([stamps[at] for at in slots], [packets.durations[at] for at in slots], tick)
    ranks = [-1] * len(packets)
    for rank, position in enumerate(shown):
        ranks[position] = rank
    timeline = _timeline(ticks - ticks[0], packets.durations[slots[-1]], tick)
    origin_seconds = float(int(ticks[0]) * tick)
    return FrameIndex(np.array(shown), ranks, traits, entries, timeline, origin_seconds, True)


def is_rising(values: Sequence[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(values))


def _timeline(ticks: NDArray[np.int64], last_ticks: int, tick: Fraction) -> Timeline:
    if last_ticks <= 0:
        last_ticks = int(ticks[-1] - ticks[-2]) if len(ticks) > 1 else _default_step(tick)
    return Timeline.from_ticks(ticks, last_ticks, tick)


def _default_step(tick: Fraction) -> int:
    return max(1, round(Fraction(1, 25) / tick))  # FFmpeg's rate for a stream that states none


def _mend(stamps: list[int | None], durations: list[int], tick: Fraction) -> NDArray[np.int64]:
    """Rising ticks. A frame with no stamp, or one that jumps back, follows its predecessor."""
    steps = [b - a for a, b in pairwise(stamps) if a is not None and b is not None and b > a]
    usual = int(np.median(steps)) if steps else _default_step(tick)
    lengths = [duration if duration > 0 else usual for duration in durations]
    first = next((at for at, stamp in enumerate(stamps) if stamp is not None), 0)
    ticks, shift = [(stamps[first] or 0) - sum(lengths[:first])], 0
    for at, stamp in enumerate(stamps[1:], 1):
        follows = ticks[-1] + lengths[at - 1]
        if stamp is not None and stamp + shift > ticks[-1]:
            ticks.append(stamp + shift)
        elif stamp is not None and stamp + shift < ticks[-1] - usual:
            shift = follows - stamp  # the clock restarted, as in joined recordings
            ticks.append(follows)
        else:
            ticks.append(follows if stamp is None else ticks[-1] + 1)  # missing, or repeated
    return np.array(ticks, np.int64)
