"""Chooses between NVDEC and the CPU, and hands a plan to the one that can take the file."""

import functools
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias, get_args

import numpy as np

from raypipe.arrays import Array
from raypipe.config.base import DecoderChoice, suggestion
from raypipe.decode import cpu
from raypipe.decode.nvdec import driver
from raypipe.decode.nvdec.plan import NvdecPlan, plan_for_nvdec
from raypipe.decode.nvdec.support import CapabilityTable
from raypipe.decode.plan import BLACK, DecodePlan
from raypipe.decode.vectors import VectorGrids
from raypipe.errors import ConfigError, GpuError, warn

if TYPE_CHECKING:
    from raypipe.decode.nvdec.backend import GpuPixels

Pixels: TypeAlias = "np.ndarray | GpuPixels"

_say_once = functools.cache(warn)
_FORKED = "CUDA cannot be used in a process that was forked from one that had started it"


class Frames(NamedTuple):
    """What executing a plan gives."""

    outputs: Sequence[Pixels]
    motions: Sequence[VectorGrids | None]
    """Like `outputs`, this has an entry for each of the plan's outputs."""
    decoder: Literal["cpu", "nvdec"]
    fallback_reason: str = ""
    """Why NVDEC was in use and yet did not take this file."""

    @classmethod
    def of_nvdec(cls, outputs: Sequence[Pixels]) -> "Frames":
        return cls(outputs, [None] * len(outputs), "nvdec")

    def pixels(self, number: int = 0) -> Array:
        """Return an output as RGB (T, 3, H, W). Call this on the thread that will use it."""
        return _usable(self.outputs[number])


def _usable(pixels: Pixels) -> Array:
    return pixels if isinstance(pixels, np.ndarray) else pixels.hand_over()


class Nvdec(Protocol):
    """Executes plans on NVDEC. `nvdec/backend.py` does so here, and describes these functions."""

    def decode_frames(self, plan: NvdecPlan, channels_last: bool = False) -> Sequence[Pixels]: ...
    def stream_frames(self, plan: NvdecPlan) -> Generator[Pixels, None, None]: ...


class Decoder(NamedTuple):
    """Executes plans, on any thread. `choose_decoder` makes one."""

    gpu: int | None
    """The GPU whose NVDEC is used, or None for the CPU."""
    why_not_nvdec: str = ""
    """Why `auto` took the CPU."""
    concurrency_limit: AbstractContextManager[object] = nullcontext()
    """Threads hold this while they decode. A semaphore here limits how many do so at once."""
    takes_packs: bool = True
    """Whether a pack's clips go to NVDEC too. They do not with `auto`, as the CPU is faster."""
    table: CapabilityTable | None = None
    """What the GPU decodes, if another process holds it. This one then never loads the driver."""
    remote: Nvdec | None = None
    """Sends plans to that process."""

    def nvdec_plan(self, plan: DecodePlan) -> NvdecPlan | None:
        """Return None if a plan is not meant for NVDEC. Raise `RefusedError` if it is unfit."""
        if self.gpu is None or (plan.track.is_lossy_copy and not self.takes_packs):
            return None
        return plan_for_nvdec(plan, self.gpu, self.table)

    def _nvdec(self) -> Nvdec:
        if self.remote is not None:
            return self.remote
        from raypipe.decode.nvdec import backend

        return backend

    def decode(self, plan: DecodePlan, channels_last: bool = False) -> Frames:
        """Execute a plan. With `channels_last`, the memory is laid out as (T, H, W, 3)."""
        reason = ""
        try:
            nvdec_plan = self.nvdec_plan(plan)
            if nvdec_plan is not None:
                return Frames.of_nvdec(self._nvdec().decode_frames(nvdec_plan, channels_last))
        except driver.RefusedError as refusal:
            reason = str(refusal)
            warn_of_fallback(reason)
        arrays = [
            _allocate(plan, output.shape, channels_last, BLACK in output.numbers)
            for output in plan.outputs
        ]
        motions = [
            VectorGrids(plan.track, framings, block_pixels) if block_pixels else None
            for _, framings, block_pixels in plan.outputs
        ]
        cpu.decode_frames(plan, arrays, motions)
        return Frames(arrays, motions, "cpu", reason)

    def stream(self, plan: DecodePlan) -> Generator[tuple[int, Callable[[], Array]], None, None]:
        """Execute a plan with one framing, a frame at a time and in display order.

        Yields each frame's position, and a function that gives its RGB (3, H, W), so that a frame
        which the caller skips is not scaled. It ends early at any sign of trouble, and leaves the
        verdict to `decode`. Close it before anything else decodes the track.
        """
        with suppress(driver.RefusedError):
            nvdec_plan = self.nvdec_plan(plan)
            if nvdec_plan is None:
                yield from _stream_on_cpu(plan)
                return
            positions = iter(sorted(plan.targets, key=plan.track.index.ranks.__getitem__))
            with closing(self._nvdec().stream_frames(nvdec_plan)) as batches:
                for batch in batches:
                    count = len(batch if isinstance(batch, np.ndarray) else batch.tensor)
                    for row in range(count):
                        yield next(positions), functools.partial(_frame_of, batch, row)


def _frame_of(batch: Pixels, row: int) -> Array:
    frame: Array = _usable(batch)[row]
    return frame


def _stream_on_cpu(plan: DecodePlan) -> Generator[tuple[int, Callable[[], Array]], None, None]:
    with closing(cpu.stream_frames(plan)) as frames:
        for position, frame in frames:
            framing = plan.targets[position][0].framing
            out = _allocate(plan, (1, 3, *framing.output), channels_last=True)[0]
            yield position, functools.partial(cpu.render, plan.track, frame, framing, out)


def warn_of_fallback(reason: str) -> None:
    _say_once(f"some files go to the CPU decoder: {reason}")


def _allocate(
    plan: DecodePlan, shape: tuple[int, ...], channels_last: bool, black: bool = False
) -> np.ndarray:
    dtype = np.uint8 if plan.track.options.bit_depth == 8 else np.uint16
    make = np.zeros if black else np.empty
    if channels_last:
        return make((shape[0], *shape[2:], 3), dtype).transpose(0, 3, 1, 2)
    return make(shape, dtype)


def check_decoder_name(name: str) -> None:
    if name not in get_args(DecoderChoice):
        hint = suggestion(str(name), get_args(DecoderChoice))
        raise ConfigError(f"unknown decoder {name!r}; {hint}")


def choose_decoder(choice: DecoderChoice, device: str) -> Decoder:
    """Resolve the user's choice on this machine, or raise `GpuError` if it cannot be met.

    Call this on the user's own thread, as torch's current GPU differs from thread to thread.
    """
    decoder = find_decoder(choice, device)
    if choice == "auto" and decoder.gpu is None:
        _say_once(f"decoding on the CPU: {decoder.why_not_nvdec}")
    elif choice == "auto":
        _say_once(f"decoding on NVDEC: GPU {decoder.gpu} has it, and it passed a quick check")
    return decoder


def find_decoder(choice: DecoderChoice, device: str) -> Decoder:
    """Do as `choose_decoder` does, and leave it to the caller to tell the user."""
    cuda = sys.modules.get("torch.cuda")
    is_forked = driver.was_forked_from_cuda() or (cuda and cuda._is_in_bad_fork())
    if is_forked and (device.startswith("cuda") or choice == "nvdec"):
        raise GpuError(f"{_FORKED}; use multiprocessing_context='spawn', or decoder='cpu'")
    check_device(device)
    if choice == "cpu":
        return Decoder(None)

    gpu = int(cuda.current_device()) if cuda and cuda.is_initialized() else 0
    if device.startswith("cuda:"):
        gpu = int(device.removeprefix("cuda:"))
    reason = _FORKED if is_forked else driver.why_unavailable(gpu)
    if not reason:
        # This import loads torch, now rather than within the first clip's deadline.
        from raypipe.decode.nvdec.check import quick_check

        reason = quick_check(gpu) if choice == "auto" else ""
    return decoder_on(gpu, choice, reason)


def check_device(device: str) -> None:
    """Raise `GpuError` for a CUDA device that torch cannot use."""
    if device.startswith("cuda"):
        import torch

        if not torch.cuda.is_available():
            raise GpuError(f"device={device!r}, but torch finds no usable CUDA device")


def decoder_on(gpu: int, choice: DecoderChoice, problem: str) -> Decoder:
    """Return what "auto" or "nvdec" means on a GPU. `problem` says why its NVDEC is of no use."""
    if not problem:
        return Decoder(gpu, takes_packs=choice == "nvdec")
    if choice == "nvdec":
        raise GpuError(f"decoder='nvdec', but {problem}; use decoder='auto' or 'cpu'")
    return Decoder(None, problem)
