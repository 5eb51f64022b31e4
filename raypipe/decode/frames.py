"""Frame numbers in, pictures out, from whichever decoder can take the file."""

import functools
import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch

from raypipe import limits
from raypipe.config.base import DecoderChoice, Fit, Size, suggestion
from raypipe.decode import cpu
from raypipe.decode.geometry import Framing, output_shape
from raypipe.decode.nvdec import backend, driver
from raypipe.decode.track import VideoTrack
from raypipe.errors import ConfigError, GpuError

logger = logging.getLogger("raypipe")


class Frames(NamedTuple):
    pixels: torch.Tensor
    """uint8 (T, 3, H, W), RGB, owned by the caller."""
    decoder: Literal["cpu", "nvdec"]
    fallback_reason: str
    """Why NVDEC was in use and yet did not take this file, or ""."""


class FrameDecoder:
    """A choice of decoder and of the device on which tensors land. Picklable."""

    def __init__(self, decoder: DecoderChoice, device: str | torch.device) -> None:
        if decoder not in get_args(DecoderChoice):
            hint = suggestion(str(decoder), get_args(DecoderChoice))
            raise ConfigError(f"unknown decoder {decoder!r}; {hint}")
        self._choice, self.device = decoder, torch.device(device)

    @property
    def _gpu(self) -> int:
        if self.device.type == "cuda" and self.device.index is not None:
            return self.device.index
        return torch.cuda.current_device() if torch.cuda.is_initialized() else 0

    def uses_nvdec(self) -> bool:
        """Raises `GpuError` if the choice of decoder or device cannot be met on this machine."""
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise GpuError(f"device={str(self.device)!r}, but torch finds no usable CUDA device")
        if self._choice == "cpu":
            return False
        reason = driver.why_unavailable(self._gpu)
        if reason and self._choice == "nvdec":
            raise GpuError(f"decoder='nvdec', but {reason}; use decoder='auto' or 'cpu'")
        if self._choice == "auto":
            _say_once(f"decoding on the CPU: {reason}" if reason else "decoding on NVDEC")
        return not reason

    def __call__(
        self,
        track: VideoTrack,
        indices: Sequence[int],
        size: Size,
        fit: Fit,
        channels_last: bool = False,
    ) -> Frames:
        """The frames with these numbers. The number -1 gives a black picture.

        With `channels_last`, the result's memory is laid out as (T, H, W, 3).
        """
        framing = Framing(output_shape(size, track.native_shape), fit, track.orientation)
        height, width = framing.output
        stored = track.stored_shape
        limits.check_picture(track.name, *framing.scaled_shape(stored, track.pixel_aspect(stored)))
        slots: dict[int, list[int]] = {}
        for row, number in enumerate(indices):
            if number >= 0:
                slots.setdefault(int(track.index.positions[number]), []).append(row)

        def allocate(device: torch.device) -> torch.Tensor:
            make = torch.zeros if -1 in indices else torch.empty
            shape = (height, width, 3) if channels_last else (3, height, width)
            out = make((len(indices), *shape), dtype=torch.uint8, device=device)
            return out.permute(0, 3, 1, 2) if channels_last else out

        reason = ""
        if self.uses_nvdec():
            try:
                pixels = backend.decode_frames(track, slots, framing, allocate, self._gpu)
                return Frames(pixels.to(self.device), "nvdec", "")
            except driver.RefusedError as refusal:
                reason = str(refusal)
                _say_once(f"some files go to the CPU decoder: {reason}")
        pixels = allocate(torch.device("cpu"))
        cpu.decode_frames(track, slots, framing, pixels.numpy())
        return Frames(pixels.to(self.device), "cpu", reason)


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("raypipe: %s", message)
