"""The fewest packets that give a set of frames. Both decoders execute the same plan."""

from bisect import bisect_right
from collections.abc import Collection

from raypipe.decode.demux.bitstream import DROPPABLE
from raypipe.decode.demux.index import FrameIndex

Run = list[int]
"""Packet positions to feed to a flushed decoder. The first is an entry point."""


def dependency(index: FrameIndex, position: int, extra_gops: int = 0) -> range:
    """The stretch of packets that a frame's packet can depend on, itself included."""
    at = bisect_right(index.entries, position) - 1
    while at > 0 and index.needs_earlier_gop(position, index.entries[at]):
        at -= 1
    stop = position + 1
    # A picture can end in a packet that shows nothing of its own, such as its second field.
    while stop < len(index.ranks) and index.ranks[stop] < 0:
        stop += 1
    return range(index.entries[max(at - extra_gops, 0)], stop)


def is_needed(index: FrameIndex, position: int, entry: int) -> bool:
    """Whether later pictures can predict from a packet, when decoding starts at `entry`."""
    return not index.traits[position] & DROPPABLE and not index.needs_earlier_gop(position, entry)


def plan_runs(index: FrameIndex, wanted: Collection[int], extra_gops: int = 0) -> list[Run]:
    """Runs that produce the packets at the `wanted` positions.

    Each starts at a key frame, stops at its last wanted frame, and leaves out the unwanted
    pictures that nothing predicts from. `extra_gops` starts that many key frames earlier.
    """
    stretches: list[range] = []
    needed = (dependency(index, position, extra_gops) for position in wanted)
    for stretch in sorted(needed, key=lambda each: each.start):
        if stretches and stretch.start < stretches[-1].stop:
            stretches[-1] = range(stretches[-1].start, max(stretches[-1].stop, stretch.stop))
        else:
            stretches.append(stretch)
    if index.surveyed:  # packets and pictures may not pair off, so leave none out
        return [list(stretch) for stretch in stretches]
    return [
        [at for at in stretch if at in wanted or is_needed(index, at, stretch.start)]
        for stretch in stretches
    ]


def plan_in_order(index: FrameIndex, wanted: Collection[int]) -> list[Run]:
    """One run of every packet up to the last wanted, for when a planned decode falls short."""
    return [list(range(index.entries[0], dependency(index, max(wanted)).stop))]
