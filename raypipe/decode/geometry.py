"""Scaling, turning and cropping, worked out once so that both decoders frame the same frame."""

import functools
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from raypipe.config.base import Fit, Interpolation, Size
from raypipe.decode.demux.orientation import Images, Orientation

_MAX_SHIFT_PIXELS, _FILTER_PIXELS = 0.1, 2


class Shape(NamedTuple):
    height: int
    width: int


def displayed_shape(stored: Shape, pixel_aspect: Fraction, orientation: Orientation) -> Shape:
    """Upright and with square pixels. As in players, the stored height stays."""
    height, width = stored
    if pixel_aspect != 1:  # fractions are slow, and this runs for every frame
        width = max(1, round(width * pixel_aspect))
    return Shape(width, height) if orientation.transpose else Shape(height, width)


def output_shape(size: Size, native: Shape) -> Shape:
    if size is None:
        return native
    return Shape(size, size) if isinstance(size, int) else Shape(*size)


def with_short_side(shape: Shape, short_side: int) -> Shape:
    """Scale a shape as torchvision's Resize does, which rounds the long side down."""
    return Shape(*(side * short_side // min(shape) for side in shape))


@functools.lru_cache(256)
def spare_margin(stored: int, scaled: int, output: int) -> tuple[int, int]:
    """Return how much of both ends of a side need not be scaled for a centre crop.

    The margin is given in stored pixels and in scaled ones. Both are even, so that the chroma and
    the crop's rounding stay as they are, and the picture shifts by `_MAX_SHIFT_PIXELS` at most.
    """
    for margin in reversed(range(2, (scaled - output) // 2 - _FILTER_PIXELS + 1, 2)):
        cut = 2 * round(margin * stored / scaled / 2)
        if abs(cut * scaled / stored - margin) <= _MAX_SHIFT_PIXELS:
            return cut, margin
    return 0, 0


class Region(NamedTuple):
    """Edges, as shares of a frame's height and width."""

    top: float
    left: float
    bottom: float
    right: float

    def _flipped(self, orientation: Orientation) -> "Region":
        top, left, bottom, right = self
        if orientation.flip_horizontal:
            left, right = 1 - right, 1 - left
        if orientation.flip_vertical:
            top, bottom = 1 - bottom, 1 - top
        return Region(top, left, bottom, right)

    def _transposed(self, orientation: Orientation) -> "Region":
        top, left, bottom, right = self
        return Region(left, top, right, bottom) if orientation.transpose else self

    def to_upright(self, orientation: Orientation) -> "Region":
        return self._transposed(orientation)._flipped(orientation)

    def to_stored(self, orientation: Orientation) -> "Region":
        return self._flipped(orientation)._transposed(orientation)


def _even_cut(start: float, stop: float, length: int) -> slice:
    """Even, so that subsampled chroma is cut at the same place."""
    size = min(max(2, 2 * round((stop - start) * length / 2)), length - length % 2) or length
    first = min(2 * round(start * length / 2), (length - size) // 2 * 2)
    return slice(first, first + size)


@dataclass(frozen=True)
class Framing:
    """What a frame is brought to: cut, scaled, turned upright, and cropped."""

    output: Shape
    fit: Fit
    orientation: Orientation
    region: Region | None = None
    """The part of the stored frame that fills the output. `fit` then plays no part."""
    interpolation: Interpolation = "bilinear"
    short_side: int | None = None
    """With a crop, scale the short side to this, if that is more than covers the output."""
    crop_at: Literal["start", "centre", "end"] = "centre"
    """Where the crop lies, along the side that has more to spare."""
    centre_rounds_down: bool = False

    def cut(self, stored: Shape) -> tuple[slice, slice]:
        """The rows and columns of a stored frame that are scaled."""
        if self.region is None:
            return slice(0, stored.height), slice(0, stored.width)
        top, left, bottom, right = self.region
        return _even_cut(top, bottom, stored.height), _even_cut(left, right, stored.width)

    def scaled_shape(self, stored: Shape, pixel_aspect: Fraction) -> Shape:
        """The size to scale the `cut` to, before `finish`."""
        shown = displayed_shape(stored, pixel_aspect, self.orientation)
        height, width = self.output
        if self.fit == "crop" and self.region is None:
            # The long side rounds down, as in torchvision's Resize.
            height = max(height, self.output.width * shown.height // shown.width)
            width = max(width, self.output.height * shown.width // shown.height)
            if self.short_side and self.short_side > min(height, width):
                zoomed = with_short_side(shown, self.short_side)
                height, width = max(height, zoomed.height), max(width, zoomed.width)
        return Shape(width, height) if self.orientation.transpose else Shape(height, width)

    def crop_corner(self, upright: Shape) -> tuple[int, int]:
        """Return the first row and column that are kept of a scaled and upright frame."""
        spare = [upright.height - self.output.height, upright.width - self.output.width]
        offsets = [each // 2 if self.centre_rounds_down else round(each / 2) for each in spare]
        if self.crop_at != "centre":
            axis = 0 if spare[0] > spare[1] else 1
            offsets[axis] = 0 if self.crop_at == "start" else spare[axis]
        return offsets[0], offsets[1]

    def finish(self, scaled: Images) -> Images:
        """Turn (..., H, W) upright and crop it. May be a view, on the same device."""
        upright = self.orientation.apply(scaled)
        top, left = self.crop_corner(Shape(*upright.shape[-2:]))
        return upright[..., top : top + self.output.height, left : left + self.output.width]
