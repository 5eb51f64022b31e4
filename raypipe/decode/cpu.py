"""Executes a plan with libavcodec, and scales with libswscale straight from YUV."""

import functools
import re
import threading
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import suppress

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from raypipe.decode.demux.index import FrameIndex
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape, spare_margin
from raypipe.decode.plan import DecodePlan, Run, plan_in_order
from raypipe.decode.reorder import ReorderBuffer
from raypipe.decode.vectors import VectorGrids
from raypipe.errors import DecodeError, raise_if_out_of_memory

_UNTAGGED_MATRIX, _RGB_MATRIX, _RESERVED_MATRIX = 2, 0, 3
_PLANE_OF_CHANNEL = (2, 0, 1)  # planar RGB is stored as green, blue, red
_PLANAR = re.compile(r"(yuvj?4(20|22|44)p|gbrp|gray)(\d+le)?")
_KEPT_SCALERS = 8
Pixels = NDArray[np.uint8]


class _Scalers(threading.local):
    """Setting up libswscale costs as much as several frames, so one is kept for each size."""

    def __init__(self) -> None:
        self.for_sizes = functools.lru_cache(_KEPT_SCALERS)(lambda *_: VideoReformatter())


_scalers = _Scalers()


class _ShortfallError(Exception):
    """The runs did not give every wanted frame intact."""


def decode_frames(
    plan: DecodePlan, arrays: Sequence[Pixels], motions: Sequence[VectorGrids | None]
) -> None:
    """Execute a plan. Each output has an array, uint8 (T, 3, H, W), and may have motion grids."""
    try:
        _fill(plan, plan.runs, arrays, motions)
    except _ShortfallError:
        # What was marked as a key frame may not have been one, so start from the top.
        try:
            _fill(plan, plan_in_order(plan.track.index, plan.targets), arrays, motions)
        except _ShortfallError as shortfall:
            raise DecodeError("unreadable", plan.track.name, str(shortfall)) from None


def stream_frames(plan: DecodePlan) -> Generator[tuple[int, av.VideoFrame], None, None]:
    """Yield (position, frame) in display order, on demand. Ends early at any sign of trouble."""
    with suppress(_ShortfallError):
        yield from _intact_frames(plan.track, plan.runs, plan.targets)


def _fill(
    plan: DecodePlan,
    runs: list[Run],
    arrays: Sequence[Pixels],
    motions: Sequence[VectorGrids | None],
) -> None:
    for position, frame in _intact_frames(plan.track, runs, plan.targets):
        scaled: dict[object, Sequence[Pixels]] = {}
        for output, row, framing in plan.targets[position]:
            # Crops and flips of one scaled frame share it.
            size = plan.track.scaled_shape(framing, Shape(frame.height, frame.width))
            part, size = _centre_part(plan.track, frame, framing, size)
            key = size, part.width, part.height, framing.region, framing.interpolation
            if key not in scaled:
                scaled[key] = _scale(plan.track, part, framing, size)
            _place(scaled[key], framing, arrays[output][row])
            if motion := motions[output]:
                motion.add(row, position, frame)


def _intact_frames(
    track: VideoTrack, runs: list[Run], wanted: Collection[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield (position, frame) for every wanted position, or raise `_ShortfallError`."""
    missing, damaged = set(wanted), set(track.known_damage)
    for run in runs:
        for position, frame in _decode_run(track, run, missing, damaged):
            _check_intact(track.index, position, damaged)
            yield position, frame
    if missing:
        _check_intact(track.index, min(missing), damaged)
        raise _shortfall(track.index, min(missing), "cannot be decoded")


def _decode_run(
    track: VideoTrack, run: Run, missing: set[int], damaged: set[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the run's frames that are in `missing`, and remove them from it."""
    index = track.index
    buffer = ReorderBuffer(run, index.ranks)
    for position, frame in track.decode(run, damaged):
        if 0 <= index.ranks[position] < buffer.highest_rank:
            raise _ShortfallError("its timestamps contradict the order in which frames are shown")
        is_wanted = position in missing and not index.needs_earlier_gop(position, run[0])
        if is_wanted:
            missing.remove(position)
        buffer.add(position, frame, is_wanted)
        yield from buffer.release()
    yield from buffer.release(run_has_ended=True)


def _check_intact(index: FrameIndex, position: int, damaged: set[int]) -> None:
    stretch = index.dependencies(position)
    for at in damaged:
        if at in stretch and (at == position or index.is_reference(at, stretch.start)):
            raise _shortfall(index, position, "is damaged, or depends on a damaged one")


def _shortfall(index: FrameIndex, position: int, cause: str) -> _ShortfallError:
    number = index.frames_before + int(np.flatnonzero(index.positions == position)[0])
    return _ShortfallError(f"frame {number} {cause}")


def _cut(frame: av.VideoFrame, rows: slice, columns: slice) -> av.VideoFrame:
    """Return a part of a frame, without a copy where its planes allow that."""
    if not _PLANAR.fullmatch(frame.format.name):
        frame = frame.reformat(format="gbrp", threads=1)
    dtype = np.uint16 if frame.format.name.endswith("le") else np.uint8
    views = []
    for plane in frame.planes:
        down = 2 if plane.height < frame.height else 1
        across = 2 if plane.width < frame.width else 1
        whole = np.frombuffer(plane, dtype).reshape(plane.height, -1)  # type: ignore[call-overload]
        band = whole[rows.start // down : rows.stop // down]
        views.append(band[:, columns.start // across : columns.stop // across])
    part = av.VideoFrame.from_dlpack(tuple(views), frame.format.name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    return part


def render(track: VideoTrack, frame: av.VideoFrame, framing: Framing, out: Pixels) -> Pixels:
    """Scale and crop one frame into `out`, uint8 (3, H, W), and return that."""
    size = track.scaled_shape(framing, Shape(frame.height, frame.width))
    _place(_scale(track, frame, framing, size), framing, out)
    return out


def _centre_part(
    track: VideoTrack, frame: av.VideoFrame, framing: Framing, scaled: Shape
) -> tuple[av.VideoFrame, Shape]:
    """Of a pack's frame, leave out most of what a centre crop would discard after scaling.

    Returns the frame or its part, and the size to scale that to. This saves a third of the scaling.
    """
    stored = Shape(frame.height, frame.width)
    if not track.is_lossy_copy or framing.region or framing.crop_at != "centre" or scaled == stored:
        return frame, scaled
    (top, rows), (left, columns) = map(spare_margin, stored, scaled, framing.output)
    if not (top or left):
        return frame, scaled
    part = _cut(frame, slice(top, stored.height - top), slice(left, stored.width - left))
    return part, Shape(scaled.height - 2 * rows, scaled.width - 2 * columns)


def _place(channels: Sequence[Pixels], framing: Framing, out: Pixels) -> None:
    if isinstance(channels, np.ndarray):  # Packed RGB is copied far faster as a whole.
        out[:] = framing.finish(channels)
        return
    for at, channel in enumerate(channels):
        out[at] = framing.finish(channel)


def _scale(
    track: VideoTrack, frame: av.VideoFrame, framing: Framing, scaled: Shape
) -> Sequence[Pixels]:
    """Return red, green and blue at the `scaled` size, not yet turned or cropped."""
    stored, (height, width) = Shape(frame.height, frame.width), scaled
    if frame.colorspace in (_RGB_MATRIX, _RESERVED_MATRIX) and not frame.format.is_rgb:
        frame.colorspace = _UNTAGGED_MATRIX
    try:
        if framing.region and min(stored) > 1:
            frame = _cut(frame, *framing.cut(stored))
        # Unscaled, packed RGB matches a plain FFmpeg decode bit for bit. Scaled, planar RGB is
        # twice as fast, keeps the chroma at full size, and lacks packed RGB's dark bias.
        layout = "rgb24" if scaled == (frame.height, frame.width) else "gbrp"
        method = framing.interpolation.upper()
        scaler = _scalers.for_sizes(frame.height, frame.width, scaled, method)
        rgb = scaler.reformat(frame, width, height, layout, interpolation=method, threads=1)
    except av.FFmpegError as error:
        raise_if_out_of_memory(error)
        what = f"{frame.format.name} with colour matrix {frame.colorspace} to {width}x{height} RGB"
        raise DecodeError("unsupported", track.name, f"cannot convert {what}") from error
    if layout == "rgb24":
        return rgb.to_ndarray().transpose(2, 0, 1)  # type: ignore[return-value]
    planes = [np.frombuffer(rgb.planes[at], np.uint8) for at in _PLANE_OF_CHANNEL]  # type: ignore[call-overload]
    return [plane.reshape(height, -1)[:, :width] for plane in planes]
