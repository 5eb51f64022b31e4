"""How a stored frame must be turned to be upright."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import av
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Images = TypeVar("Images", "torch.Tensor", NDArray[Any])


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


def frame_orientation(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Orientation.from_matrix(struct.unpack("=9i", bytes(matrix))) if matrix else Orientation()
