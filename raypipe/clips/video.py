"""A sample's video: the plan for the selected frames, and the arrays made of the decoded ones.

Every array here has a first axis of clips, one for each crop of each window, even if that is one.
"""

from typing import NamedTuple

import numpy as np

from raypipe.arrays import Array
from raypipe.clips.sampling import Selection
from raypipe.config import ClipSpec
from raypipe.config.view import NamedView, View
from raypipe.decode.decoder import Frames
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing
from raypipe.decode.plan import BLACK, DecodePlan, OutputArray, plan_decode
from raypipe.decode.vectors import check_exports_vectors
from raypipe.errors import ConfigError
from raypipe.sample import ClipRequest, Row
from raypipe.transforms.boxes import move_boxes, parse_boxes
from raypipe.transforms.crops import CropDraw, crop_box, draw_crop, framings_for, shown_region
from raypipe.transforms.seeding import generator_for

Arrays = dict[str, Array]


class VideoPlan(NamedTuple):
    """All that is known of a clip's video before it is decoded."""

    decode: DecodePlan
    """It has one output for each view."""
    arrays: dict[str, Arrays]
    """Each view's arrays that need no decoding, such as `timestamps`."""
    size_bytes: int
    """What the frames will take in the sample."""


def plan_video(
    spec: ClipSpec, request: ClipRequest, track: VideoTrack, selections: dict[str, Selection]
) -> VideoPlan:
    """Draw each window's crop and flip, and plan the packets for these views of one file."""
    outputs, arrays, size_bytes = [], {}, 0
    for name, selection in selections.items():
        view = spec.all_views[name]
        draws = _draw_crops(spec, request, track, name)
        output, arrays[name] = _plan_view(view, request.row, track, selection, draws)
        outputs.append(output)
        height, width = size = output.framings[0].output
        if "frame_size" in spec.arrays_of(view):
            arrays[name]["frame_size"] = np.array([size] * view.clips)
        frames = selection.indices.size * view.crops
        size_bytes += frames * height * width * spec.bytes_per_pixel_of(view)
    return VideoPlan(plan_decode(track, *outputs), arrays, size_bytes)


def _draw_crops(
    spec: ClipSpec, request: ClipRequest, track: VideoTrack, name: str
) -> list[CropDraw]:
    """A view that shares a crop repeats the other's draws, so they also fit another camera."""
    view = spec.all_views[name]
    if isinstance(view, NamedView) and view.same_crop_as:
        return _draw_crops(spec, request, track, view.same_crop_as)
    if not view.augment.moves_pixels:
        return [CropDraw(region=None, flipped=False)] * view.windows
    generator = generator_for(spec.seed, request.epoch, request.seed_key, "framing", name)
    return [draw_crop(view, track, generator) for _ in range(view.windows)]


def _boxes_in(view: View, row: Row, track: VideoTrack, framings: list[Framing]) -> Arrays:
    assert view.boxes
    try:
        boxes = parse_boxes(row.get(view.boxes), view.boxes)
    except ValueError as error:
        raise ConfigError(f"row {row['key']}: {error}") from None
    moved = []
    for framing in framings:
        flipped = framing.orientation != track.orientation
        moved.append(move_boxes(boxes, shown_region(framing, track), flipped, framing.output))
    pixels, valid = zip(*moved, strict=True)
    return {"boxes": np.stack(pixels), "boxes_valid": np.stack(valid)}


def _plan_view(
    view: View, row: Row, track: VideoTrack, selection: Selection, draws: list[CropDraw]
) -> tuple[OutputArray, Arrays]:
    indices, valid = (
        each.repeat(view.crops, axis=0) for each in (selection.indices, selection.valid)
    )
    index, is_black = track.index, indices == BLACK
    timestamps = index.timeline.timestamps[indices] - selection.offset_seconds
    arrays: Arrays = {
        "timestamps": np.where(is_black, BLACK, timestamps),
        "frame_indices": np.where(is_black, BLACK, indices + index.frames_before),
        "frame_valid": valid,
    }
    frames = indices.shape[1]
    of_clips = [framing for draw in draws for framing in framings_for(view, track, draw, frames)]
    if view.augment.moves_pixels:
        arrays["crop_box"] = np.array([crop_box(each, track) for each in of_clips], np.float32)
        arrays["flipped"] = np.array([draw.flipped for draw in draws])
    if view.boxes:
        arrays |= _boxes_in(view, row, track, of_clips)

    numbers = indices.ravel().tolist()
    framings = [framing for framing in of_clips for _ in indices[0]]
    if view.flow and view.flow_to == "next_frame":
        # The frames that follow the selected ones are decoded in the same pass, into further rows.
        arrays["next_valid"] = has_next = valid & (indices + 1 < len(index.timeline))
        numbers += np.where(has_next, indices + 1, BLACK).ravel().tolist()
        framings *= 2
    if not view.motion_vectors:
        return OutputArray(numbers, framings), arrays
    check_exports_vectors(track)
    return OutputArray(numbers, framings, view.motion_block_pixels), arrays


def view_arrays(planned: dict[str, Arrays], frames: Frames) -> dict[str, Arrays]:
    """Join each view's planned arrays with its frames.

    `video` is uint8 or uint16 (clips, T, 3, H, W), on the decoder's device.
    """
    return {
        name: _view_arrays(arrays, frames, number)
        for number, (name, arrays) in enumerate(planned.items())
    }


def _view_arrays(planned: Arrays, frames: Frames, number: int) -> Arrays:
    frame_valid, pixels = np.asarray(planned["frame_valid"]), frames.pixels(number)
    shape, count = frame_valid.shape, frame_valid.size
    pixels = pixels.reshape(-1, *shape, *pixels.shape[1:])
    arrays = {"video": pixels[0], **planned}
    if "next_valid" in arrays:
        arrays["next_video"] = pixels[1]
    if motion := frames.motions[number]:
        grid = motion.valid.shape[1:]
        valid = motion.valid[:count].reshape(*shape, *grid) & frame_valid[..., None, None]
        vectors = motion.vectors[:count].reshape(*shape, 2, *grid)
        arrays |= {"motion_vectors": vectors * valid[:, :, None], "motion_valid": valid}
    return arrays
