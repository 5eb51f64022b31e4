"""A sample's picture arrays. Each has a first axis of windows here, even for one window."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe.arrays import Array
from raypipe.clips.sampling import BLACK, Selection
from raypipe.config import ClipSpec
from raypipe.decode.decoder import FrameDecoder
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import output_shape
from raypipe.decode.vectors import VectorGrids, check_exports_vectors
from raypipe.transforms.crops import crop_box, draw_framing


class Pictures(NamedTuple):
    arrays: dict[str, Array]
    """`video` is uint8 (windows, T, 3, H, W), on the decoder's device."""
    values: dict[str, str | bool]
    following: "Array | None"
    """For flow to the next frame: like `video`, one source frame later."""
    has_following: NDArray[np.bool_]


def picture_bytes(spec: ClipSpec, track: VideoTrack, selection: Selection) -> int:
    height, width = output_shape(spec.size, track.native_shape)
    return selection.indices.size * height * width * spec.bytes_per_pixel


def decode_pictures(
    spec: ClipSpec,
    decode: FrameDecoder,
    track: VideoTrack,
    selection: Selection,
    generator: np.random.Generator,
) -> Pictures:
    indices, index = selection.indices, track.index
    views = [draw_framing(spec, track, generator) for _ in indices]
    framings = [framing for framing, _ in views for _ in indices[0]]
    grids = None
    if spec.motion_vectors:
        check_exports_vectors(track)
        grids = VectorGrids(track, framings, spec.motion_block_pixels)
    has_following = selection.valid & (indices + 1 < len(index.timeline))
    wanted = [indices]
    if spec.flow and spec.flow_to == "next_frame":
        wanted.append(np.where(has_following, indices + 1, BLACK))
    frames = decode(track, np.ravel(wanted).tolist(), framings * len(wanted), inspect=grids)
    pixels = frames.pixels.reshape(len(wanted), *indices.shape, *frames.pixels.shape[1:])

    is_black = indices == BLACK
    arrays = {
        "timestamps": np.where(is_black, BLACK, index.timeline.timestamps[indices]),
        "frame_indices": np.where(is_black, BLACK, indices + index.frames_before),
        "frame_valid": selection.valid,
    }
    if spec.augment.moves_pixels:
        arrays["crop_box"] = np.array([crop_box(each, track) for each, _ in views], np.float32)
        arrays["flipped"] = np.array([flipped for _, flipped in views])
    if grids:
        valid = grids.valid.reshape(*indices.shape, *grids.valid.shape[1:])
        valid &= selection.valid[..., None, None]
        vectors = grids.vectors.reshape(*indices.shape, *grids.vectors.shape[1:])
        arrays |= {"motion_vectors": vectors * valid[:, :, None], "motion_valid": valid}
    return Pictures(
        {"video": pixels[0], **arrays},
        {
            "frames_counted": index.is_counted,
            "decoder": frames.decoder,
            "fallback_reason": frames.fallback_reason,
        },
        pixels[1] if len(wanted) > 1 else None,
        has_following,
    )
