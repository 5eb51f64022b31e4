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
from raypipe.decode.plan import BLACK, DecodePlan, OutputArray, plan_decode
from raypipe.decode.vectors import check_exports_vectors
from raypipe.sample import ClipRequest
from raypipe.transforms.crops import CropDraw, crop_box, draw_crop, framings_for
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
    """Draw each window's crop and flip, and plan the packets for all the views' frames."""
    draws: dict[str, list[CropDraw]] = {}
    outputs, arrays, size_bytes = [], {}, 0
    for name, view in spec.all_views.items():
        if isinstance(view, NamedView) and view.same_crop_as:
            draws[name] = draws[view.same_crop_as]
        elif not view.augment.moves_pixels:
            draws[name] = [CropDraw(region=None, flipped=False)] * view.windows
        else:
            generator = generator_for(spec.seed, request.epoch, request.seed_key, "framing", name)
            draws[name] = [draw_crop(view, track, generator) for _ in range(view.windows)]
        output, arrays[name] = _plan_view(view, track, selections[name], draws[name])
        outputs.append(output)
        height, width = size = output.framings[0].output
        if "frame_size" in spec.arrays_of(view):
            arrays[name]["frame_size"] = np.array([size] * view.clips)
        frames = selections[name].indices.size * view.crops
        size_bytes += frames * height * width * spec.bytes_per_pixel(view)
    return VideoPlan(plan_decode(track, *outputs), arrays, size_bytes)


def _plan_view(
    view: View, track: VideoTrack, selection: Selection, draws: list[CropDraw]
) -> tuple[OutputArray, Arrays]:
    indices, valid = (
        each.repeat(view.crops, axis=0) for each in (selection.indices, selection.valid)
    )
    index, is_black = track.index, indices == BLACK
    arrays: Arrays = {
        "timestamps": np.where(is_black, BLACK, index.timeline.timestamps[indices]),
        "frame_indices": np.where(is_black, BLACK, indices + index.frames_before),
        "frame_valid": valid,
    }
    frames = indices.shape[1]
    of_clips = [framing for draw in draws for framing in framings_for(view, track, draw, frames)]
    if view.augment.moves_pixels:
        arrays["crop_box"] = np.array([crop_box(each, track) for each in of_clips], np.float32)
        arrays["flipped"] = np.array([draw.flipped for draw in draws])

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
