"""Executes a plan with libavcodec, and scales with libswscale straight from YUV."""

import threading
from collections.abc import Mapping

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.plan import Run, dependency, is_needed, plan_in_order, plan_runs
from raypipe.decode.track import VideoTrack
from raypipe.errors import DecodeError, raise_if_out_of_memory

_UNTAGGED_MATRIX, _RGB_MATRIX, _RESERVED_MATRIX = 2, 0, 3
_CHANNEL_OF_PLANE = (1, 2, 0)  # planar RGB is stored as green, blue, red


class _Scaler(threading.local):
    """Setting up libswscale costs as much as several pictures, so it is kept across files."""

    def __init__(self) -> None:
        self.reformat = VideoReformatter().reformat


_scaler = _Scaler()


def decode_frames(
    track: VideoTrack, slots: Mapping[int, list[int]], framing: Framing, out: NDArray[np.uint8]
) -> None:
    """Fill `out`, uint8 (T, 3, H, W). `slots` maps packet positions to its rows."""
    problem = _execute(track, plan_runs(track.index, slots), slots, framing, out)
    if problem:  # a key frame may not have been one
        problem = _execute(track, plan_in_order(track.index, slots), slots, framing, out)
    if problem:
        raise DecodeError("unreadable", track.name, problem)


def _execute(
    track: VideoTrack,
    runs: list[Run],
    slots: Mapping[int, list[int]],
    framing: Framing,
    out: NDArray[np.uint8],
) -> str | None:
    """Gives what went wrong, or None if every wanted picture arrived intact."""
    index = track.index
    arrived: set[int] = set()
    damaged = set(track.known_damage)
    for run in runs:
        last_rank = -1
        for position, frame in track.decode(run, damaged):
            rank = index.ranks[position]
            if 0 <= rank < last_rank:
                return "its timestamps contradict the order in which the pictures are shown"
            last_rank = max(rank, last_rank)
            if position in slots and not index.needs_earlier_gop(position, run[0]):
                first, *repeats = slots[position]
                _render(track, frame, framing, out[first])
                for row in repeats:
                    out[row] = out[first]
                arrived.add(position)

    for position in slots:
        stretch = dependency(index, position) if damaged else range(0)
        spoilt = any(
            at in stretch and (at == position or is_needed(index, at, stretch.start))
            for at in damaged
        )
        if spoilt or position not in arrived:
            number = int(np.flatnonzero(index.positions == position)[0])
            cause = "is damaged, or depends on a damaged one" if spoilt else "cannot be decoded"
            return f"frame {number} {cause}"
    return None


def _render(
    track: VideoTrack, frame: av.VideoFrame, framing: Framing, out: NDArray[np.uint8]
) -> None:
    """Write one picture to uint8 (3, H, W)."""
    stored = Shape(frame.height, frame.width)
    height, width = scaled = framing.scaled_shape(stored, track.pixel_aspect(stored))
    if frame.colorspace in (_RGB_MATRIX, _RESERVED_MATRIX) and not frame.format.is_rgb:
        frame.colorspace = _UNTAGGED_MATRIX
    try:
        # Unscaled, packed RGB matches a plain FFmpeg decode bit for bit. Scaled, planar RGB is
        # twice as fast, keeps the chroma at full size, and lacks packed RGB's dark bias.
        layout = "rgb24" if scaled == stored else "gbrp"
        rgb = _scaler.reformat(frame, width, height, layout, threads=1)
    except av.FFmpegError as error:
        raise_if_out_of_memory(error)
        what = f"{frame.format.name} with colour matrix {frame.colorspace} to {width}x{height} RGB"
        raise DecodeError("unsupported", track.name, f"cannot convert {what}") from error
    if layout == "rgb24":
        out[:] = framing.finish(rgb.to_ndarray().astype(np.uint8, copy=False).transpose(2, 0, 1))
        return
    for plane, channel in zip(rgb.planes, _CHANNEL_OF_PLANE, strict=True):
        rows = np.frombuffer(plane, np.uint8).reshape(height, -1)  # type: ignore[call-overload]
        out[channel] = framing.finish(rows[:, :width])
