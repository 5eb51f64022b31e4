"""Signs of life, for a supervising process to read from shared memory.

Reading and decoding beat once per block or packet. So a clip's deadline moves on with its work,
and needs no guess at the machine's speed. Without a supervisor the beats go nowhere.
"""

import mmap

_BEATS, _STORAGE_WAITS, _ALLOWANCE_SECONDS = range(3)
SIZE_BYTES = 3 * 8


class Pulse:
    def __init__(self, memory: bytearray | mmap.mmap) -> None:
        self.values = memoryview(memory).cast("q")

    @property
    def beats(self) -> int:
        return self.values[_BEATS]

    @property
    def is_waiting_for_storage(self) -> bool:
        return self.values[_STORAGE_WAITS] > 0

    @property
    def allowance_seconds(self) -> int:
        return self.values[_ALLOWANCE_SECONDS]


_own = Pulse(bytearray(SIZE_BYTES))


def share(memory: mmap.mmap) -> None:
    """Beat into `memory` from now on."""
    _own.values = Pulse(memory).values


def beat() -> None:
    _own.values[_BEATS] += 1


def allow(seconds: float) -> None:
    """Announce how long this clip's steps that cannot beat, such as features, may take."""
    _own.values[_ALLOWANCE_SECONDS] = int(seconds)
    beat()


class _StorageWait:
    """Marks a wait for a disk or a server, so that a stall there is not blamed on the clip."""

    def __enter__(self) -> None:
        _own.values[_STORAGE_WAITS] += 1

    def __exit__(self, *exception: object) -> None:
        _own.values[_STORAGE_WAITS] -= 1
        beat()


waiting_for_storage = _StorageWait()
