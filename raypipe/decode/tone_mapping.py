"""Turns HDR and BT.2020 colours into those of ordinary video.

    signal -> light -> BT.709's primaries -> shoulder -> signal of a BT.1886 display

Light is in units of reference white, which is 203 nits (ITU-R BT.2408). The formulas use only what
numpy and torch share, so both decoders run the same ones, on whichever device has the frames.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe.decode.matrices import BT2020_MATRIX, LUMA_WEIGHTS

Floats = Any
"""A float32 numpy array or tensor, of any shape."""
_Curve = Callable[[Floats], Floats]
_Evaluator = Callable[[_Curve, Floats], Floats]

# The codes are those of ITU-T H.273.
TRANSFER_NAMES = {
    1: "bt709",
    4: "gamma22",
    5: "gamma28",
    6: "bt601",
    7: "smpte240m",
    8: "linear",
    13: "srgb",
    14: "bt2020",
    15: "bt2020",
    16: "pq",
    18: "hlg",
}
UNTAGGED = 2
_BT2020_PRIMARIES = 9
_P3_PRIMARIES = 12
# By the code of the primaries, the matrix from their light to BT.709's. Each row adds up to 1.
_TO_BT709 = {
    _BT2020_PRIMARIES: (
        (1.660491, -0.587641, -0.072850),
        (-0.124550, 1.132900, -0.008350),
        (-0.018151, -0.100579, 1.118730),
    ),
    _P3_PRIMARIES: (
        (1.224940, -0.224940, 0.0),
        (-0.042057, 1.042057, 0.0),
        (-0.019638, -0.078636, 1.098274),
    ),
}

_WHITE_NITS = 203
_PQ_PEAK_NITS = 10_000
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_DISPLAY_GAMMA = 2.4
_KNEE = 0.85
"""Up to this signal, a tone is exactly that of ordinary video."""

# A table is indexed by a float32's sign, exponent and 9 leading bits, which is within 0.1 levels.
_DROPPED_FLOAT_BITS = 14
# This many stay in the processor's cache through all the steps. Larger arrays also take fresh
# pages from the kernel each time, which triples the cost.
_BAND_PIXELS = 1 << 14


class ToneMapping(NamedTuple):
    """What a video's colours are converted from."""

    transfer: str
    """One of "hlg", "pq" and "sdr"."""
    primaries: int

    def apply(self, signals: Sequence[Floats]) -> list[Floats]:
        """Convert red, green and blue, which run from 0 to 1 both before and after."""
        lights = [self._to_light(signal) for signal in signals]
        return [_to_signal(light) for light in self._mix(lights, _compute)]

    def apply_to_codes(
        self, codes: Sequence[NDArray[np.uint16]], peak_code: int, out: NDArray[np.uint8]
    ) -> None:
        """Do as `apply` does, with tables in place of its powers, which is several times as fast.

        Args:
            codes: Red, green and blue, each (H, W).
            peak_code: The code that stands for a signal of 1.
            out: Takes the result, (3, H, W).
        """
        light_of_code = _light_table(self, peak_code)
        height, width = out.shape[1:]
        band_rows = max(1, _BAND_PIXELS // width)
        for top in range(0, height, band_rows):
            rows = slice(top, top + band_rows)
            lights = [light_of_code.take(channel[rows], mode="clip") for channel in codes]
            for at, light in enumerate(self._mix(lights, _look_up)):
                out[at, rows] = _look_up(_to_level, light)

    def _to_light(self, signal: Floats) -> Floats:
        signal = signal.clip(0, 1)
        if self.transfer == "pq":
            return _pq_to_light(signal) * (_PQ_PEAK_NITS / _WHITE_NITS)
        if self.transfer == "hlg":
            return _hlg_to_scene_light(signal)
        return signal**_DISPLAY_GAMMA

    def _mix(self, lights: list[Floats], evaluate: _Evaluator) -> list[Floats]:
        """Take the steps in which the channels depend on each other. `lights` may be changed."""
        mixed = lights
        if self.primaries in _TO_BT709:
            mixed = [_weighted_sum(lights, row) for row in _TO_BT709[self.primaries]]
        if self.transfer == "sdr":
            return mixed
        # All three channels share one gain, as a sunset or a blue sky would otherwise turn white.
        brightest = mixed[0].clip(min=mixed[1]).clip(min=mixed[2])
        if self.transfer == "hlg":
            red, blue = LUMA_WEIGHTS[BT2020_MATRIX]
            gain = evaluate(_hlg_gain, _weighted_sum(lights, (red, 1 - red - blue, blue)))
            gain *= evaluate(_shoulder_gain, brightest * gain)
        else:
            gain = evaluate(_shoulder_gain, brightest)
        for light in mixed:
            light *= gain
        return mixed


def tone_mapping_for(transfer: int, primaries: int) -> ToneMapping | None:
    """Return None for ordinary video, given a stream's tags."""
    name = TRANSFER_NAMES.get(transfer)
    if name in ("hlg", "pq"):
        # BT.2100 allows only BT.2020's primaries, so they hold where a file states none.
        return ToneMapping(name, _BT2020_PRIMARIES if primaries == UNTAGGED else primaries)
    if primaries == _BT2020_PRIMARIES:
        return ToneMapping("sdr", primaries)
    return None


def _pq_to_light(signal: Floats) -> Floats:
    """Return the share of PQ's peak, by table 4 of ITU-R BT.2100."""
    power = signal ** (32 / 2523)
    ratio = (power - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * power)
    return ratio ** (8192 / 1305)


def _hlg_to_scene_light(signal: Floats) -> Floats:
    """Return light from 0 to 1, by table 5 of ITU-R BT.2100. Its two branches meet at 1/12."""
    lower = signal.clip(max=0.5) ** 2 / 3
    upper = (math.e ** ((signal.clip(min=0.5) - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return lower + (upper - 1 / 12)


def _hlg_gain(luminance: Floats) -> Floats:
    """Return what turns the scene's light into that of BT.2100's reference display."""
    return luminance.clip(min=0) ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)


def _weighted_sum(channels: list[Floats], weights: Sequence[float]) -> Floats:
    # A matrix product would start BLAS's threads on the CPU, and need an upload on a GPU.
    total = channels[0] * weights[0]
    total += channels[1] * weights[1]
    total += channels[2] * weights[2]
    return total


def _shoulder_gain(light: Floats) -> Floats:
    """Return what bends light above the knee, with no kink, to reach 1 only at PQ's peak."""
    peak = (_PQ_PEAK_NITS / _WHITE_NITS) ** (1 / _DISPLAY_GAMMA)
    bend = 1 / (1 - _KNEE) - 1 / (peak - _KNEE)
    signal = light.clip(min=_KNEE**_DISPLAY_GAMMA) ** (1 / _DISPLAY_GAMMA)
    excess = signal - _KNEE
    bent = _KNEE + excess / (1 + bend * excess)
    return (bent / signal) ** _DISPLAY_GAMMA


def _to_signal(light: Floats) -> Floats:
    return light.clip(0, 1) ** (1 / _DISPLAY_GAMMA)


def _to_level(light: Floats) -> NDArray[np.uint8]:
    return np.asarray(np.rint(255 * _to_signal(light)), np.uint8)


def _compute(curve: _Curve, light: Floats) -> Floats:
    return curve(light)


def _look_up(curve: _Curve, light: Floats) -> Floats:
    # Negative light, which lies outside BT.709's gamut, has a negative index and counts as none.
    return _table_of(curve).take(light.view(np.int32) >> _DROPPED_FLOAT_BITS, mode="clip")


@functools.cache
def _table_of(curve: _Curve) -> NDArray[Any]:
    """List a curve's values for `_look_up`, up to PQ's brightest red in BT.709's primaries."""
    step = 1 << _DROPPED_FLOAT_BITS
    last = int(np.float32(2 * _PQ_PEAK_NITS / _WHITE_NITS).view(np.int32))
    lights = np.arange(step // 2, last + step, step, dtype=np.int32).view(np.float32)
    return np.asarray(curve(lights))


@functools.cache
def _light_table(mapping: ToneMapping, peak_code: int) -> NDArray[np.float32]:
    signals = np.arange(peak_code + 1) / peak_code
    return np.asarray(mapping._to_light(signals), np.float32)
