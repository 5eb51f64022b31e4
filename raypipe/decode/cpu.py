"""Executes a plan with libavcodec, and scales with libswscale straight from YUV."""

import functools
import re
import threading
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from raypipe.decode import depth
from raypipe.decode.demux.index import FrameIndex
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape, spare_margin
from raypipe.decode.matrices import BT2020_MATRIX
from raypipe.decode.plan import DecodePlan, Run, plan_in_order
from raypipe.decode.reorder import ReorderBuffer
from raypipe.decode.tone_mapping import UNTAGGED
from raypipe.decode.vectors import VectorGrids
from raypipe.errors import DecodeError, raise_if_out_of_memory

_RGB_MATRIX, _RESERVED_MATRIX = 0, 3
_PLANE_OF_CHANNEL = (2, 0, 1)  # planar RGB is stored as green, blue, red
_PLANAR = re.compile(r"(yuvj?4(20|22|44)p|gbrp|gray)(\d+le)?")
_KEPT_SCALERS = 8
Pixels = NDArray[Any]
"""uint8, or uint16 on the way to tone mapping and for a track with `bit_depth` 16."""


class _Scalers(threading.local):
    """Setting up libswscale costs as much as several frames, so one is kept for each size.

    `VideoFrame.reformat` must not be used. It shares its scaler with the user's own calls, which
    may have given it threads, and a forked worker would wait for those for ever.
    """

    def __init__(self) -> None:
        self.for_sizes = functools.lru_cache(_KEPT_SCALERS)(lambda *_: VideoReformatter())


_scalers = _Scalers()


class _ShortfallError(Exception):
    """The runs did not give every wanted frame intact."""


def decode_frames(
    plan: DecodePlan, arrays: Sequence[Pixels], motions: Sequence[VectorGrids | None]
) -> None:
    """Execute a plan. Each output has an array (T, 3, H, W), and may have motion grids."""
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
            _place(plan.track, frame, scaled[key], framing, arrays[output][row])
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


def _cut(frame: av.VideoFrame, rows: slice, columns: slice, rgb: str = "gbrp") -> av.VideoFrame:
    """Return a part of a frame, without a copy where its planes allow that, or else as `rgb`."""
    if not _PLANAR.fullmatch(frame.format.name):
        scaler = _scalers.for_sizes(frame.height, frame.width, rgb)
        frame = scaler.reformat(frame, format=rgb, threads=1)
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
    """Scale and crop one frame into `out`, (3, H, W), and return that."""
    size = track.scaled_shape(framing, Shape(frame.height, frame.width))
    _place(track, frame, _scale(track, frame, framing, size), framing, out)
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


def _place(
    track: VideoTrack,
    frame: av.VideoFrame,
    channels: Sequence[Pixels],
    framing: Framing,
    out: Pixels,
) -> None:
    """Turn and crop what `_scale` has made of a frame, and give it its final values in `out`."""
    if _needs_deep_rgb(track, frame):
        cropped = [framing.finish(channel) for channel in channels]
        depth.convert_rgb(cropped, frame, track.tone_mapping_of(frame), out)
    elif isinstance(channels, np.ndarray):  # Packed RGB is copied far faster as a whole.
        out[:] = framing.finish(channels)
    else:
        for at, channel in enumerate(channels):
            out[at] = framing.finish(channel)


def _keeps_codes(track: VideoTrack) -> bool:
    return track.options.bit_depth == 16 and track.is_grey


def _needs_deep_rgb(track: VideoTrack, frame: av.VideoFrame) -> bool:
    if _keeps_codes(track):
        return False
    return track.options.bit_depth == 16 or track.tone_mapping_of(frame) is not None


def _scale(
    track: VideoTrack, frame: av.VideoFrame, framing: Framing, scaled: Shape
) -> Sequence[Pixels]:
    """Return red, green and blue at the `scaled` size, not yet turned or cropped."""
    if frame.colorspace in (_RGB_MATRIX, _RESERVED_MATRIX) and not frame.format.is_rgb:
        frame.colorspace = UNTAGGED
    if frame.colorspace == UNTAGGED and track.tone_mapping_of(frame):
        frame.colorspace = BT2020_MATRIX
    try:
        if _keeps_codes(track):
            return [_scale_codes(frame, framing, scaled)] * 3
        planar = "gbrp16le" if _needs_deep_rgb(track, frame) else "gbrp"
        return _scale_to_rgb(frame, framing, scaled, planar)
    except av.FFmpegError as error:
        raise_if_out_of_memory(error)
        size = f"{scaled.width}x{scaled.height}"
        what = f"{frame.format.name} with colour matrix {frame.colorspace} to {size} RGB"
        raise DecodeError("unsupported", track.name, f"cannot convert {what}") from error


def _scale_to_rgb(
    frame: av.VideoFrame, framing: Framing, scaled: Shape, planar: str
) -> Sequence[Pixels]:
    stored = Shape(frame.height, frame.width)
    if framing.region and min(stored) > 1:
        frame = _cut(frame, *framing.cut(stored), planar)
    # Unscaled, packed RGB matches a plain FFmpeg decode bit for bit. Scaled, planar RGB is
    # twice as fast, keeps the chroma at full size, and lacks packed RGB's dark bias.
    if planar == "gbrp" and scaled == (frame.height, frame.width):
        packed = _reformat(frame, framing, scaled, "rgb24")
        return packed.to_ndarray().transpose(2, 0, 1)  # type: ignore[return-value]
    rgb = _reformat(frame, framing, scaled, planar)
    dtype = np.uint8 if planar == "gbrp" else np.uint16
    planes = [np.frombuffer(rgb.planes[at], dtype) for at in _PLANE_OF_CHANNEL]  # type: ignore[call-overload]
    return [plane.reshape(scaled.height, -1)[:, : scaled.width] for plane in planes]


def _scale_codes(frame: av.VideoFrame, framing: Framing, scaled: Shape) -> Pixels:
    """Return a grey frame's own values as uint16, with no change of range."""
    codes = depth.grey_codes(frame)
    codes = codes[framing.cut(Shape(*codes.shape))]
    if codes.shape == scaled:
        return codes
    grey = av.VideoFrame.from_ndarray(np.ascontiguousarray(codes), "gray16le")
    # A bicubic filter overshoots at edges.
    largest_code = (1 << frame.format.components[0].bits) - 1
    return _reformat(grey, framing, scaled, "gray16le").to_ndarray().clip(max=largest_code)


def _reformat(frame: av.VideoFrame, framing: Framing, scaled: Shape, layout: str) -> av.VideoFrame:
    method = framing.interpolation.upper()
    scaler = _scalers.for_sizes(frame.height, frame.width, scaled, method)
    height, width = scaled
    return scaler.reformat(frame, width, height, layout, interpolation=method, threads=1)
