"""The size of a view's frames, from the size of the video. Every size setting is applied here."""

import math

from raypipe.config.view import View
from raypipe.decode.geometry import Shape, output_shape, with_short_side


def frame_size(view: View, native: Shape, frames: int = 1) -> Shape:
    """Return the size of a window's `frames` frames, for a video that is shown at `native`."""
    if view.buckets:
        return Shape(*min(view.buckets, key=lambda bucket: _aspect_distance(bucket, native)))
    if view.size is not None:
        return output_shape(view.size, native)
    shape = with_short_side(native, view.short_side) if view.short_side else native
    return _within_budget(view, shape, frames) if view.has_pixel_budget else shape


def _aspect_distance(bucket: tuple[int, int], native: Shape) -> float:
    """Return how many times wider or taller one shape is, so that the least is cropped away."""
    wider, taller = bucket[1] * native.height, bucket[0] * native.width
    return max(wider, taller) / min(wider, taller)


def _within_budget(view: View, shape: Shape, frames: int) -> Shape:
    """Round as Qwen-VL does: to the nearest multiple, or towards the inside of the budget."""
    multiple = view.size_multiple or 1
    most = min(view.max_pixels or math.inf, (view.max_total_pixels or math.inf) / frames)
    units = [max(1, round(side / multiple)) for side in shape]
    pixels, area = math.prod(units) * multiple**2, math.prod(shape)
    if view.min_pixels and pixels < view.min_pixels:
        zoom = math.sqrt(view.min_pixels / area)
        units = [math.ceil(side * zoom / multiple) for side in shape]
    if math.prod(units) * multiple**2 > most:
        # Qwen's own order of operations matters where a side falls exactly on a multiple.
        of_all_frames = frames * area / (view.max_total_pixels or math.inf)
        reduction = math.sqrt(max(area / (view.max_pixels or math.inf), of_all_frames))
        units = [max(1, math.floor(side / reduction / multiple)) for side in shape]
        # If a very thin frame's short side was raised to one unit, its long side has to give way.
        units = [min(count, max(1, int(most) // multiple**2)) for count in units]
    return Shape(*(count * multiple for count in units))


def largest_zoomed_side(view: View) -> float:
    """Return the most that a frame's short side can be scaled to."""
    if view.size is None and not view.buckets:
        if view.short_side and not view.has_pixel_budget:
            return view.short_side
        return math.sqrt(view.max_pixels or math.inf)
    sizes = view.buckets or [output_shape(view.size, Shape(0, 0))]
    side = max(map(max, sizes))
    if crop := view.augment.random_resized_crop:
        return side / math.sqrt(crop.scale[0])
    sides = view.augment.random_crop and view.augment.random_crop.short_side
    return max(side, sides[1] if sides else view.short_side or 0)
