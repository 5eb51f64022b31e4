"""Executes a plan with libavcodec, and scales with libswscale straight from YUV."""

import re
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import suppress

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.plan import Run, dependency, is_needed, plan_in_order, plan_runs
from raypipe.errors import DecodeError, raise_if_out_of_memory

_UNTAGGED_MATRIX, _RGB_MATRIX, _RESERVED_MATRIX = 2, 0, 3
_CHANNEL_OF_PLANE = (1, 2, 0)  # planar RGB is stored as green, blue, red
_PLANAR = re.compile(r"(yuvj?4(20|22|44)p|gbrp|gray)(\d+le)?")

Inspector = Callable[[int, int, av.VideoFrame], None]
"""Is shown (row, position, picture as decoded) for each row."""


class _Scaler(threading.local):
    """Setting up libswscale costs as much as several pictures, so it is kept across files."""

    def __init__(self) -> None:
        self.reformat = VideoReformatter().reformat


_scaler = _Scaler()


class _ShortfallError(Exception):
    """A plan did not give every wanted picture intact."""


def decode_frames(
    track: VideoTrack,
    slots: Mapping[int, list[int]],
    framings: Sequence[Framing],
    out: NDArray[np.uint8],
    inspect: Inspector | None = None,
) -> None:
    """Fill `out`, uint8 (T, 3, H, W). `slots` maps positions to its rows and `framings`'."""
    for is_retry in (False, True):  # a key frame may not have been one
        runs = plan_in_order(track.index, slots) if is_retry else plan_runs(track.index, slots)
        try:
            for position, frame in _pictures(track, runs, slots):
                made: dict[Framing, int] = {}
                for row in slots[position]:
                    if (first := made.setdefault(framings[row], row)) == row:
                        render(track, frame, framings[row], out[row])
                    else:
                        out[row] = out[first]
                    if inspect:
                        inspect(row, position, frame)
            return
        except _ShortfallError as shortfall:
            cause = str(shortfall)
    raise DecodeError("unreadable", track.name, cause)


def stream_pictures(
    track: VideoTrack, wanted: Collection[int]
) -> Generator[tuple[int, av.VideoFrame], None, None]:
    """(position, picture) as shown, each decoded on demand. Ends early at any sign of trouble."""
    with suppress(_ShortfallError):
        yield from _pictures(track, plan_runs(track.index, wanted), wanted)


def _pictures(
    track: VideoTrack, runs: list[Run], wanted: Collection[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    index = track.index
    missing, damaged = set(wanted), set(track.known_damage)

    def shortfall(position: int, cause: str) -> _ShortfallError:
        number = index.frames_before + int(np.flatnonzero(index.positions == position)[0])
        return _ShortfallError(f"frame {number} {cause}")

    def check(position: int) -> None:
        stretch = dependency(index, position) if damaged else range(0)
        for at in damaged:
            if at in stretch and (at == position or is_needed(index, at, stretch.start)):
                raise shortfall(position, "is damaged, or depends on a damaged one")

    for run in runs:
        # Damage shows only when a picture comes out, and a reference can come out after the
        # pictures that predict from it. So each waits for all those that were fed before it.
        awaited = deque(at for at in run if index.ranks[at] >= 0)
        came: set[int] = set()
        held: deque[tuple[int, av.VideoFrame]] = deque()
        last_rank = -1
        for position, frame in track.decode(run, damaged):
            rank = index.ranks[position]
            if 0 <= rank < last_rank:
                raise _ShortfallError(
                    "its timestamps contradict the order in which the pictures are shown"
                )
            last_rank = max(rank, last_rank)
            came.add(position)
            # Pictures come in display order, so one of a lower rank will not come any more.
            while awaited and (awaited[0] in came or index.ranks[awaited[0]] < last_rank):
                came.discard(awaited.popleft())
            if position in missing and not index.needs_earlier_gop(position, run[0]):
                missing.remove(position)
                held.append((position, frame))
            while held and not (awaited and awaited[0] < held[0][0]):
                check(held[0][0])
                yield held.popleft()
        for position, frame in held:
            check(position)
            yield position, frame
    for position in sorted(missing):
        check(position)
        raise shortfall(position, "cannot be decoded")


def _cut(frame: av.VideoFrame, rows: slice, columns: slice) -> av.VideoFrame:
    """A part of a picture, without a copy where its planes allow that."""
    if not _PLANAR.fullmatch(frame.format.name):
        frame = frame.reformat(format="gbrp", threads=1)
    dtype = np.uint16 if frame.format.name.endswith("le") else np.uint8
    views = []
    for plane in frame.planes:
        down, across = 1 + (plane.height < frame.height), 1 + (plane.width < frame.width)
        whole = np.frombuffer(plane, dtype).reshape(plane.height, -1)  # type: ignore[call-overload]
        views.append(
            whole[
                rows.start // down : rows.stop // down,
                columns.start // across : columns.stop // across,
            ]
        )
    part = av.VideoFrame.from_dlpack(tuple(views), frame.format.name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    return part


def render(
    track: VideoTrack, frame: av.VideoFrame, framing: Framing, out: NDArray[np.uint8]
) -> None:
    """Write one picture to uint8 (3, H, W)."""
    stored = Shape(frame.height, frame.width)
    height, width = scaled = framing.scaled_shape(stored, track.pixel_aspect(stored))
    if frame.colorspace in (_RGB_MATRIX, _RESERVED_MATRIX) and not frame.format.is_rgb:
        frame.colorspace = _UNTAGGED_MATRIX
    try:
        if framing.region and min(stored) > 1:
            frame = _cut(frame, *framing.cut(stored))
        # Unscaled, packed RGB matches a plain FFmpeg decode bit for bit. Scaled, planar RGB is
        # twice as fast, keeps the chroma at full size, and lacks packed RGB's dark bias.
        layout = "rgb24" if scaled == (frame.height, frame.width) else "gbrp"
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
