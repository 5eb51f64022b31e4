"""Hardware decoders, kept for the life of the process: creating one costs more than a clip."""

import atexit
import ctypes
import math
import os
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress

import torch
from torch.utils import dlpack

from raypipe import heartbeat
from raypipe.decode.geometry import Shape
from raypipe.decode.nvdec import driver
from raypipe.decode.nvdec.damage import listen_for_damage
from raypipe.decode.nvdec.driver import DamageError, RefusedError, SurfaceFormat
from raypipe.decode.nvdec.plan import CodedRun
from raypipe.decode.nvdec.streams import SideStream

_MAX_IDLE_SESSIONS = 6  # and one more for each further thread that decodes
_USUAL_MAX_SIDE = 1920  # GPU memory grows with this; it admits 1080p, landscape or portrait
_NOT_RETURNED = "NVDEC did not return the frames that it was given, in their order"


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
        with driver.library_errors_as_ours():
            self._decoder = self._nvc.CreateDecoder(
                gpuid=surface.gpu,
                codec=getattr(self._nvc.cudaVideoCodec, surface.codec),
                cudacontext=0,  # the primary context, which is torch's too
                cudastream=self.stream.handle,
                usedevicememory=self.stream.handle != 0,
                maxwidth=self._limit.width,
                maxheight=self._limit.height,
            )
        # Timestamps only ever rise, so no frame of an earlier run can pass for a later one's.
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
        with driver.library_errors_as_ours():
            self._decoder.setReconfigParams(shape.width, shape.height)
        self.shape = shape

    def decode(
        self, run: CodedRun, wanted_ranks: Container[int]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield (rank, surface) for the wanted frames, then leave the decoder flushed.

        A surface is uint8 or uint16 (rows, width) and is **borrowed**: copy it, on `stream`,
        before taking the next.

        PyNvVideoCodec looks for damage only in the frames that it puts out, so none is marked as
        discardable. The unwanted ones are only counted. If any is missing, this raises
        `RefusedError`, as later frames may predict from it.
        """
        # Timestamps rise in display order, so a parser that sorts them changes nothing.
        expected_ranks = sorted(run.ranks)
        base = self._next_timestamp - expected_ranks[0]
        self._next_timestamp = base + expected_ranks[-1] + 1
        wanted_places = [at for at, rank in enumerate(expected_ranks) if rank in wanted_ranks]
        wanted_places.reverse()
        frames_out = 0
        with driver.library_errors_as_ours():
            for count in self._feed(run, base):
                next_place = frames_out
                frames_out += count
                while wanted_places and wanted_places[-1] < frames_out:
                    place = wanted_places.pop()
                    for _ in range(next_place, place + 1):
                        frame = self._decoder.GetFrame()
                    next_place = place + 1
                    if frame.timestamp != base + expected_ranks[place]:
                        self.flush()
                        raise DamageError(_NOT_RETURNED)
                    yield expected_ranks[place], dlpack.from_dlpack(frame)
        if frames_out == 0:  # This may be the decoder's fault, so it is not kept.
            raise RefusedError(_NOT_RETURNED)
        if frames_out != len(expected_ranks):
            raise DamageError(_NOT_RETURNED)

    def _feed(self, run: CodedRun, timestamp_base: int) -> Iterator[int]:
        """Feed a run and flush. After each step, yield how many frames `GetFrame` now has."""
        # One interpreter runs this loop for all the engines, so it makes no object for a packet.
        # `Decode` would make one for each frame, which takes three times as long.
        feed = self._decoder.GetNumDecodedFrame
        packet = self._nvc.PacketData()
        pointer = ctypes.c_char_p()
        address = ctypes.c_void_p.from_buffer(pointer)
        own_heartbeat = heartbeat.of_this_thread()
        for rank, data in zip(run.ranks, run.packets, strict=True):
            if not data:  # It would flush.
                continue
            pointer.value = data
            packet.bsl_data = address.value
            packet.bsl = len(data)
            packet.pts = timestamp_base + rank
            own_heartbeat.beats += 1
            yield feed(packet)
        yield feed(self._nvc.PacketData())  # An empty packet flushes.

    def flush(self) -> None:
        """Abandon a run. Damage in the frames that are left does not matter."""
        with suppress(DamageError), listen_for_damage(), driver.library_errors_as_ours():
            self._decoder.GetNumDecodedFrame(self._nvc.PacketData())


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
    """Lend one thread a flushed decoder for frames of this format and size.

    After an error the decoder is destroyed, as it can stay broken.
    """
    idle = _pool.take(surface, shape)
    reusable = None
    try:
        session = idle or Session(surface, shape)
        session.configure(shape)
        yield session
        reusable = session
    except DamageError:  # The decoder has been flushed, and only the file is at fault.
        reusable = session
        raise
    finally:
        _pool.give_back(reusable)
