"""Detects damaged frames, of which PyNvVideoCodec's only report is a line from `printf`.

glibc lets a program assign `stdout`. While any decoder runs, it points at a file in memory.
Python's `sys.stdout` does not go through it, and what other C code prints is passed on.

A report does not name its decoder. So threads decode together, and after a report each of those
that were at work decodes its file again, alone.
"""

import ctypes
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raypipe import heartbeat
from raypipe.decode.nvdec.driver import DamageError

_REPORT = re.compile(rb"Decode Error occurred for picture -?\d+\n")
_POLL_SECONDS = 0.2


class _Turns:
    """A readers-writer lock: many threads may decode together, or one alone, which goes first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads_at_work: set[int] = set()
        self._alone_count = 0
        """The threads that are at work alone, or are waiting to be."""

    @contextmanager
    def take(self, alone: bool) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._threads_at_work:
            yield
            return
        try:
            with self._changed:
                if alone:
                    self._alone_count += 1
                    self._wait_until(lambda: not self._threads_at_work)
                else:
                    self._wait_until(lambda: not self._alone_count)
                self._threads_at_work.add(thread)
            yield
        finally:
            with self._changed:
                self._threads_at_work.discard(thread)
                if alone:
                    self._alone_count -= 1
                self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.wait(_POLL_SECONDS)
            heartbeat.beat()  # If another thread hangs, its own heartbeat shows that.


class _Tap:
    """Redirects C's stdout while anyone listens, and counts the reports in it."""

    def __init__(self) -> None:
        self.turns = _Turns()
        # The garbage collector may close a reader, and so flush its decoder, at any point.
        self._lock = threading.RLock()
        self._listeners = self._reports = self._read_bytes = 0
        self._libc = ctypes.CDLL(None)
        self._libc.fdopen.restype = ctypes.c_void_p
        self._stdout = ctypes.c_void_p.in_dll(self._libc, "stdout")
        self._original = ctypes.c_void_p(self._stdout.value)
        self._descriptor = os.memfd_create("raypipe-nvdec-stdout")
        self._file = ctypes.c_void_p(self._libc.fdopen(self._descriptor, b"a"))

    def change_listeners(self, change: int) -> None:
        with self._lock:
            self._listeners += change
            self._stdout.value = (self._file if self._listeners else self._original).value

    def count_reports(self) -> int:
        with self._lock:
            self._libc.fflush(self._file)
            size_bytes = os.fstat(self._descriptor).st_size
            text = os.pread(self._descriptor, size_bytes - self._read_bytes, self._read_bytes)
            self._read_bytes += len(text)
            others, reports = _REPORT.subn(b"", text)
            if others:
                self._libc.fwrite(others, 1, ctypes.c_size_t(len(others)), self._original)
            self._reports += reports
            return self._reports


_creation_lock = threading.Lock()


@functools.cache
def _tap(process_id: int) -> _Tap:
    return _Tap()


@contextmanager
def listen_for_damage(alone: bool = False) -> Iterator[None]:
    """Raise `DamageError` at the end of the block if damage was reported during it.

    With `alone`, no other thread decodes meanwhile, so the damage is this block's own. A block
    within another has the outer one's turn.
    """
    with _creation_lock:
        tap = _tap(os.getpid())
    with tap.turns.take(alone):
        before = tap.count_reports()
        tap.change_listeners(+1)
        try:
            yield
        finally:
            tap.change_listeners(-1)
            after = tap.count_reports()
    if after > before:
        raise DamageError("NVDEC reported a damaged frame")
