"""How NVDEC's raw output, a surface, becomes RGB."""

import torch

from raypipe.decode.colour import yuv_to_rgb
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec.driver import SurfaceFormat
from raypipe.decode.nvdec.plan import NvdecPlan


def surface_layout(surface: SurfaceFormat, stored: Shape) -> tuple[tuple[int, int], torch.dtype]:
    """Return a surface's (rows, width) and dtype. Its chroma rows follow its luma rows."""
    rows = stored.height * 3 if surface.chroma == "444" else stored.height * 3 // 2
    return (rows, stored.width), torch.uint8 if surface.bit_depth == 8 else torch.uint16


def to_rgb(surfaces: torch.Tensor, plan: NvdecPlan, framing: Framing) -> torch.Tensor:
    """Convert surfaces (T, rows, width) to uint8 (T, 3, H, W), on their own device."""
    surface = plan.surface
    picture = plan.picture
    height, width = picture.stored
    rows, columns = framing.cut(picture.stored)
    luma, chroma = surfaces[:, None, rows, columns], surfaces[:, height:]
    if surface.chroma == "444":
        chroma = chroma.unflatten(1, (2, height))[..., rows, columns]
    else:  # U and V alternate within each row.
        chroma = chroma.unflatten(2, (width // 2, 2)).permute(0, 3, 1, 2)
        chroma = chroma[..., rows.start // 2 : rows.stop // 2, :]
        chroma = chroma[..., columns.start // 2 : columns.stop // 2]
    # The CPU decoder centres the chroma of a random crop, and the two decoders have to agree.
    left_sited = surface.chroma == "420" and picture.has_left_sited_chroma and not framing.region
    return yuv_to_rgb(
        luma,
        chroma,
        matrix=picture.matrix,
        full_range=picture.full_range,
        bit_depth=surface.bit_depth,
        left_sited=left_sited,
        scaled=plan.scaled_shapes[framing],
        framing=framing,
        tone_mapping=picture.tone_mapping,
    )
