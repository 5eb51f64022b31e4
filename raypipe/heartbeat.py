"""A heartbeat in shared memory, by which a supervising process tells slow work from a hang.

Reading and decoding beat once for each block or packet. A clip's deadline therefore moves on with
its work, and needs no guess at the machine's speed. Without a supervisor, nothing reads the beats.
"""

import ctypes
import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_NAME_BYTES = 200
_TICK_SECONDS = 0.25


class Heartbeat(ctypes.Structure):
    """The counters that the child process writes and its supervisor reads."""

    _fields_ = [
        ("beats", ctypes.c_int64),
        ("ticks", ctypes.c_int64),
        ("storage_waits", ctypes.c_int64),
        ("allowance_seconds", ctypes.c_int64),
        ("user_code_calls", ctypes.c_int64),
        ("user_code_name", ctypes.c_char * _NAME_BYTES),
    ]


class _ThreadState(threading.local):
    own: Heartbeat | None = None


_current, _thread = Heartbeat(), _ThreadState()


def share(memory: mmap.mmap) -> None:
    """Write this process's heartbeat to `memory` from now on."""
    global _current
    _current = Heartbeat.from_buffer(memory)
    threading.Thread(target=_tick, daemon=True).start()


def _tick() -> None:
    """Show that no thread hangs with the GIL, which would also stop one that waits for storage."""
    while True:
        _current.ticks += 1
        time.sleep(_TICK_SECONDS)


def separate_thread() -> Heartbeat:
    """Count this thread's beats by themselves, so that other threads cannot hide its hang."""
    _thread.own = Heartbeat()
    return _thread.own


def of_this_thread() -> Heartbeat:
    """Return the heartbeat that `beat` moves, for a loop that cannot afford a call each time."""
    return _thread.own or _current


def beat() -> None:
    (_thread.own or _current).beats += 1


def allow(seconds: float) -> None:
    """Extend this clip's deadline, for steps that cannot beat, such as computing features."""
    _current.allowance_seconds = int(seconds)
    beat()


@contextmanager
def in_user_code(name: str) -> Iterator[None]:
    """Mark a call of the user's own code, so that a stall or a crash is not blamed on the clip."""
    _current.user_code_name = name.encode(errors="replace")[:_NAME_BYTES]
    _current.user_code_calls += 1
    try:
        yield
    finally:
        _current.user_code_calls -= 1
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
