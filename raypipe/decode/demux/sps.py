"""The frame format in an H.264 sequence parameter set (ITU-T H.264, 7.3.2.1 and E.1.1).

FFmpeg learns it by decoding a frame when it opens a file, which can cost more than the one frame
that is wanted. Only the usual kind of header is read here; for any other, FFmpeg is asked.
"""

import functools
from fractions import Fraction
from typing import NamedTuple

from raypipe.decode.geometry import Shape
from raypipe.decode.tone_mapping import UNTAGGED

_PLAIN_PROFILES, _HIGH_PROFILE = (66, 77), 100
_EXPLICIT_ASPECT = 255


class FrameFormat(NamedTuple):
    """Of progressive 8-bit 4:2:0 frames. None stands for what the header leaves open."""

    shape: Shape
    pixel_aspect: Fraction | None
    full_range: bool | None
    primaries: int
    transfer: int
    matrix: int | None


class _Bits:
    def __init__(self, unit: bytes) -> None:
        data = unit.replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def read(self, count: int = 1) -> int:
        self._left -= count
        return self._value >> self._left & (1 << count) - 1  # a ValueError past the end

    def golomb(self) -> int:
        zeros = 0
        while not self.read():
            zeros += 1
        return (1 << zeros) - 1 + self.read(zeros)


@functools.lru_cache(64)
def usual_format(extradata: bytes) -> FrameFormat | None:
    """From an `avcC` record with one parameter set. None if anything about it is unusual."""
    if len(extradata) < 12 or extradata[0] != 1 or extradata[5] & 31 != 1:
        return None
    try:
        return _parse(_Bits(extradata[9 : 8 + int.from_bytes(extradata[6:8])]))
    except ValueError:
        return None


def is_monochrome(parameter_set: bytes) -> bool:
    """Whether a set, without its first byte, says 4:0:0. libavcodec gives that as 4:2:0."""
    bits = _Bits(parameter_set)
    try:
        profile = bits.read(8)
        bits.read(16), bits.golomb()  # constraints and level; the set's id
        return profile >= _HIGH_PROFILE and bits.golomb() == 0
    except ValueError:
        return False


def _parse(bits: _Bits) -> FrameFormat | None:
    profile = bits.read(8)
    bits.read(16), bits.golomb()  # constraints and level; the set's id
    if profile == _HIGH_PROFILE:
        # Chroma format, both depths, lossless coding, scaling matrices.
        if (bits.golomb(), bits.golomb(), bits.golomb(), bits.read(2)) != (1, 0, 0, 0):
            return None
    elif profile not in _PLAIN_PROFILES:
        return None
    bits.golomb()  # the width of frame numbers
    if (order_type := bits.golomb()) == 0:
        bits.golomb()
    bits.golomb(), bits.read()  # reference frames; gaps
    width, height = 16 * (bits.golomb() + 1), 16 * (bits.golomb() + 1)
    if order_type not in (0, 2) or not bits.read(2) >> 1:  # only frames; direct inference
        return None
    left, right, top, bottom = [bits.golomb() for _ in range(4)] if bits.read() else [0] * 4
    shape = Shape(height - 2 * (top + bottom), width - 2 * (left + right))

    aspect = full_range = matrix = None
    primaries = transfer = UNTAGGED
    if bits.read():  # usability information
        code = bits.read(8) if bits.read() else 0
        if code == _EXPLICIT_ASPECT:
            across, down = bits.read(16), bits.read(16)
            aspect = Fraction(across, down) if across and down else None
        elif code > 1:  # from a table of television's shapes
            return None
        if bits.read():  # overscan
            bits.read()
        if bits.read():  # the signal's type
            full_range = bool(bits.read(4) & 1)
            if bits.read():
                primaries, transfer, matrix = bits.read(24).to_bytes(3)
    if left or top or matrix not in (None, 1, 2, 5, 6):
        return None
    return FrameFormat(shape, aspect, full_range, primaries, transfer, matrix)
