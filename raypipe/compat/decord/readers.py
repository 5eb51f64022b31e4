"""decord's three readers. Where decord would give a wrong frame or pass damage, these do not."""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raypipe.compat.decord.bridge import bridge_out
from raypipe.compat.decord.ndarray import Context, cpu
from raypipe.decode import reader
from raypipe.decode.demux.audio_track import Channel
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import SourceLike
from raypipe.errors import DecodeError

_CPU = cpu()


class DECORDError(DecodeError, RuntimeError):
    """A `DecodeError` that programs written for decord catch as they did."""


@contextmanager
def _as_decord_errors() -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        raise error if isinstance(error, IndexError) else DECORDError(*error.args) from None


def _numbers(indices: Any, length: int) -> NDArray[np.int64]:
    """From a number, a slice or a sequence. Negative numbers count from the end."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length))
    is_lazy = isinstance(indices, Iterable) and not hasattr(indices, "__len__")
    numbers = np.array(list(indices) if is_lazy else np.asarray(indices), np.int64)
    if (outside := numbers[(numbers < -length) | (numbers >= length)]).size:
        raise IndexError(f"indices {outside.tolist()} are out of bounds for length {length}")
    return numbers % length


class VideoReader:
    """`num_threads` and `fault_tol` are accepted, and have no effect."""

    @_as_decord_errors()
    def __init__(
        self,
        uri: SourceLike,
        ctx: Context = _CPU,
        width: int = -1,
        height: int = -1,
        num_threads: int = 0,
        fault_tol: float = -1,
    ) -> None:
        on_gpu = ctx.kind == "gpu"
        device = f"cuda:{ctx.device_id}" if on_gpu and torch.cuda.is_available() else "cpu"
        open_at = functools.partial(
            reader.VideoReader, uri, "nvdec" if on_gpu else "cpu", device, fit="stretch"
        )
        self._reader = open_at(size=(height, width) if min(height, width) > 0 else None)
        if min(height, width) <= 0 < max(height, width):  # the other side stays as it is
            with self._reader as native:
                height = height if height > 0 else native.height
                width = width if width > 0 else native.width
            self._reader = open_at(size=(height, width))
        self._next = 0

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, idx: Any) -> Any:
        return self.get_batch(idx)

    @_as_decord_errors()
    def get_batch(self, indices: Any) -> Any:
        """uint8 (T, H, W, 3), or (H, W, 3) for a single number."""
        numbers = _numbers(indices, len(self))
        frames = self._reader.get_batch(numbers.ravel())
        if numbers.size:
            self._next = int(numbers.ravel()[-1]) + 1
        return bridge_out(frames if numbers.ndim else frames[0])

    def next(self) -> Any:
        if self._next >= len(self):
            raise StopIteration
        return self[self._next]

    def seek_accurate(self, pos: int) -> None:
        if not 0 <= pos < len(self):
            raise IndexError(f"frame {pos} is out of bounds for length {len(self)}")
        self._next = int(pos)

    seek = seek_accurate

    def skip_frames(self, num: int = 1) -> None:
        self._next += max(0, num)

    def get_avg_fps(self) -> float:
        return self._reader.average_fps

    def get_key_indices(self) -> list[int]:
        return self._reader.key_frames

    @functools.cached_property
    def _edges(self) -> NDArray[np.float64]:
        return np.append(self._reader.timestamps, self._reader.duration)

    def get_frame_timestamp(self, idx: Any) -> NDArray[np.float32]:
        """When each frame appears and leaves, in seconds: ([T,] 2)."""
        numbers = _numbers(idx, len(self))
        edges = self._edges.astype(np.float32)
        return np.stack([edges[numbers], edges[numbers + 1]], axis=-1)


class AudioReader:
    """The whole audio as float32 (channels, samples), on the video's clock and on the CPU."""

    @_as_decord_errors()
    def __init__(
        self, uri: SourceLike, ctx: Context = _CPU, sample_rate: int = -1, mono: bool = True
    ) -> None:
        with MediaFile(uri, audio=True) as media:
            if (track := media.audio) is None:
                raise DecodeError("unsupported", media.name, "it has no audio")
            self.sample_rate = rate = sample_rate if sample_rate > 0 else track.sample_rate_hz
            count = max(1, round((track.end_seconds - media.origin_seconds) * rate))
            numbers = [None] if mono else list(range(track.channels))
            forms = [Channel(sample_rate_hz=rate, number=number) for number in numbers]
            channels = [track.read(media.origin_seconds, count, form) for form in forms]
        self._samples = torch.from_numpy(np.stack(channels))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._samples.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, idx: Any) -> Any:
        return self.get_batch(idx)

    def get_batch(self, indices: Any) -> Any:
        numbers = torch.as_tensor(_numbers(indices, self.shape[1]))
        return bridge_out(self._samples[:, numbers].clone())

    def duration(self) -> float:
        return self.shape[1] / self.sample_rate

    def add_padding(self) -> int:
        """The audio already starts at time 0."""
        return 0


class AVReader:
    """Gives (audio, video). The audio is each frame's own (channels, samples)."""

    def __init__(
        self,
        uri: SourceLike,
        ctx: Context = _CPU,
        sample_rate: int = 44100,
        mono: bool = True,
        width: int = -1,
        height: int = -1,
        num_threads: int = 0,
        fault_tol: float = -1,
    ) -> None:
        if hasattr(uri, "read") and not getattr(uri, "seekable", bool)():
            uri = uri.read()  # it is read twice
        self._audio = AudioReader(uri, ctx, sample_rate, mono)
        self._video = VideoReader(uri, ctx, width, height)

    def __len__(self) -> int:
        return len(self._video)

    def __getitem__(self, idx: Any) -> tuple[Any, Any]:
        return self.get_batch(idx)

    def get_batch(self, indices: Any) -> tuple[Any, Any]:
        numbers = _numbers(indices, len(self))
        sounds = [self._sound_of(int(number)) for number in numbers.ravel()]
        return sounds if numbers.ndim else sounds[0], self._video.get_batch(numbers)

    def _sound_of(self, number: int) -> Any:
        edges = self._video._edges[number : number + 2] * self._audio.sample_rate
        return self._audio[slice(*(math.ceil(edge - 1e-6) for edge in edges))]
