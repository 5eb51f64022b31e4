"""How NVDEC's raw output, a surface, becomes RGB."""

import torch

from raypipe.decode.colour import yuv_to_rgb
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec.driver import SurfaceFormat


def surface_layout(surface: SurfaceFormat, stored: Shape) -> tuple[tuple[int, int], torch.dtype]:
    """Return a surface's (rows, width) and dtype. Its chroma rows follow its luma rows."""
    rows = stored.height * 3 if surface.chroma == "444" else stored.height * 3 // 2
    return (rows, stored.width), torch.uint8 if surface.bit_depth == 8 else torch.uint16


def to_rgb(
    surfaces: torch.Tensor, surface: SurfaceFormat, track: VideoTrack, framing: Framing
) -> torch.Tensor:
    """Convert surfaces (T, rows, width) to uint8 (T, 3, H, W), on their own device."""
    height, width = stored = track.stored_shape
    rows, columns = framing.cut(stored)
    luma, chroma = surfaces[:, None, rows, columns], surfaces[:, height:]
    if surface.chroma == "444":
        chroma = chroma.unflatten(1, (2, height))[..., rows, columns]
    else:  # U and V alternate within each row.
        chroma = chroma.unflatten(2, (width // 2, 2)).permute(0, 3, 1, 2)
        chroma = chroma[..., rows.start // 2 : rows.stop // 2, :]
        chroma = chroma[..., columns.start // 2 : columns.stop // 2]
    # The CPU decoder centres the chroma of a random crop, and the two decoders have to agree.
    left_sited = surface.chroma == "420" and track.has_left_sited_chroma and not framing.region
    return yuv_to_rgb(
        luma,
        chroma,
        matrix=track.matrix,
        full_range=track.full_range,
        bit_depth=surface.bit_depth,
        left_sited=left_sited,
        scaled=track.scaled_shape(framing, stored),
        framing=framing,
    )
