"""A heartbeat in shared memory, by which a supervising process tells slow work from a hang.

Reading and decoding beat once for each block or packet. A clip's deadline therefore moves on with
its work, and needs no guess at the machine's speed. Without a supervisor, nothing reads the beats.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat(ctypes.Structure):
    """The counters that the child process writes and its supervisor reads."""

    _fields_ = [(name, ctypes.c_int64) for name in ("beats", "storage_waits", "allowance_seconds")]


_current = Heartbeat()


def share(memory: mmap.mmap) -> None:
    """Write this process's heartbeat to `memory` from now on."""
    global _current
    _current = Heartbeat.from_buffer(memory)


def beat() -> None:
    _current.beats += 1


def allow(seconds: float) -> None:
    """Extend this clip's deadline, for steps that cannot beat, such as computing features."""
    _current.allowance_seconds = int(seconds)
    beat()


@contextmanager
def waiting_for_storage() -> Iterator[None]:
    """Mark a wait for a disk or a server, so that a stall there is not blamed on the clip."""
    _current.storage_waits += 1
    try:
        yield
    finally:
        _current.storage_waits -= 1
        beat()
