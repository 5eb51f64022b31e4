"""A sample's video: the plan for the selected frames, and the arrays made of the decoded ones.

Every array here has a first axis of windows, even if there is only one.
"""

from typing import NamedTuple

import numpy as np

from raypipe.arrays import Array
from raypipe.clips.sampling import Selection
from raypipe.config import ClipSpec
from raypipe.decode.decoder import Frames
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.plan import BLACK, DecodePlan, plan_decode
from raypipe.decode.vectors import check_exports_vectors
from raypipe.sample import ClipRequest, Sample
from raypipe.transforms.crops import crop_box, draw_framing
from raypipe.transforms.seeding import generator_for


class VideoPlan(NamedTuple):
    """All that is known of a clip's video before it is decoded. It can be pickled."""

    decode: DecodePlan
    arrays: dict[str, Array]
    """The sample's arrays that need no decoding, such as `timestamps`."""
    size_bytes: int
    """What the frames will take in the sample."""


def plan_video(
    spec: ClipSpec, request: ClipRequest, track: VideoTrack, selection: Selection
) -> VideoPlan:
    """Draw each window's crop and flip, and plan the packets for the selected frames."""
    indices, index = selection.indices, track.index
    is_black = indices == BLACK
    arrays: dict[str, Array] = {
        "timestamps": np.where(is_black, BLACK, index.timeline.timestamps[indices]),
        "frame_indices": np.where(is_black, BLACK, indices + index.frames_before),
        "frame_valid": selection.valid,
    }
    generator = generator_for(spec.seed, request.epoch, request.row["key"], "framing")
    draws = [draw_framing(spec, track, generator) for _ in indices]
    if spec.augment.moves_pixels:
        arrays["crop_box"] = np.array([crop_box(each, track) for each, _ in draws], np.float32)
        arrays["flipped"] = np.array([flipped for _, flipped in draws])

    numbers = indices.ravel().tolist()
    framings = [framing for framing, _ in draws for _ in indices[0]]
    if spec.flow and spec.flow_to == "next_frame":
        # The frames that follow the selected ones are decoded in the same pass, into further rows.
        arrays["next_valid"] = has_next = selection.valid & (indices + 1 < len(index.timeline))
        numbers += np.where(has_next, indices + 1, BLACK).ravel().tolist()
        framings *= 2
    block_pixels = None
    if spec.motion_vectors:
        check_exports_vectors(track)
        block_pixels = spec.motion_block_pixels
    height, width = framings[0].output
    size_bytes = indices.size * height * width * spec.bytes_per_pixel
    return VideoPlan(plan_decode(track, numbers, framings, block_pixels), arrays, size_bytes)


def video_fields(plan: VideoPlan, frames: Frames) -> tuple[dict[str, Array], Sample]:
    """Return a sample's video arrays, and its values that say how they were made.

    `video` is uint8 (windows, T, 3, H, W), on the decoder's device.
    """
    frame_valid = np.asarray(plan.arrays["frame_valid"])
    shape, count = frame_valid.shape, frame_valid.size
    pixels = frames.pixels().reshape(-1, *shape, *plan.decode.output_shape[1:])
    arrays = {"video": pixels[0], **plan.arrays}
    if "next_valid" in arrays:
        arrays["next_video"] = pixels[1]
    if motion := frames.motion:
        grid = motion.valid.shape[1:]
        valid = motion.valid[:count].reshape(*shape, *grid) & frame_valid[..., None, None]
        vectors = motion.vectors[:count].reshape(*shape, 2, *grid)
        arrays |= {"motion_vectors": vectors * valid[:, :, None], "motion_valid": valid}
    return arrays, {
        "frames_counted": plan.decode.track.index.is_counted,
        "decoder": frames.decoder,
        "fallback_reason": frames.fallback_reason,
    }
