"""Decodes generated clips on NVDEC and on the CPU, and compares them."""

import functools

import numpy as np

from raypipe.arrays import as_numpy
from raypipe.decode import cpu
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec import backend
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.plan import plan_for_nvdec
from raypipe.decode.plan import OutputArray, plan_decode
from raypipe.errors import GpuError, cuda_errors_as_gpu_errors
from raypipe.synthetic import clip_bytes

MAX_MEAN_LEVELS = 3.0
_SHAPE = Shape(112, 112)


@cuda_errors_as_gpu_errors()
def compare_decoders(clip: bytes, gpu: int) -> tuple[str, float]:
    """Decode a clip on both. Return what differs or "", and the largest mean difference.

    Raises `RefusedError` if NVDEC does not take the clip, and `GpuError` if the GPU fails.
    """
    with MediaFile(clip, audio=False) as media:
        track = media.require_video()
        count, framing = len(track.index.positions), Framing(_SHAPE, "crop", track.orientation)
        every = np.empty((count, 3, *_SHAPE), np.uint8)
        cpu.decode_frames(
            plan_decode(track, OutputArray.of(range(count), framing)), [every], [None]
        )
        # Every third frame, so that frames are left out and passed over, as they are in real work.
        numbers = range(1, count, 3)
        plan = plan_decode(track, OutputArray.of(numbers, framing))
        (pixels,) = backend.decode_frames(plan_for_nvdec(plan, gpu))
    worst = 0.0
    for number, frame in zip(numbers, as_numpy(pixels.hand_over()).astype(np.int16), strict=True):
        levels = np.abs(every - frame).mean(axis=(1, 2, 3))
        worst = max(worst, float(levels[number]))
        if levels[number] > MAX_MEAN_LEVELS:
            return f"frame {number} is {worst:.1f} levels off the CPU's", worst
        if levels.argmin() != number:
            return f"frame {levels.argmin()} came in place of frame {number}", worst
    return "", worst


@functools.cache
def quick_check(gpu: int) -> str:
    """Why this GPU's NVDEC cannot be trusted, or ""."""
    try:
        problem, _ = compare_decoders(clip_bytes(0.48, 144, 256), gpu)
    except (RefusedError, GpuError) as error:
        problem = str(error)
    return problem and f"NVDEC failed its check on a generated clip ({problem})"
