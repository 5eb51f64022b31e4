"""How a stored frame must be turned to be upright."""

import io
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import av
import numpy as np
from av.video.stream import VideoStream
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Images = TypeVar("Images", "torch.Tensor", NDArray[Any])
_FITS_IN_MP4 = ("h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mpeg1video")


class Orientation(NamedTuple):
    """Steps to apply in this order. Together they give all quarter turns and mirrorings."""

    transpose: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @classmethod
    def from_matrix(cls, matrix: Sequence[int]) -> Self:
        """From a 3x3 display matrix. Other angles go to the nearest quarter turn."""
        a, b, _, c, d = matrix[:5]
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def apply(self, frames: Images) -> Images:
        """Turn (..., H, W) of any dtype, on its own device."""
        if self.transpose:
            frames = frames.swapaxes(-1, -2)
        if not (self.flip_horizontal or self.flip_vertical):
            return frames
        flips = {-1: self.flip_horizontal, -2: self.flip_vertical}
        axes = tuple(axis for axis, is_flipped in flips.items() if is_flipped)
        return np.flip(frames, axes) if isinstance(frames, np.ndarray) else frames.flip(axes)


def declared_orientation(stream: VideoStream, codec: str) -> Orientation | None:
    """What the container declares, found without decoding. None if that cannot be done.

    PyAV shows the display matrix only on decoded frames, and NVDEC reports none. FFmpeg does copy
    it to a new stream, so this writes an empty MP4 header to memory and reads it there, in 20 µs.
    """
    if codec not in _FITS_IN_MP4:
        return None
    header = io.BytesIO()
    try:
        with av.open(header, "w", "mp4", container_options={"movflags": "empty_moov"}) as muxer:
            muxer.add_stream_from_template(stream, opaque=True)
            muxer.start_encoding()
    except (av.ArgumentError, av.InvalidDataError):
        return None
    data = header.getvalue()
    box = data.index(b"tkhd") + 4
    return Orientation.from_matrix(struct.unpack_from(">9i", data, box + (52 if data[box] else 40)))


def frame_orientation(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Orientation.from_matrix(struct.unpack("=9i", bytes(matrix))) if matrix else Orientation()
