"""YUV to RGB with resizing, in torch, on whichever device holds the planes."""

import torch
from torch.nn.functional import interpolate

from raypipe.decode.geometry import Framing, Shape

# Red and blue luma weights, by the matrix's code in ITU-T H.273. Untagged video (2, and the
# reserved 3) is BT.601 at every size, as in FFmpeg.
LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),
    2: (0.299, 0.114),
    3: (0.299, 0.114),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    6: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}


def yuv_to_rgb(
    luma: torch.Tensor,
    chroma: torch.Tensor,
    *,
    matrix: int,
    full_range: bool,
    bit_depth: int,
    scaled: Shape,
    framing: Framing,
) -> torch.Tensor:
    """uint8 (T, 3, H, W), from luma (T, 1, h, w) and chroma (T, 2, h or h/2, w or w/2).

    The planes are uint8, or uint16 with the value in the high bits. They are scaled and cropped
    first, so that the colour arithmetic runs on the small picture.
    """
    unit = 1 if bit_depth == 8 else 256  # one 8-bit level, in the planes' own units
    if full_range:
        peak = unit * (256 - 2.0 ** (8 - bit_depth))
        floor, luma_span, chroma_span = 0.0, peak, peak
    else:
        floor, luma_span, chroma_span = 16.0 * unit, 219.0 * unit, 224.0 * unit

    if (
        Shape(*luma.shape[-2:]) == scaled
    ):  # repeat the chroma, as libswscale does when it need not scale
        y, uv = luma.float(), interpolate(chroma.float(), scaled, mode="nearest")
    else:
        y, uv = (
            interpolate(plane.float(), scaled, mode="bilinear", antialias=True)
            for plane in (luma, chroma)
        )
    y = (framing.finish(y)[:, 0] - floor) * (255 / luma_span)
    u, v = ((framing.finish(uv) - 128 * unit) * (255 / chroma_span)).unbind(1)

    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    red_gain, blue_gain = 2 - 2 * red_weight, 2 - 2 * blue_weight
    green_weight = 1 - red_weight - blue_weight
    green = y.add(v, alpha=-red_gain * red_weight / green_weight)
    green.add_(u, alpha=-blue_gain * blue_weight / green_weight)
    rgb = torch.stack([y.add(v, alpha=red_gain), green, y.add(u, alpha=blue_gain)], dim=1)
    return rgb.round_().clamp_(0, 255).to(torch.uint8)
