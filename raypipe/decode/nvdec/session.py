"""Hardware decoders, kept for the life of the process: creating one costs more than a clip."""

import atexit
import ctypes
import math
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch.utils import dlpack

from raypipe.decode.geometry import Shape
from raypipe.decode.nvdec import driver
from raypipe.decode.nvdec.damage import listen_for_damage
from raypipe.decode.nvdec.driver import DamageError, RefusedError, SurfaceFormat
from raypipe.decode.nvdec.streams import SideStream

_MAX_IDLE_SESSIONS = 6  # and one more for each further thread that decodes
_USUAL_MAX_SIDE = 1920  # GPU memory grows with this; it admits 1080p, landscape or portrait
_MAX_FAILURES_IN_A_ROW = 3
_FILES_BETWEEN_TRIES = 100


class CodedFrame(NamedTuple):
    """One packet for the hardware, and whether its frame is to be copied out."""

    data: bytes
    rank: int
    wanted: bool


def _padded(shape: Shape) -> Shape:
    return Shape(*(64 * math.ceil(side / 64) for side in shape))


class Session:
    """One hardware decoder, with the CUDA stream on which its frames may be read."""

    def __init__(self, surface: SurfaceFormat, shape: Shape) -> None:
        self.surface, self.shape = surface, shape
        caps, padded = driver.capabilities(surface), _padded(shape)
        self._limit = Shape(
            min(max(padded.height, _USUAL_MAX_SIDE), caps.max_height),
            min(max(padded.width, _USUAL_MAX_SIDE), caps.max_width),
        )
        if self._limit.height * self._limit.width > 256 * caps.max_macroblocks:
            self._limit = shape
        # Only this stream's order keeps the decoder from overwriting a surface that is in use.
        self.stream = SideStream(surface.gpu)
        self._nvc = driver.library()
        self._decoder = driver.call(
            self._nvc.CreateDecoder,
            gpuid=surface.gpu,
            codec=getattr(self._nvc.cudaVideoCodec, surface.codec),
            cudacontext=0,  # the primary context, which is torch's too
            cudastream=self.stream.handle,
            usedevicememory=self.stream.handle != 0,
            maxwidth=self._limit.width,
            maxheight=self._limit.height,
        )
        # PyNvVideoCodec remembers discarded frames by timestamp, even across files.
        self._next_timestamp = 1

    def can_resize_to(self, shape: Shape) -> bool:
        # Between sizes that pad alike PyNvVideoCodec skips the reconfiguration, and crops wrongly.
        fits = shape.height <= self._limit.height and shape.width <= self._limit.width
        return fits and _padded(shape) != _padded(self.shape)

    def configure(self, shape: Shape) -> None:
        """Announce the next file's size, even if it is the same as the last one's.

        Two files that show the same size can be coded at different sizes. Without this call,
        PyNvVideoCodec would silently scale the second to the first one's coded size.
        """
        driver.call(self._decoder.setReconfigParams, shape.width, shape.height)
        self.shape = shape

    def decode(
        self, run: Iterable[CodedFrame], rank_count: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield (rank, surface) for the wanted frames, then leave the decoder flushed.

        A surface is uint8 or uint16 (rows, width) and is **borrowed**: copy it, on `stream`,
        before taking the next.
        """
        # Timestamps rise in display order, so a parser that sorts them changes nothing.
        base = self._next_timestamp
        self._next_timestamp += rank_count
        # A trainer holds the GIL for this loop, so nothing in it is made anew for each packet.
        packet, feed = self._nvc.PacketData(), self._decoder.Decode
        pointer = ctypes.c_char_p()
        address = ctypes.c_void_p.from_buffer(pointer)
        for data, rank, wanted in run:
            pointer.value = data
            packet.bsl_data, packet.bsl = address.value, len(data)
            packet.pts, packet.discardable = base + rank, not wanted
            for frame in driver.call(feed, packet):
                yield frame.timestamp - base, dlpack.from_dlpack(frame)
        for frame in driver.call(feed, self._nvc.PacketData()):  # An empty packet flushes.
            yield frame.timestamp - base, dlpack.from_dlpack(frame)

    def flush(self) -> None:
        """Abandon a run. Damage in the frames that are left does not matter."""
        with suppress(DamageError), listen_for_damage():
            driver.call(self._decoder.Decode, self._nvc.PacketData())


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # collecting a forgotten reader gives its decoder back
        self.idle: list[Session] = []  # least recently used first
        self._inherited: list[Session] = []
        self._in_use = self.most_in_use = 0
        self.failures: Counter[SurfaceFormat] = Counter()
        """The files in a row that each kind of decoder has failed on or has been spared."""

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
        _pool.failures.clear()
        _pool.most_in_use = 1


@contextmanager
def borrow_session(surface: SurfaceFormat, shape: Shape) -> Iterator[Session]:
    """Lend one thread a flushed decoder for frames of this format and size.

    After an error the decoder is destroyed, as it can stay broken. A new one costs more than a
    clip, so once a kind of decoder keeps failing, it is tried only now and then.
    """
    beyond_limit = _pool.failures[surface] - _MAX_FAILURES_IN_A_ROW + 1
    if beyond_limit > 0 and beyond_limit % _FILES_BETWEEN_TRIES:
        _pool.failures[surface] += 1
        raise RefusedError("NVDEC has failed on several such files in a row")
    idle, reusable = _pool.take(surface, shape), None
    try:
        session = idle or Session(surface, shape)
        session.configure(shape)
        yield session
        reusable = session
        _pool.failures[surface] = 0
    except RefusedError as refusal:
        if not isinstance(refusal, DamageError):
            _pool.failures[surface] += 1
        raise
    finally:
        _pool.give_back(reusable)
