"""Values of more than 8 bits on the CPU: a grey frame's codes, and libswscale's 16-bit RGB."""

from collections.abc import Sequence
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from raypipe.decode.tone_mapping import ToneMapping

_FULL_RANGE = 2
_MAX_CODE = 65_535


def grey_codes(frame: av.VideoFrame) -> NDArray[np.uint16]:
    """Return a frame's first component as it is coded, (H, W)."""
    layout = frame.format
    dtype = "u1"
    if layout.components[0].bits > 8:
        dtype = ">u2" if layout.is_big_endian else "<u2"
    step = 2 if layout.name.startswith("ya") else 1  # Grey and alpha alternate.
    rows = np.frombuffer(frame.planes[0], dtype).reshape(frame.height, -1)  # type: ignore[call-overload]
    return np.asarray(rows[:, : step * frame.width : step], np.uint16)


def convert_rgb(
    channels: Sequence[NDArray[np.uint16]],
    source: av.VideoFrame,
    tone_mapping: ToneMapping | None,
    out: NDArray[Any],
) -> None:
    """Fill `out`, uint8 or uint16 (3, H, W), from the RGB that libswscale has made of `source`."""
    peak_code = _peak_code(source)
    if tone_mapping and out.dtype == np.uint8:
        tone_mapping.apply_to_codes(channels, peak_code, out)
        return
    signals = [channel / np.float32(peak_code) for channel in channels]
    if tone_mapping:
        signals = tone_mapping.apply(signals)
    for at, signal in enumerate(signals):
        out[at] = np.rint(_MAX_CODE * signal.clip(max=1))


def _peak_code(source: av.VideoFrame) -> int:
    """Return what white becomes. libswscale shifts values to 16 bits, and does not stretch them."""
    layout = source.format
    is_full_range = layout.is_rgb or source.color_range == _FULL_RANGE
    bits = min(16, max(8, layout.components[0].bits)) if is_full_range else 8
    return (1 << 16) - (1 << (16 - bits))
