"""libavcodec's exported motion vectors, as a grid over the output frame."""

import math
from collections.abc import Sequence

import av
import numpy as np
from av.video.frame import PictureType
from numpy.typing import NDArray

from raypipe.decode.demux.bitstream import DROPPABLE
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.errors import DecodeError

_CODECS = ("h264", "mpeg1video", "mpeg2video", "mpeg4")
_CELL = 8  # libavcodec exports no smaller block
_LOOK_BACK_PACKETS = 64


def check_exports_vectors(track: VideoTrack) -> None:
    if track.codec not in _CODECS:
        cause = f"libavcodec gives motion vectors for H.264 and MPEG-1, 2 and 4, not {track.codec}"
        raise DecodeError("unsupported", track.name, cause)
    if track.interlaced:
        cause = "the motion vectors of interlaced video span fields, not frames"
        raise DecodeError("unsupported", track.name, cause)


def _intervals_to_references(track: VideoTrack, position: int) -> tuple[float, float]:
    """How far the nearest reference frames lie before and after, in this frame's interval.

    The second is 0 if there is none. The export does not say which frame a block predicts from.
    """
    index = track.index
    own = index.ranks[position]
    around = range(max(0, position - _LOOK_BACK_PACKETS), min(len(index.ranks), position + 17))

    def time_of(at: int) -> int:
        return index.ranks[at] if index.surveyed else track.pts[at] or 0

    shown = [at for at in around if index.ranks[at] >= 0]
    references = [at for at in shown if at < position and not index.traits[at] & DROPPABLE]
    now = time_of(position)
    previous = max((time_of(at) for at in shown if index.ranks[at] < own), default=None)
    before = max((time_of(at) for at in references if index.ranks[at] < own), default=None)
    after = min((time_of(at) for at in references if index.ranks[at] > own), default=now)
    if previous is None or before is None:
        return 0.0, 0.0
    return (now - before) / (now - previous), (after - now) / (now - previous)


def _cell_centres(length: int, block_pixels: int) -> NDArray[np.int64]:
    starts = np.arange(0, length, block_pixels)
    return (starts + np.minimum(starts + block_pixels, length)) // 2


class VectorGrids:
    """Collects a grid of motion vectors for each row of a plan's output."""

    def __init__(self, track: VideoTrack, framings: Sequence[Framing], block_pixels: int) -> None:
        self._track, self._framings, self._block_pixels = track, framings, block_pixels
        shape = [math.ceil(side / block_pixels) for side in framings[0].output]
        self.vectors = np.zeros((len(framings), 2, *shape), np.float32)
        """(dx, dy) in output pixels, from the previous source frame to this one."""
        self.valid = np.zeros((len(framings), *shape), bool)
        self._lookups: dict[tuple[Framing, Shape], NDArray[np.int64]] = {}

    def _lookup(self, framing: Framing, stored: Shape, scaled: Shape) -> NDArray[np.int64]:
        """For each output block, the stored row and column under its centre. (2, h, w)."""
        if (framing, stored) not in self._lookups:
            rows, columns = (
                (cut.start + (np.arange(size) + 0.5) * (cut.stop - cut.start) / size).astype(int)
                for cut, size in zip(framing.cut(stored), scaled, strict=True)
            )
            at = np.ix_(*(_cell_centres(side, self._block_pixels) for side in framing.output))
            # The pixels' own turn and crop, so that the two cannot disagree.
            planes = np.broadcast_arrays(rows[:, None], columns)
            self._lookups[framing, stored] = np.stack([framing.finish(each)[at] for each in planes])
        return self._lookups[framing, stored]

    def add(self, row: int, position: int, frame: av.VideoFrame) -> None:
        """Fill one row's grid from the frame that libavcodec has decoded for it."""
        self.valid[row], self.vectors[row] = False, 0
        exported = frame.side_data.get("MOTION_VECTORS")
        # In MPEG-4's B frames libavcodec exports a table that it has not filled in.
        is_stale = self._track.codec == "mpeg4" and frame.pict_type == PictureType.B
        before, after = _intervals_to_references(self._track, position)
        if exported is None or is_stale or not before:
            return
        blocks = exported.to_ndarray()
        framing, stored = self._framings[row], Shape(frame.height, frame.width)
        scaled = self._track.scaled_shape(framing, stored)
        found = _blocks_at(blocks, stored, self._lookup(framing, stored, scaled) // _CELL)

        chosen = blocks[found]  # (direction, h, w)
        steps = np.stack([chosen["motion_x"], chosen["motion_y"]], axis=1).astype(np.float32)
        # A vector points at its reference. With none ahead, both directions point back.
        spans = np.array([-before, after or -before], np.float32)[:, None, None]
        steps /= (chosen["motion_scale"] * spans)[:, None]
        # A part of a macroblock that uses one direction gets a zero vector for the other.
        is_zero = ~steps.any(axis=1)
        is_part = (chosen["w"] < 16) | (chosen["h"] < 16)
        counts = found >= 0
        counts &= ~(is_zero & is_part & (counts & ~is_zero)[::-1])
        total = counts.sum(axis=0)
        dx, dy = (steps * counts[:, None]).sum(axis=0) / np.maximum(total, 1)

        rows, columns = framing.cut(stored)
        dx *= scaled.width / (columns.stop - columns.start)
        dy *= scaled.height / (rows.stop - rows.start)
        turn = framing.orientation
        dx, dy = (dy, dx) if turn.transpose else (dx, dy)
        self.vectors[row, 0] = -dx if turn.flip_horizontal else dx
        self.vectors[row, 1] = -dy if turn.flip_vertical else dy
        self.valid[row] = total > 0


def _blocks_at(
    blocks: NDArray[np.void], stored: Shape, cells: NDArray[np.int64]
) -> NDArray[np.int32]:
    """The block over each (row, column) of `cells`, or -1: (2, h, w), backward then forward."""
    height, width = (2 * math.ceil(side / 16) + 4 for side in stored)
    grid = np.full(2 * height * width, -1, np.int32)
    wide, tall = (blocks[side] // 16 for side in ("w", "h"))
    top = np.minimum((blocks["dst_y"] - blocks["h"] // 2) // _CELL, height - 2).astype(np.int32)
    left = np.minimum((blocks["dst_x"] - blocks["w"] // 2) // _CELL, width - 2)
    corner = (np.where(blocks["source"] > 0, height, 0) + top) * width + left
    below = corner + tall.astype(np.int32) * width
    numbers = np.arange(len(blocks), dtype=np.int32)
    for cell in (corner, corner + wide, below, below + wide):
        grid[cell] = numbers
    found: NDArray[np.int32] = grid.reshape(2, height, width)[:, cells[0], cells[1]]
    return found
