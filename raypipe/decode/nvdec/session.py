"""Hardware decoders, kept for the life of the process: creating one costs more than a clip."""

import atexit
import ctypes
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import dlpack

from raypipe.decode.geometry import Shape
from raypipe.decode.nvdec import driver

_MAX_IDLE_SESSIONS = 6  # and one more for each further thread that decodes
_USUAL_MAX_SIDE = 1920  # GPU memory grows with this; it admits 1080p, landscape or portrait


class SurfaceFormat(NamedTuple):
    """What one decoder is bound to. `codec` and `chroma` are the wheel's names."""

    gpu: int
    codec: str
    chroma: str
    bit_depth: int


class Picture(NamedTuple):
    data: bytes
    rank: int
    wanted: bool


def _padded(shape: Shape) -> Shape:
    return Shape(-(-shape.height // 64) * 64, -(-shape.width // 64) * 64)


def _new_stream(gpu: int) -> Any:
    """A torch stream, or None if torch has no CUDA and frames must land on the host."""
    return torch.cuda.Stream(gpu) if torch.cuda.is_available() else None


class Session:
    """One hardware decoder, with the CUDA stream on which its frames may be read."""

    def __init__(self, surface: SurfaceFormat, shape: Shape) -> None:
        self.surface, self.shape = surface, shape
        caps, padded = driver.capabilities(*surface), _padded(shape)
        self._limit = Shape(
            min(max(padded.height, _USUAL_MAX_SIDE), caps.max_height),
            min(max(padded.width, _USUAL_MAX_SIDE), caps.max_width),
        )
        if self._limit.height * self._limit.width > 256 * caps.max_macroblocks:
            self._limit = shape
        self.stream = _new_stream(surface.gpu)
        self._nvc = driver.wheel()
        self._decoder = driver.call(
            self._nvc.CreateDecoder,
            gpuid=surface.gpu,
            codec=getattr(self._nvc.cudaVideoCodec, surface.codec),
            cudacontext=0,  # the primary context, which is torch's too
            cudastream=self.stream.cuda_stream if self.stream else 0,
            usedevicememory=self.stream is not None,
            maxwidth=self._limit.width,
            maxheight=self._limit.height,
        )
        # The wheel remembers discarded pictures by timestamp, even across files, so none recurs.
        self._next_timestamp = 1

    def can_resize_to(self, shape: Shape) -> bool:
        # Between sizes that pad alike the wheel skips the reconfiguration, and crops wrongly.
        fits = shape.height <= self._limit.height and shape.width <= self._limit.width
        return fits and _padded(shape) != _padded(self.shape)

    def resize(self, shape: Shape) -> None:
        driver.call(self._decoder.setReconfigParams, shape.width, shape.height)
        self.shape = shape

    def decode(self, run: Iterable[Picture], rank_count: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields (rank, surface) for the wanted pictures, then leaves the decoder flushed.

        A surface is uint8 or uint16 (rows, width) and is **borrowed**: copy it, on `stream`,
        before taking the next.
        """
        # Timestamps rise in display order, so a parser that sorts them changes nothing.
        base = self._next_timestamp
        self._next_timestamp += rank_count
        for picture in run:
            packet = self._nvc.PacketData()
            packet.bsl_data = ctypes.cast(ctypes.c_char_p(picture.data), ctypes.c_void_p).value
            packet.bsl, packet.pts = len(picture.data), base + picture.rank
            packet.discardable = not picture.wanted
            yield from self._feed(packet, base)
        yield from self._feed(self._nvc.PacketData(), base)  # an empty packet flushes

    def flush(self) -> None:
        """Abandon a run."""
        driver.call(self._decoder.Decode, self._nvc.PacketData())

    def _feed(self, packet: Any, base: int) -> Iterator[tuple[int, torch.Tensor]]:
        for frame in driver.call(self._decoder.Decode, packet):
            yield frame.timestamp - base, dlpack.from_dlpack(frame)


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # collecting a forgotten reader gives its decoder back
        self.idle: list[Session] = []  # least recently used first
        self._inherited: list[Session] = []
        self._in_use = self.most_in_use = 0

    def take(self, surface: SurfaceFormat, shape: Shape) -> Session | None:
        with self.lock:
            self._in_use += 1
            self.most_in_use = max(self.most_in_use, self._in_use)
            alike = [each for each in reversed(self.idle) if each.surface == surface]
            usable = [each for each in alike if each.shape == shape]
            usable += [each for each in alike if each.can_resize_to(shape)]
            if usable:
                self.idle.remove(usable[0])
            return usable[0] if usable else None

    def give_back(self, session: Session | None) -> None:
        with self.lock:
            self._in_use -= 1
            self.idle += [session] if session else []
            del self.idle[: -(_MAX_IDLE_SESSIONS - 1 + self.most_in_use)]

    def forget_after_fork(self) -> None:
        """A child can neither use its parent's decoders nor destroy them."""
        self._inherited += self.idle
        self.lock, self.idle = threading.RLock(), []


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.forget_after_fork)


@atexit.register
def release_idle_sessions() -> None:
    """Destroy the kept decoders. At exit, this must happen before CUDA shuts down."""
    with _pool.lock:
        _pool.idle.clear()
        _pool.most_in_use = 1


@contextmanager
def borrow_session(surface: SurfaceFormat, shape: Shape) -> Iterator[Session]:
    """A flushed decoder for pictures of this format and size, for one thread's use.

    After an exception it is not kept, since a decoder can stay broken.
    """
    kept, sound = _pool.take(surface, shape), None
    try:
        session = kept or Session(surface, shape)
        if session.shape != shape:
            session.resize(shape)
        yield session
        sound = session
    finally:
        _pool.give_back(sound)
