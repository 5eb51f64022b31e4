"""Detects damaged frames, of which PyNvVideoCodec's only report is a line from `printf`.

glibc lets a program assign `stdout`. While any decoder runs, it points at a file in memory.
Python's `sys.stdout` does not go through it, and what other C code prints is passed on.
"""

import ctypes
import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from raypipe.decode.nvdec.driver import DamageError

_REPORT = re.compile(rb"Decode Error occurred for picture -?\d+\n")


class _Tap:
    """Redirects C's stdout while anyone listens, and counts the reports in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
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
def listen_for_damage() -> Iterator[None]:
    """Raise `DamageError` at the end of the block if damage was reported during it.

    A report does not name its decoder, so it counts against every file in hand. That costs the
    intact ones a decode on the CPU, and never lets a damaged one pass.
    """
    with _creation_lock:
        tap = _tap(os.getpid())
    before = tap.count_reports()
    tap.change_listeners(+1)
    try:
        yield
    finally:
        tap.change_listeners(-1)
        after = tap.count_reports()
    if after > before:
        raise DamageError("NVDEC reported a damaged frame")
