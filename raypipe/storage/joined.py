"""Several files that are read as one, as if they had been joined with `cat`."""

import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from raypipe.storage.random_access import Listed, RandomAccessFile, SeekableFile, open_listed
from raypipe.storage.retry import has_changed


class Piece(NamedTuple):
    """A file as it was when its contents were listed."""

    location: str
    size_bytes: int
    listed: Listed

    @classmethod
    def of(cls, file: RandomAccessFile) -> Self:
        return cls(file.location, file.size_bytes, Listed(file.version))

    def open(self) -> RandomAccessFile:
        file = open_listed(self.location, self.listed.version)
        if file.size_bytes != self.size_bytes:
            raise has_changed(self.location)
        return file


def version_of(pieces: Sequence[Piece]) -> str:
    """Return a text that changes when any of the files does, or "" if one has no version."""
    if len(pieces) == 1:
        return pieces[0].listed.version
    if not all(each.listed.version for each in pieces):
        return ""
    versions = "\n".join(f"{each.size_bytes} {each.listed.version}" for each in pieces)
    return hashlib.sha256(versions.encode()).hexdigest()[:32]


class JoinedFile(SeekableFile):
    """Keeps only the files of its latest read open, and so is for one thread at a time.

    Attributes:
        starts: The offset at which each file begins.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._opened: dict[Piece, RandomAccessFile] = {}
        self.location = pieces[0].location
        *self.starts, self.size_bytes = 0, *itertools.accumulate(e.size_bytes for e in pieces)

    def read_at(self, start: int, count: int) -> bytes:
        if start < 0:
            return b""
        end = min(start + count, self.size_bytes)
        opened = {}
        chunks = []
        while start < end:
            at = bisect_right(self.starts, start) - 1
            piece = self._pieces[at]
            opened[piece] = self._opened.get(piece) or piece.open()
            chunk = opened[piece].read_at(start - self.starts[at], end - start)
            if not chunk:
                raise has_changed(piece.location)
            chunks.append(chunk)
            start += len(chunk)
        self._opened = opened
        return b"".join(chunks)

    def once(self, question: str, compute: Callable[[], bytes]) -> bytes:
        """Compute something that takes much reading. `JournalledFile` keeps it across a stop."""
        return compute()

    def check_unchanged(self) -> None:
        """Raise `StorageError` unless the latest read was from the files as they were listed."""
        for piece, file in self._opened.items():
            file.check_unchanged(piece.listed)
