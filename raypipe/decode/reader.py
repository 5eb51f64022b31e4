"""`VideoReader`: random access to the frames of one video."""

import math
import operator
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self, SupportsFloat, SupportsIndex, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from raypipe.arrays import as_tensor, stack
from raypipe.config.base import DecoderChoice, Fit, parse_size
from raypipe.decode.cursor import Cursor
from raypipe.decode.decoder import Decoder, check_decoder_name, choose_decoder
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import SourceLike
from raypipe.decode.demux.timeline import Timeline
from raypipe.decode.geometry import Framing, output_shape
from raypipe.decode.plan import OutputArray, plan_decode
from raypipe.errors import ConfigError, DecodeError, OutOfRangeError, cuda_errors_as_gpu_errors

_PLANNED_FRAMES = 512


class Frame(NamedTuple):
    pixels: torch.Tensor
    """uint8 (H, W, 3)."""
    number: int
    seconds: float
    """When it appears."""


class VideoReader:
    """The frames that a player shows, by number or by time.

    Frames are uint8 RGB tensors of shape ([T,] H, W, 3) on `device`, and belong to the caller.

    Args:
        source: A path, a URL, a file's bytes or a file object.
        decoder: "nvdec", "cpu", or "auto" for NVDEC where it works.
        device: Where the frames go. A CUDA device also chooses the GPU that decodes.
        size: N to scale the short side and crop the centre, (height, width), or None for native.
        fit: "crop" keeps the aspect, and "stretch" keeps the whole frame.
        video_stream: Which video stream to read, from 0. The default is FFmpeg's choice.
        keep_truncated: Whether to read what there is of a file that stops early.

    Raises:
        DecodeError: The file cannot be read. Asking for a damaged frame raises it too.
    """

    def __init__(
        self,
        source: SourceLike,
        decoder: DecoderChoice = "auto",
        device: str | torch.device = "cpu",
        size: int | tuple[int, int] | str | None = None,
        *,
        fit: Fit = "crop",
        video_stream: int | None = None,
        keep_truncated: bool = False,
    ) -> None:
        try:
            self._size = parse_size(size)
        except ValueError as error:
            raise ConfigError(f"size {error}") from None
        if fit not in get_args(Fit):
            raise ConfigError(f"fit should be 'crop' or 'stretch', not {fit!r}")
        check_decoder_name(decoder)
        self._choice, self._device = decoder, str(torch.device(device))
        self.decoder = "cpu" if choose_decoder(decoder, self._device).gpu is None else "nvdec"
        """Which decoder made the latest frames: "nvdec" or "cpu"."""
        self.fallback_reason = ""
        """Why NVDEC did not make them, though it is in use."""
        self._lock = threading.Lock()  # a codec context crashes if two threads enter it
        self._closed = False
        self._media = MediaFile(
            source, audio=False, video_stream=video_stream, keep_truncated=keep_truncated
        )
        try:
            self._track = self._media.require_video()
            self._timeline = self._track.index.timeline
            self.height, self.width = shape = output_shape(self._size, self._track.native_shape)
            self._framing = Framing(shape, fit, self._track.orientation)
            self._cursor = Cursor(self._track, self._framing)
            self.get_batch([])  # This settles `decoder` for a file that NVDEC cannot take.
        except DecodeError:
            self._media.close()
            raise

    def __len__(self) -> int:
        return len(self._timeline)

    @property
    def timestamps(self) -> NDArray[np.float64]:
        """Seconds at which each frame appears, from 0. Shape (frames,), read-only."""
        return self._timeline.timestamps

    @property
    def duration(self) -> float:
        """Seconds until the last frame leaves the screen."""
        return self._timeline.duration

    @property
    def average_fps(self) -> float:
        """The frame rate that the file states, or else the frames divided by the duration."""
        return float(self._track.stated_fps or len(self) / self.duration)

    @property
    def key_frames(self) -> list[int]:
        """The numbers of the frames at which decoding can start."""
        return [int(number) for number in self._track.index.key_frames]

    @property
    def truncated(self) -> bool:
        """Whether the file stops early. Only ever true with `keep_truncated`."""
        return self._media.truncated

    def __getitem__(self, key: SupportsIndex | slice) -> torch.Tensor:
        if isinstance(key, slice):
            return self.get_batch(range(len(self))[key])
        return self.get_batch([key])[0]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[number] for number in range(len(self)))

    def at_rate(self, fps: float, start: float = 0.0, end: float | None = None) -> Iterator[Frame]:
        """Yield the frames on screen at start + i / fps seconds until `end`, in flat memory."""
        if not 0 < fps < math.inf:
            raise ConfigError(f"fps should be above 0, not {fps!r}")
        stop = self.duration if end is None else min(end, self.duration)
        if not 0 <= start < stop:
            cause = f"{start:g} to {stop:g} s was asked for, and it lasts {self.duration:g} s"
            raise OutOfRangeError.of(self._media.name, cause)
        given = [float(start)] if end is None else [float(start), float(end)]
        timeline = replace(self._timeline.allowing_for(given), duration=float(stop))
        return self._frames_at_rate(timeline, fps, float(start))

    def _frames_at_rate(self, timeline: Timeline, fps: float, start: float) -> Iterator[Frame]:
        count = timeline.count_at_rate(fps, start)
        for first in range(0, count, _PLANNED_FRAMES):
            steps = np.arange(first, min(first + _PLANNED_FRAMES, count))
            shown = timeline.indices_at(start + steps / fps)
            numbers, repeats = np.unique(shown, return_counts=True)
            for at, number in enumerate(ahead := numbers.tolist()):
                pixels = self._read([number], ahead[at:])[0]
                seconds = float(self.timestamps[number])
                for left in reversed(range(repeats[at])):
                    yield Frame(pixels.clone() if left else pixels, number, seconds)

    @cuda_errors_as_gpu_errors()
    def _read(self, numbers: list[int], ahead: list[int] | None = None) -> torch.Tensor:
        with self._lock:
            if self._closed:
                raise ValueError("the VideoReader is closed")
            decoder = choose_decoder(self._choice, self._device)
            in_order = decoder if self.decoder == "nvdec" else Decoder(None)
            if numbers and (found := self._cursor.read_on(in_order, numbers, ahead)):
                pixels = stack([as_tensor(frame).permute(1, 2, 0) for frame in found])
            else:
                plan = plan_decode(self._track, OutputArray.of(numbers, self._framing))
                frames = decoder.decode(plan, channels_last=True)
                self.decoder, self.fallback_reason = frames.decoder, frames.fallback_reason
                pixels = as_tensor(frames.pixels()).permute(0, 2, 3, 1)
        return as_tensor(pixels).contiguous().to(self._device)

    def get_batch(self, indices: Iterable[SupportsIndex]) -> torch.Tensor:
        """Return frames by number, in any order and with repeats. -1 is the last frame."""
        numbers = [operator.index(index) for index in indices]
        for number in numbers:
            if not -len(self) <= number < len(self):
                cause = f"frame {number} was asked for, and it has {len(self)}"
                raise OutOfRangeError.of(self._media.name, cause)
        return self._read([number % len(self) for number in numbers])

    def frames_at(self, seconds: Iterable[SupportsFloat] | float) -> torch.Tensor:
        """Return the frames on screen at these times. A single time gives a single frame."""
        if not isinstance(seconds, Iterable) or getattr(seconds, "ndim", 1) == 0:
            return self.frames_at([float(seconds)])[0]  # type: ignore[arg-type]
        times = [float(each) for each in seconds]
        for time in times:
            if not 0 <= time < self.duration:
                cause = f"time {time:g} s was asked for, and it lasts {self.duration:g} s"
                raise OutOfRangeError.of(self._media.name, cause)
        return self.get_batch(self._timeline.allowing_for(times).indices_at(times))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._cursor.close()
            self._media.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_cursor"):
            self.close()
