"""Moves samples to the nearby frames that are cheapest to reach."""

import numpy as np
from numpy.typing import NDArray

from raypipe.decode.demux.bitstream import DROPPABLE
from raypipe.decode.demux.index import FrameIndex

_COST_PER_TOLERANCE = 1e-3  # so that distance only breaks ties


def _costs(index: FrameIndex) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """By frame: its GOP, the reference frames decoded on the way to it, and 1 if it is none."""
    is_reference = (np.array(index.traits) & DROPPABLE == 0) | index.surveyed
    references = np.concatenate([[0], np.cumsum(is_reference)])
    # Leading frames are shown before their key frame, and so count with the GOP before it.
    gops = np.searchsorted(index.key_frames, np.arange(len(index.positions)), "right")
    entries = np.concatenate([index.entries[:1], index.positions[index.key_frames]])
    depths = references[np.maximum.accumulate(index.positions) + 1] - references[entries[gops]]
    # A key frame's leading frames follow it in the file, and it needs none of them.
    depths[index.key_frames] = 1
    return gops, depths, (~is_reference[index.positions]).astype(np.int64)


def cheapest_frames(
    index: FrameIndex, tolerance_seconds: float, frames: NDArray[np.int64], first: int, last: int
) -> NDArray[np.int64]:
    """New places for `frames`, from `first` to `last`, that together need the fewest decodes.

    Distinct frames stay distinct and keep their order. Each sample's cost depends only on the one
    before it, so the best choice is a shortest path.
    """
    distinct, inverse = np.unique(frames, return_inverse=True)
    gops, depths, own = _costs(index)
    times = index.timeline.timestamps
    lows = np.searchsorted(times, times[distinct] - tolerance_seconds).clip(first)
    stops = np.searchsorted(times, times[distinct] + tolerance_seconds, "right").clip(max=last + 1)

    stages: list[tuple[NDArray[np.int64], NDArray[np.float64]]] = []
    for frame, low, stop in zip(distinct, lows, stops, strict=True):
        places = np.arange(low, stop)
        distance = np.abs(times[places] - times[frame]) / tolerance_seconds
        totals = depths[places] + own[places] + _COST_PER_TOLERANCE * distance
        if stages:
            earlier, sums = stages[-1]
            before = np.searchsorted(earlier, places)  # how many earlier places precede each
            afresh = np.concatenate([[np.inf], np.minimum.accumulate(sums)])[before]
            # Going on within a GOP refunds the way there. The large steps keep GOPs apart.
            step = 4.0 * (len(index.traits) + len(distinct))
            shifted = np.minimum.accumulate(sums - depths[earlier] - step * gops[earlier])
            onward = np.concatenate([[np.inf], shifted])[before] + step * gops[places]
            totals += np.minimum(afresh, onward)
        stages.append((places, totals))

    chosen: list[int] = []
    for places, totals in reversed(stages):
        if chosen:
            totals = totals - depths[places] * (gops[places] == gops[chosen[-1]])
            totals[places >= chosen[-1]] = np.inf
        chosen.append(int(places[totals.argmin()]))
    moved: NDArray[np.int64] = np.array(chosen[::-1], np.int64)[inverse]
    return moved
