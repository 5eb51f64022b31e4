"""Scaling, turning and cropping, worked out once so that both decoders frame the same picture."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from raypipe.config.base import Fit, Size
from raypipe.decode.orientation import Orientation, Pictures


class Shape(NamedTuple):
    height: int
    width: int


def displayed_shape(stored: Shape, pixel_aspect: Fraction, orientation: Orientation) -> Shape:
    """Upright and with square pixels. As in players, the stored height stays."""
    height, width = stored.height, max(1, round(stored.width * pixel_aspect))
    return Shape(width, height) if orientation.transpose else Shape(height, width)


def output_shape(size: Size, native: Shape) -> Shape:
    if size is None:
        return native
    return Shape(size, size) if isinstance(size, int) else Shape(*size)


@dataclass(frozen=True)
class Framing:
    """What every picture of one request is brought to."""

    output: Shape
    fit: Fit
    orientation: Orientation

    def scaled_shape(self, stored: Shape, pixel_aspect: Fraction) -> Shape:
        """The size to scale a stored picture to, before `finish`."""
        shown = displayed_shape(stored, pixel_aspect, self.orientation)
        height, width = self.output
        if self.fit == "crop":  # the long side rounds down, as in torchvision's Resize
            height, width = (
                max(height, width * shown.height // shown.width),
                max(width, height * shown.width // shown.height),
            )
        return Shape(width, height) if self.orientation.transpose else Shape(height, width)

    def finish(self, scaled: Pictures) -> Pictures:
        """Turn (..., H, W) upright and crop its centre. May be a view, on the same device."""
        upright = self.orientation.apply(scaled)
        top = round((upright.shape[-2] - self.output.height) / 2)
        left = round((upright.shape[-1] - self.output.width) / 2)
        return upright[..., top : top + self.output.height, left : left + self.output.width]
