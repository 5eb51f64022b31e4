"""Crops and flips. They only choose a `Framing`, so the decoder scales each frame once."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raypipe.config.augment import RandomResizedCrop
from raypipe.config.view import View
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Region, Shape
from raypipe.transforms.sizes import frame_size

_TRIES = 10


class CropDraw(NamedTuple):
    """What is random about the framing of one window."""

    region: Region | None
    flipped: bool


def draw_crop(view: View, track: VideoTrack, generator: np.random.Generator) -> CropDraw:
    native, augment = track.native_shape, view.augment
    flipped = bool(generator.random() < augment.flip)
    if not augment.crops:
        return CropDraw(None, flipped)
    if augment.random_resized_crop:
        height, width = _resized_crop_size(augment.random_resized_crop, native, generator)
    else:
        assert augment.random_crop
        output, sides = frame_size(view, native), augment.random_crop.short_side
        short_side = generator.integers(sides[0], sides[1] + 1) if sides else view.short_side or 0
        covering = max(output.height / native.height, output.width / native.width)
        zoom = max(short_side / min(native), covering)
        height, width = output.height / zoom, output.width / zoom
    tall, wide = height / native.height, width / native.width
    top, left = generator.random() * (1 - tall), generator.random() * (1 - wide)
    return CropDraw(
        Region(top, left, top + tall, left + wide).to_stored(track.orientation), flipped
    )


def framings_for(view: View, track: VideoTrack, draw: CropDraw, frames: int) -> list[Framing]:
    """Return the framing of each crop of a window that has so many frames."""
    is_native = not (view.size or view.short_side or view.buckets or view.has_pixel_budget)
    turn = track.orientation
    framing = Framing(
        output=track.full_shape if is_native else frame_size(view, track.native_shape, frames),
        fit="stretch" if view.has_pixel_budget else view.fit,
        orientation=turn._replace(flip_horizontal=turn.flip_horizontal != draw.flipped),
        region=draw.region,
        interpolation=view.interpolation,
        short_side=view.short_side,
        centre_rounds_down=view.crop_rounding == "down",
    )
    if view.crops == 1:
        return [framing]
    return [replace(framing, crop_at="start"), framing, replace(framing, crop_at="end")]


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


def shown_region(framing: Framing, track: VideoTrack) -> Region:
    """Return the part of the upright picture that fills the output, as it is before any flip."""
    stored = track.stored_shape
    if framing.region:
        rows, columns = framing.cut(stored)
        edges = [rows.start, columns.start, rows.stop, columns.stop]
        return Region(*np.divide(edges, [*stored] * 2)).to_upright(track.orientation)
    scaled = track.scaled_shape(framing, stored)
    height, width = scaled[::-1] if framing.orientation.transpose else scaled
    top, left = framing.crop_corner(Shape(height, width))
    if framing.orientation != track.orientation:  # It was cropped after it was flipped.
        left = width - framing.output.width - left
    bottom = top + framing.output.height
    right = left + framing.output.width
    return Region(top / height, left / width, bottom / height, right / width)


def crop_box(framing: Framing, track: VideoTrack) -> list[float]:
    """Top, left, height and width of what is shown, in the upright frame's pixels, unflipped."""
    top, left, bottom, right = shown_region(framing, track)
    tall, wide = bottom - top, right - left
    if not framing.region:  # A centre crop is reported as exactly centred.
        top = (1 - tall) / 2
        left = (1 - wide) / 2
    shares = (top, left, tall, wide)
    sides = [*track.native_shape] * 2
    return [float(share * side) for share, side in zip(shares, sides, strict=True)]
