"""Decodes generated clips on NVDEC and on the CPU, and compares them."""

import functools
import io
from typing import NamedTuple

import numpy as np
import torch

from raypipe.decode import cpu
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec import backend
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.errors import GpuError
from raypipe.synthetic import write_clip

MAX_MEAN_LEVELS = 3.0
_SHAPE = Shape(112, 112)


class Comparison(NamedTuple):
    problem: str
    """Empty if NVDEC gave the same frames."""
    mean_levels: float = float("nan")


def compare_decoders(clip: bytes, gpu: int) -> Comparison:
    """Raises `RefusedError` if NVDEC does not take the clip, and `GpuError` if the GPU fails."""
    with MediaFile(clip, audio=False) as media:
        track = media.require_video()
        positions = track.index.positions.tolist()
        framings = [Framing(_SHAPE, "crop", track.orientation)] * len(positions)
        every = np.empty((len(positions), 3, *_SHAPE), np.uint8)
        cpu.decode_frames(track, {at: [row] for row, at in enumerate(positions)}, framings, every)
        # Every third frame, so that pictures are left out and discarded, as they are in real work.
        numbers = range(1, len(positions), 3)
        shape = (len(numbers), 3, *_SHAPE)
        pixels = backend.decode_frames(
            track,
            {positions[number]: [row] for row, number in enumerate(numbers)},
            framings,
            lambda device: torch.empty(shape, dtype=torch.uint8, device=device),
            gpu,
        )
    worst = 0.0
    for number, picture in zip(numbers, pixels.cpu().numpy().astype(np.int16), strict=True):
        levels = np.abs(every - picture).mean(axis=(1, 2, 3))
        worst = max(worst, float(levels[number]))
        if levels[number] > MAX_MEAN_LEVELS:
            return Comparison(f"frame {number} is {worst:.1f} levels off the CPU's", worst)
        if levels.argmin() != number:
            return Comparison(f"frame {levels.argmin()} came in place of frame {number}", worst)
    return Comparison("", worst)


@functools.cache
def quick_check(gpu: int) -> str:
    """Why this GPU's NVDEC cannot be trusted, or ""."""
    write_clip(file := io.BytesIO(), seconds=0.48, height=144, width=256)
    try:
        problem = compare_decoders(file.getvalue(), gpu).problem
    except (RefusedError, GpuError) as error:
        problem = str(error)
    return problem and f"NVDEC failed its check on a generated clip ({problem})"
