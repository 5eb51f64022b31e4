"""YUV to RGB with resizing, in torch, on whichever device holds the planes."""

import torch
from torch.nn.functional import interpolate

from raypipe.config.base import Interpolation
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.matrices import LUMA_WEIGHTS
from raypipe.decode.tone_mapping import ToneMapping


def _filter_weights(distances: torch.Tensor, interpolation: Interpolation) -> torch.Tensor:
    """The filters of `interpolate` with antialiasing: a triangle, and Keys's cubic."""
    if interpolation == "bilinear":
        return (1 - distances).clamp(min=0)
    inner = (1.5 * distances - 2.5) * distances**2 + 1
    outer = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    return torch.where(distances < 1, inner, outer.where(distances < 2, 0))


def _scale_left_sited(
    chroma: torch.Tensor, width: int, interpolation: Interpolation
) -> torch.Tensor:
    """Scale the last axis with `interpolate`'s filter, a quarter of a sample further on.

    `interpolate` takes each sample to lie between its two luma columns, and has no such offset.
    """
    step = chroma.shape[-1] / width
    stretch = max(1.0, step)
    radius = stretch if interpolation == "bilinear" else 2 * stretch
    centres = (torch.arange(width, device=chroma.device)[:, None] + 0.5) * step - 0.25
    taps = (centres - radius).ceil() + torch.arange(int(2 * radius) + 1, device=chroma.device)
    weights = _filter_weights((taps - centres).abs() / stretch, interpolation)
    samples = chroma[..., taps.long().clamp(0, chroma.shape[-1] - 1)]
    return (samples * (weights / weights.sum(1, keepdim=True))).sum(-1)


def yuv_to_rgb(
    luma: torch.Tensor,
    chroma: torch.Tensor,
    *,
    matrix: int,
    full_range: bool,
    bit_depth: int,
    left_sited: bool,
    scaled: Shape,
    framing: Framing,
    tone_mapping: ToneMapping | None = None,
) -> torch.Tensor:
    """Give uint8 (T, 3, H, W) from luma (T, 1, h, w) and chroma (T, 2, h or h/2, w or w/2).

    The planes are uint8, or uint16 with the value in the high bits. They are scaled and cropped
    first, so that the colour arithmetic runs on the small frame. `left_sited` says that each chroma
    sample lies on an even column, as in H.264, and not between two columns.
    """
    unit = 1 if bit_depth == 8 else 256  # one 8-bit level, in the planes' own units
    if full_range:
        peak = unit * (256 - 2.0 ** (8 - bit_depth))
        floor, luma_span, chroma_span = 0.0, peak, peak
    else:
        floor, luma_span, chroma_span = 16.0 * unit, 219.0 * unit, 224.0 * unit

    y, uv = luma.float(), chroma.float()
    if Shape(*luma.shape[-2:]) == scaled:
        # libswscale repeats the chroma when it need not scale.
        uv = interpolate(uv, scaled, mode="nearest")
    else:
        if left_sited:
            uv = _scale_left_sited(uv, scaled.width, framing.interpolation)
        mode = framing.interpolation
        y, uv = (interpolate(each, scaled, mode=mode, antialias=True) for each in (y, uv))
    y = (framing.finish(y)[:, 0] - floor) * (255 / luma_span)
    u, v = ((framing.finish(uv) - 128 * unit) * (255 / chroma_span)).unbind(1)

    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    red_gain, blue_gain = 2 - 2 * red_weight, 2 - 2 * blue_weight
    green_weight = 1 - red_weight - blue_weight
    green = y.add(v, alpha=-red_gain * red_weight / green_weight)
    green.add_(u, alpha=-blue_gain * blue_weight / green_weight)
    rgb = torch.stack([y.add(v, alpha=red_gain), green, y.add(u, alpha=blue_gain)], dim=1)
    if tone_mapping:
        rgb = torch.stack(tone_mapping.apply(rgb.div_(255).unbind(1)), dim=1).mul_(255)
    return rgb.round_().clamp_(0, 255).to(torch.uint8)
