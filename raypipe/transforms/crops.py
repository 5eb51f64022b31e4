"""Random crops and flips. They only choose a `Framing`, so the decoder scales each frame once."""

import math

import numpy as np

from raypipe.config import ClipSpec
from raypipe.config.augment import RandomResizedCrop
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Region, Shape, output_shape

_TRIES = 10


def draw_framing(
    spec: ClipSpec, track: VideoTrack, generator: np.random.Generator
) -> tuple[Framing, bool]:
    """Draw a clip's framing, and say whether it is mirrored."""
    native, turn, augment = track.native_shape, track.orientation, spec.augment
    output = output_shape(spec.size, track.full_shape)
    flipped = bool(generator.random() < augment.flip)
    region = None
    if augment.crops:
        if augment.random_resized_crop:
            height, width = _resized_crop_size(augment.random_resized_crop, native, generator)
        else:
            assert augment.random_crop
            sides = augment.random_crop.short_side
            zoom = generator.integers(sides[0], sides[1] + 1) / min(native) if sides else 0.0
            zoom = max(zoom, output.height / native.height, output.width / native.width)
            height, width = output.height / zoom, output.width / zoom
        tall, wide = height / native.height, width / native.width
        top, left = generator.random() * (1 - tall), generator.random() * (1 - wide)
        region = Region(top, left, top + tall, left + wide).to_stored(turn)
    turn = turn._replace(flip_horizontal=turn.flip_horizontal != flipped)
    return Framing(output, spec.fit, turn, region), flipped


def _resized_crop_size(
    crop: RandomResizedCrop, native: Shape, generator: np.random.Generator
) -> tuple[float, float]:
    for _ in range(_TRIES):
        area = native.height * native.width * generator.uniform(*crop.scale)
        ratio = math.exp(generator.uniform(math.log(crop.ratio[0]), math.log(crop.ratio[1])))
        height, width = math.sqrt(area / ratio), math.sqrt(area * ratio)
        if height <= native.height and width <= native.width:
            return height, width
    ratio = min(max(native.width / native.height, crop.ratio[0]), crop.ratio[1])
    return min(native.height, native.width / ratio), min(native.width, native.height * ratio)


def crop_box(framing: Framing, track: VideoTrack) -> list[float]:
    """Top, left, height and width of what is shown, in the upright frame's pixels, unflipped."""
    native, stored = track.native_shape, track.stored_shape
    if framing.region:
        rows, columns = framing.cut(stored)
        edges = [rows.start, columns.start, rows.stop, columns.stop]
        cut = Region(*np.divide(edges, [*stored] * 2))
        top, left, bottom, right = cut.to_upright(track.orientation)
    else:
        scaled = track.scaled_shape(framing, stored)
        upright = scaled[::-1] if framing.orientation.transpose else scaled
        tall, wide = np.divide(framing.output, upright)
        top, left, bottom, right = (1 - tall) / 2, (1 - wide) / 2, (1 + tall) / 2, (1 + wide) / 2
    shares = (top, left, bottom - top, right - left)
    return [float(share * side) for share, side in zip(shares, [*native] * 2, strict=True)]


def largest_zoomed_side(spec: ClipSpec) -> float:
    """The most that a frame's short side can be scaled to."""
    if spec.size is None:
        return math.inf
    side = float(spec.size if isinstance(spec.size, int) else max(spec.size))
    if crop := spec.augment.random_resized_crop:
        return side / math.sqrt(crop.scale[0])
    sides = spec.augment.random_crop and spec.augment.random_crop.short_side
    return max(side, sides[1]) if sides else side
