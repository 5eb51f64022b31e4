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
    """A file cannot be read. This is both a `DecodeError` and, as in decord, a `RuntimeError`.

    Attributes:
        kind: The kind of failure, such as "missing" or "truncated".
        path: The file.
        cause: What is wrong with it, in words.

    Example:
        ```python
        from raypipe.compat import decord

        try:
            decord.VideoReader("absent.mp4")
        except decord.DECORDError as error:
            assert error.kind == "missing"
        ```
    """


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
    """Reads a video's frames, with the interface of decord's `VideoReader`.

    `len(reader)` is the number of frames that a player shows. Indexing does what `get_batch` does.

    Args:
        uri: A path, a URL, a file's bytes, or a binary file object.
        ctx: `cpu()` to decode on the CPU, or `gpu(n)` to decode on that GPU and keep frames there.
        width: The width to stretch the frames to, or -1 for the video's own.
        height: The height to stretch them to, or -1 for the video's own.
        num_threads: Accepted as in decord. It has no effect, as a reader uses one thread.
        fault_tol: Accepted as in decord. It has no effect, as a damaged frame is always an error.

    Raises:
        DECORDError: The file cannot be read.
        GpuError: `ctx` is a GPU, and NVDEC is absent or has failed.

    Example:
        ```python
        from raypipe.compat import decord

        reader = decord.VideoReader("match.mp4", width=160, height=90)
        assert reader.get_batch([0, 5]).asnumpy().shape == (2, 90, 160, 3)
        ```
    """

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
            reader.VideoReader,
            uri,
            "nvdec" if on_gpu else "cpu",
            device,
            fit="stretch",
            tone_map=False,  # Programs that use decord expect its pixels.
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
        """Return the frames with these numbers. `next` then goes on after the last of them.

        Args:
            indices: A number, a slice or a sequence. Negative numbers count from the end.

        Returns:
            RGB frames as uint8 (T, H, W, 3), or (H, W, 3) for one number, on the device of `ctx`.
            They are an `NDArray`, or a tensor if the bridge is "torch".

        Raises:
            IndexError: The video has no such frame.
            DECORDError: A frame is damaged, or depends on one that is.
        """
        numbers = _numbers(indices, len(self))
        frames = self._reader.get_batch(numbers.ravel())
        if numbers.size:
            self._next = int(numbers.ravel()[-1]) + 1
        return bridge_out(frames if numbers.ndim else frames[0])

    def next(self) -> Any:
        """Return the next frame as uint8 (H, W, 3), or raise `StopIteration` after the last."""
        if self._next >= len(self):
            raise StopIteration
        return self[self._next]

    def seek_accurate(self, pos: int) -> None:
        """Choose the frame that `next` gives.

        Args:
            pos: The frame's number, from 0.

        Raises:
            IndexError: The video has no such frame.
        """
        if not 0 <= pos < len(self):
            raise IndexError(f"frame {pos} is out of bounds for length {len(self)}")
        self._next = int(pos)

    seek = seek_accurate
    """The same as `seek_accurate`."""

    def skip_frames(self, num: int = 1) -> None:
        """Make `next` pass over some frames.

        Args:
            num: How many frames to skip. A negative number skips none.
        """
        self._next += max(0, num)

    def get_avg_fps(self) -> float:
        """Return the frame rate that the file states, or else the frames over the duration."""
        return self._reader.average_fps

    def get_key_indices(self) -> list[int]:
        """Return the numbers of the key frames."""
        return self._reader.key_frames

    @functools.cached_property
    def _edges(self) -> NDArray[np.float64]:
        return np.append(self._reader.timestamps, self._reader.duration)

    def get_frame_timestamp(self, idx: Any) -> NDArray[np.float32]:
        """Return the times at which frames appear and leave the screen.

        Args:
            idx: A number, a slice or a sequence. Negative numbers count from the end.

        Returns:
            Seconds, as a float32 numpy array of shape (T, 2), or (2,) for one number.

        Raises:
            IndexError: The video has no such frame.
        """
        numbers = _numbers(idx, len(self))
        edges = self._edges.astype(np.float32)
        return np.stack([edges[numbers], edges[numbers + 1]], axis=-1)


class AudioReader:
    """Reads a file's audio, with the interface of decord's `AudioReader`.

    It decodes the whole track into memory at once. Sample 0 is at the time of the video's first
    frame. As in decord, `len(reader)` is the number of channels, while an index selects samples.

    Args:
        uri: A path, a URL, a file's bytes, or a binary file object.
        ctx: Accepted as in decord. It has no effect, as audio stays on the CPU.
        sample_rate: The rate to resample to in Hz, or -1 for the file's own.
        mono: Whether to mix the channels into one.

    Attributes:
        sample_rate: The rate of the samples in Hz. It is never -1.

    Raises:
        DECORDError: The file cannot be read, or it has no audio.

    Example:
        ```python
        from raypipe.compat import decord

        reader = decord.AudioReader("match.mp4", sample_rate=16000)
        assert reader[0:8000].shape == (1, 8000)
        ```
    """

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
        """The number of channels and the number of samples."""
        return tuple(self._samples.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, idx: Any) -> Any:
        return self.get_batch(idx)

    def get_batch(self, indices: Any) -> Any:
        """Return the samples with these numbers, from every channel.

        Args:
            indices: A number, a slice or a sequence. Negative numbers count from the end.

        Returns:
            float32 (channels, samples) on the CPU, or (channels,) for one number. It is an
            `NDArray`, or a tensor if the bridge is "torch".

        Raises:
            IndexError: The audio has no such sample.
        """
        numbers = torch.as_tensor(_numbers(indices, self.shape[1]))
        return bridge_out(self._samples[:, numbers].clone())

    def duration(self) -> float:
        """Return the audio's length in seconds."""
        return self.shape[1] / self.sample_rate

    def add_padding(self) -> int:
        """Return 0 and add no padding, as the audio already starts at the video's time 0."""
        return 0


class AVReader:
    """Reads frames together with their audio, with the interface of decord's `AVReader`.

    `len(reader)` is the number of frames. Indexing does what `get_batch` does.

    Args:
        uri: A path, a URL, a file's bytes, or a binary file object.
        ctx: `cpu()` to decode on the CPU, or `gpu(n)` to decode on that GPU and keep frames there.
        sample_rate: The rate to resample the audio to in Hz, or -1 for the file's own.
        mono: Whether to mix the audio's channels into one.
        width: The width to stretch the frames to, or -1 for the video's own.
        height: The height to stretch them to, or -1 for the video's own.
        num_threads: Accepted as in decord. It has no effect, as a reader uses one thread.
        fault_tol: Accepted as in decord. It has no effect, as a damaged frame is always an error.

    Raises:
        DECORDError: The file cannot be read, or it lacks audio or video.
        GpuError: `ctx` is a GPU, and NVDEC is absent or has failed.

    Example:
        ```python
        from raypipe.compat import decord

        audio, video = decord.AVReader("match.mp4", sample_rate=16000)[0:4]
        assert len(audio) == video.shape[0] == 4
        ```
    """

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
        """Return these frames, and the audio that plays while each is on screen.

        Args:
            indices: A number, a slice or a sequence. Negative numbers count from the end.

        Returns:
            A pair of audio and video. The audio is a list with float32 (channels, samples) on the
            CPU for each frame. The video is uint8 (T, H, W, 3) on the device of `ctx`. For one
            number, they are one array of audio and one (H, W, 3) frame.

        Raises:
            IndexError: The video has no such frame.
            DECORDError: A frame is damaged, or depends on one that is.
        """
        numbers = _numbers(indices, len(self))
        sounds = [self._sound_of(int(number)) for number in numbers.ravel()]
        return sounds if numbers.ndim else sounds[0], self._video.get_batch(numbers)

    def _sound_of(self, number: int) -> Any:
        edges = self._video._edges[number : number + 2] * self._audio.sample_rate
        return self._audio[slice(*(math.ceil(edge - 1e-6) for edge in edges))]
