"""What a client and the GPU's process say to each other, over one connection.

    client                              the GPU's process
    Connect, and a buffer ----------->
                          <-----------  Welcome, or Failed
    Decode                ----------->
                          <-----------  IsAlone, before and after, if that was asked for
                          <-----------  FramesInBuffer, Refused or Failed
    Stream                ----------->
                          <-----------  FramesInBuffer, or else StreamEnded, Refused or Failed
    WantMore              ----------->  answers again, as for Stream

A connection carries one plan at a time. Plans and frames pass through its `SharedBuffer`.
"""

import ctypes
import math
import mmap
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe.decode.nvdec.support import CapabilityTable
from raypipe.worker.process import KEPT_BUFFER_BYTES, How


class Connect(NamedTuple):
    timeout_seconds: float


class Ending(NamedTuple):
    """How one of a GPU's earlier processes ended."""

    how: How
    cause: str
    was_ready: bool
    was_making_decoders: bool


class Welcome(NamedTuple):
    process_id: int
    keeper_id: int
    endings: Mapping[int, Ending]
    """By process id."""
    why_unavailable: str
    """Why the GPU has no NVDEC that can be used, or ""."""
    why_untrusted: str = ""
    """How NVDEC has failed its check on a generated clip, or ""."""
    table: CapabilityTable | None = None
    engines: int = 0


class Decode(NamedTuple):
    plan_bytes: int
    alone: bool


class Stream(NamedTuple):
    plan_bytes: int


class WantMore(NamedTuple):
    is_wanted: bool


class IsAlone(NamedTuple):
    """While this is true, only this connection's plan can be to blame for a crash or a hang."""

    is_alone: bool


class FramesInBuffer(NamedTuple):
    shapes: Sequence[tuple[int, ...]]


class StreamEnded(NamedTuple):
    pass


class Refused(NamedTuple):
    reason: str


class Pulse(ctypes.Structure):
    """The memory that the GPU's process writes and its keeper reads."""

    _fields_ = [
        ("beats", ctypes.c_int64),
        ("timeout_seconds", ctypes.c_double),
        ("is_ready", ctypes.c_bool),
        ("is_making_decoders", ctypes.c_bool),
    ]


class SharedBuffer:
    """A file in memory that both ends of a connection have open. They take turns to write it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped = memoryview(b"")

    def view(self, size_bytes: int) -> memoryview:
        """Return its first bytes. It grows if it is smaller."""
        if os.fstat(self.descriptor).st_size < size_bytes:
            os.ftruncate(self.descriptor, size_bytes)
        if len(self._mapped) < size_bytes:
            self._mapped = memoryview(mmap.mmap(self.descriptor, size_bytes))
        return self._mapped[:size_bytes]

    def arrays(self, shapes: Sequence[tuple[int, ...]]) -> list[NDArray[np.uint8]]:
        """Return uint8 arrays that lie one after the other in the buffer."""
        sizes = [math.prod(shape) for shape in shapes]
        whole = np.frombuffer(self.view(sum(sizes)), np.uint8)
        parts = np.split(whole, np.cumsum(sizes[:-1], dtype=np.int64))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def release_if_large(self) -> None:
        if os.fstat(self.descriptor).st_size > KEPT_BUFFER_BYTES:
            os.ftruncate(self.descriptor, 0)

    def close(self) -> None:
        os.close(self.descriptor)


def is_own_user(peer: socket.socket) -> bool:
    """Whether the other end belongs to this user. No other may send pickles, or see frames."""
    layout = "iII"
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize(layout))
    _, user_id, _ = struct.unpack(layout, credentials)
    return bool(user_id == os.geteuid())
