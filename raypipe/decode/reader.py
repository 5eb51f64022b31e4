"""`VideoReader`: random access to the frames of one video."""

import math
import operator
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, Self, SupportsFloat, SupportsIndex, get_args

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
from raypipe.decode.demux.video_track import DecoderOptions
from raypipe.decode.geometry import Framing, output_shape
from raypipe.decode.plan import OutputArray, plan_decode
from raypipe.errors import (
    ConfigError,
    DecodeError,
    OutOfRangeError,
    cuda_errors_as_gpu_errors,
    warn,
)

_PLANNED_FRAMES = 512
_warned_topics: set[str] = set()  # A program may open a reader for every sample.


class Frame(NamedTuple):
    """One frame with its number and its time, as `VideoReader.at_rate` yields it.

    Attributes:
        pixels: The RGB image, as uint8 (H, W, 3) on the reader's device.
        number: The frame's number in the video, from 0.
        seconds: The time at which the frame appears. It may be earlier than the time that was
            asked for, as a frame stays on screen until the next one.

    Example:
        ```python
        from raypipe import VideoReader

        with VideoReader("match.mp4") as reader:
            for frame in reader.at_rate(1):
                print(frame.number, frame.seconds, frame.pixels.shape)
        ```
    """

    pixels: torch.Tensor
    number: int
    seconds: float


class VideoReader:
    """Reads the frames of one video, by number or by time. It needs no Ray.

    Frame `i` is the `i`-th frame that a player shows, and time 0 is when the first one appears.
    `len(reader)` is the number of frames. `reader[i]` gives one RGB frame as uint8 (H, W, 3),
    `reader[a:b]` gives uint8 (T, H, W, 3), and iterating gives every frame in order. The tensors
    are on `device`, and later calls never overwrite them.

    Opening a reader reads the whole file once to index it. Threads may share a reader, and then
    take turns. It cannot be pickled, so open it in the process that uses it.

    Args:
        source: A path, a URL, a file's bytes, or a binary file object.
        decoder: "nvdec", "cpu", or "auto" to use NVDEC where it works. A file that NVDEC cannot
            decode goes to the CPU with any of them.
        device: The torch device for the frames. A CUDA device also chooses the GPU that decodes.
        size: The frames' size: N for a square, (height, width), the same as text such as
            "224x320", or None for the size at which a player shows the video.
        fit: How a frame gets to `size`. "crop" scales it to cover that size and crops the centre.
            "stretch" keeps the whole frame and distorts it.
        video_stream: Which video stream to read, from 0. The default is FFmpeg's choice.
        keep_truncated: Whether to read what there is of a file that stops early, instead of
            raising an error.
        tone_map: Whether to convert HDR video, and BT.2020 colours, to look as ordinary video does.
        bit_depth: 8, or 16 for uint16 frames wherever this page says uint8. Grey video, such as a
            depth map, then keeps its codes.

    Attributes:
        height: The height of the frames that the reader gives.
        width: Their width.
        decoder: Which decoder made the latest frames, "nvdec" or "cpu".
        fallback_reason: Why NVDEC left the latest frames to the CPU. It is empty if NVDEC made
            them, or is not in use at all.

    Raises:
        DecodeError: The file cannot be read. Its `kind` says why.
        ConfigError: `decoder`, `size`, `fit` or `bit_depth` is invalid.
        GpuError: NVDEC or a CUDA device was asked for and is absent, or the GPU has failed.
        StorageError: The server that holds the file still fails after retries.

    Example:
        ```python
        from raypipe import VideoReader

        with VideoReader("match.mp4", size=224) as reader:
            print(len(reader), reader.duration)
            assert reader[0].shape == (224, 224, 3)
            assert reader.get_batch([9, 2, 2]).shape == (3, 224, 224, 3)
            assert reader.frames_at([0.5, 1.5]).shape == (2, 224, 224, 3)
        ```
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
        tone_map: bool = True,
        bit_depth: Literal[8, 16] = 8,
    ) -> None:
        try:
            self._size = parse_size(size)
        except ValueError as error:
            raise ConfigError(f"size {error}") from None
        if fit not in get_args(Fit):
            raise ConfigError(f"fit should be 'crop' or 'stretch', not {fit!r}")
        if bit_depth not in (8, 16):
            raise ConfigError(f"bit_depth should be 8 or 16, not {bit_depth!r}")
        check_decoder_name(decoder)
        self._choice, self._device = decoder, str(torch.device(device))
        self.decoder = "cpu" if choose_decoder(decoder, self._device).gpu is None else "nvdec"
        self.fallback_reason = ""
        self._lock = threading.Lock()  # a codec context crashes if two threads enter it
        self._closed = False
        self._media = MediaFile(
            source,
            audio=False,
            video_stream=video_stream,
            keep_truncated=keep_truncated,
            options=DecoderOptions(tone_map=tone_map, bit_depth=bit_depth),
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
        for topic, message in self._track.warnings.items():
            if topic not in _warned_topics:
                _warned_topics.add(topic)
                warn(message)

    def __len__(self) -> int:
        return len(self._timeline)

    @property
    def timestamps(self) -> NDArray[np.float64]:
        """The time at which each frame appears, in seconds, as read-only float64 (frames,)."""
        return self._timeline.timestamps

    @property
    def duration(self) -> float:
        """The time at which the last frame leaves the screen, in seconds."""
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
        """Whether the file stops early. This can be true only with `keep_truncated`."""
        return self._media.truncated

    def __getitem__(self, key: SupportsIndex | slice) -> torch.Tensor:
        if isinstance(key, slice):
            return self.get_batch(range(len(self))[key])
        return self.get_batch([key])[0]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[number] for number in range(len(self)))

    def at_rate(self, fps: float, start: float = 0.0, end: float | None = None) -> Iterator[Frame]:
        """Iterate over the frames that are on screen at `start + i / fps` seconds.

        Frames are decoded as you take them, so this suits videos of any length. At a rate above
        the video's own, frames repeat.

        Args:
            fps: How many frames to give for each second.
            start: The time of the first frame, in seconds.
            end: The time before which to stop. The default, and the most, is the video's duration.

        Yields:
            A `Frame` for each time. Its `pixels` are uint8 (H, W, 3) on the reader's device.

        Raises:
            ConfigError: `fps` is not a finite number above 0.
            OutOfRangeError: `start` is negative, or is not before `end` and the video's end.
            DecodeError: The iteration has reached a damaged frame.
        """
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
        """Return the frames with these numbers.

        One call decodes each frame at most once, so it costs less than a call for each frame.

        Args:
            indices: Frame numbers, in any order and with any repeats. -1 is the last frame.

        Returns:
            RGB frames as uint8 (T, H, W, 3) on the reader's device, in the order of `indices`.

        Raises:
            OutOfRangeError: The video has no such frame. This is also an `IndexError`.
            DecodeError: A frame is damaged, or depends on one that is.
            ValueError: The reader is closed.
        """
        numbers = [operator.index(index) for index in indices]
        for number in numbers:
            if not -len(self) <= number < len(self):
                cause = f"frame {number} was asked for, and it has {len(self)}"
                raise OutOfRangeError.of(self._media.name, cause)
        return self._read([number % len(self) for number in numbers])

    def frames_at(self, seconds: Iterable[SupportsFloat] | float) -> torch.Tensor:
        """Return the frames that are on screen at these times.

        Args:
            seconds: One time, or several in any order. 0 is when the first frame appears.

        Returns:
            RGB frames as uint8 (T, H, W, 3) on the reader's device, or (H, W, 3) for one time.

        Raises:
            OutOfRangeError: A time is negative, or is not less than `duration`.
            DecodeError: A frame is damaged, or depends on one that is.
            ValueError: The reader is closed.
        """
        if not isinstance(seconds, Iterable) or getattr(seconds, "ndim", 1) == 0:
            return self.frames_at([float(seconds)])[0]  # type: ignore[arg-type]
        times = [float(each) for each in seconds]
        for time in times:
            if not 0 <= time < self.duration:
                cause = f"time {time:g} s was asked for, and it lasts {self.duration:g} s"
                raise OutOfRangeError.of(self._media.name, cause)
        return self.get_batch(self._timeline.allowing_for(times).indices_at(times))

    def close(self) -> None:
        """Release the file and the decoder. Leaving a `with` block does this too."""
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
