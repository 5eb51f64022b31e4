"""Frame numbers in, pictures out, from whichever decoder can take the file."""

import functools
import logging
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import av
import numpy as np

from raypipe import limits
from raypipe.arrays import Array
from raypipe.config.base import DecoderChoice, suggestion
from raypipe.decode import cpu
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing
from raypipe.decode.nvdec import driver
from raypipe.errors import ConfigError, GpuError

if TYPE_CHECKING:
    import torch

logger = logging.getLogger("raypipe")
_FORKED = "CUDA cannot be used in a process that was forked from one that had started it"


class Frames(NamedTuple):
    pixels: Array
    """uint8 (T, 3, H, W), RGB, owned by the caller."""
    decoder: Literal["cpu", "nvdec"]
    fallback_reason: str
    """Why NVDEC was in use and yet did not take this file, or ""."""


class FrameDecoder:
    """A choice of decoder and of the device on which tensors land. Picklable."""

    def __init__(self, decoder: DecoderChoice, device: "str | torch.device") -> None:
        if decoder not in get_args(DecoderChoice):
            hint = suggestion(str(decoder), get_args(DecoderChoice))
            raise ConfigError(f"unknown decoder {decoder!r}; {hint}")
        self._choice, self.device = decoder, str(device)
        self.why_not_nvdec = ""
        """Why `auto` took the CPU, once `uses_nvdec` has said so."""

    @property
    def _gpu(self) -> int:
        if self.device.startswith("cuda:"):
            return int(self.device.removeprefix("cuda:"))
        cuda = sys.modules.get("torch.cuda")
        return int(cuda.current_device()) if cuda and cuda.is_initialized() else 0

    def uses_nvdec(self) -> bool:
        """Raises `GpuError` if the choice of decoder or device cannot be met on this machine."""
        lands_on_cuda = self.device.startswith("cuda")
        cuda = sys.modules.get("torch.cuda")
        is_forked = driver.was_forked_from_cuda() or (cuda and cuda._is_in_bad_fork())
        if is_forked and (lands_on_cuda or self._choice == "nvdec"):
            raise GpuError(f"{_FORKED}; use multiprocessing_context='spawn', or decoder='cpu'")
        if lands_on_cuda:
            import torch

            if not torch.cuda.is_available():
                raise GpuError(f"device={self.device!r}, but torch finds no usable CUDA device")
        if self._choice == "cpu":
            return False
        reason = _FORKED if is_forked else driver.why_unavailable(self._gpu)
        if reason and self._choice == "nvdec":
            raise GpuError(f"decoder='nvdec', but {reason}; use decoder='auto' or 'cpu'")
        if not reason:  # it loads torch, which no clip's deadline should cover
            import_module("raypipe.decode.nvdec.backend")
        if self._choice == "auto":
            if not reason:
                from raypipe.decode.nvdec.check import quick_check

                reason = quick_check(self._gpu)
            passed = f"decoding on NVDEC: GPU {self._gpu} has it, and it passed a quick check"
            _say_once(f"decoding on the CPU: {reason}" if reason else passed)
        self.why_not_nvdec = reason
        return not reason

    def __call__(
        self,
        track: VideoTrack,
        indices: Sequence[int],
        framings: Sequence[Framing],
        channels_last: bool = False,
        inspect: cpu.Inspector | None = None,
    ) -> Frames:
        """The frames with these numbers, each under its own framing, on the decoder's device.

        The number -1 gives a black picture. All framings have one output size. With
        `channels_last`, the result's memory is laid out as (T, H, W, 3).
        """
        height, width = framings[0].output
        stored = track.stored_shape
        scaled = framings[0].scaled_shape(stored, track.pixel_aspect(stored))
        limits.check_picture(track.name, *scaled)
        slots: dict[int, list[int]] = {}
        for row, number in enumerate(indices):
            if number >= 0:
                slots.setdefault(int(track.index.positions[number]), []).append(row)

        shape = (len(indices), *((height, width, 3) if channels_last else (3, height, width)))
        axes = (0, 3, 1, 2) if channels_last else (0, 1, 2, 3)

        reason = ""
        if self.uses_nvdec():
            import torch

            from raypipe.decode.nvdec import backend

            def allocate(device: torch.device) -> torch.Tensor:
                make = torch.zeros if -1 in indices else torch.empty
                return make(shape, dtype=torch.uint8, device=device).permute(axes)

            try:
                if inspect:
                    raise driver.RefusedError("motion vectors come from libavcodec")
                made = backend.decode_frames(track, slots, framings, allocate, self._gpu)
                return Frames(made, "nvdec", "")
            except driver.RefusedError as refusal:
                reason = str(refusal)
                _say_once(f"some files go to the CPU decoder: {reason}")
        pixels = (np.zeros if -1 in indices else np.empty)(shape, np.uint8).transpose(axes)
        if slots:
            cpu.decode_frames(track, slots, framings, pixels, inspect)
        return Frames(pixels, "cpu", reason)

    def stream(
        self, track: VideoTrack, numbers: Sequence[int], framing: Framing, on_nvdec: bool
    ) -> Generator[tuple[int, Callable[[], Array]], None, None]:
        """(number, a function that gives its uint8 (H, W, 3)) for rising frame numbers.

        It ends early at any sign of trouble, and leaves the verdict to a plain call. Close it
        before anything else decodes the track.
        """
        wanted = dict(zip(track.index.positions[numbers].tolist(), numbers, strict=True))

        def render(frame: av.VideoFrame) -> Array:
            out = np.empty((*framing.output, 3), np.uint8)
            cpu.render(track, frame, framing, out.transpose(2, 0, 1))
            return out

        if not on_nvdec:
            with closing(cpu.stream_pictures(track, wanted)) as frames:
                for position, frame in frames:
                    yield wanted[position], functools.partial(render, frame)
            return
        from raypipe.decode.nvdec import backend

        pictures = backend.stream_pictures(track, wanted, framing, self._gpu)
        with closing(pictures), suppress(driver.RefusedError):
            for position, rgb in pictures:
                yield wanted[position], rgb.permute(1, 2, 0).contiguous


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("raypipe: %s", message)
