"""Reads one member of an indexed archive, and nothing else of it."""

import functools
import io
import zlib
from collections.abc import Callable
from typing import IO, NamedTuple

from raypipe import heartbeat
from raypipe.errors import DecodeError, StorageError
from raypipe.storage import remote
from raypipe.storage.archives import zip_scan
from raypipe.storage.archives.entries import Entry
from raypipe.storage.archives.gzip_points import WINDOW_BYTES, SeekPoint, inflate
from raypipe.storage.archives.gzip_scan import Part
from raypipe.storage.archives.kinds import Kind
from raypipe.storage.archives.tar_scan import BLOCK_BYTES
from raypipe.storage.random_access import RandomAccessFile, open_listed, open_shared

_ReadRange = Callable[[int, int], bytes]


class Archive(NamedTuple):
    """An archive as it was when it was indexed."""

    location: str
    kind: Kind
    size_bytes: int
    version: str
    windows: str
    """For a tar.gz, the index's file with the windows of its seek points."""

    def open(self) -> RandomAccessFile:
        file = open_listed(self.location, self.version)
        if file.size_bytes != self.size_bytes:
            raise self.has_changed()
        return file

    def has_changed(self) -> StorageError:
        return StorageError(f"{self.location} has changed since it was indexed; start again")


class Member(NamedTuple):
    archive: Archive
    entry: Entry
    parts: tuple[Part, ...] = ()
    """In a tar.gz, the parts that hold it."""
    source_shape: tuple[int, int] | None = None
    """In a pack, the height and width of the video that it was made from."""

    @property
    def file(self) -> str:
        return self.archive.location

    def open(self, path: str) -> IO[bytes]:
        file, entry = self.archive.open(), self.entry
        if self.archive.kind == "zip":
            return _open_in_zip(path, file, entry)
        read = self._read_unpacked if self.parts else file.read_at
        whole_bytes, block_bytes = self._read_sizes()
        is_small = entry.size_bytes <= whole_bytes
        data = read(entry.offset, BLOCK_BYTES + (entry.size_bytes if is_small else 0))
        # Other bytes at this offset could well decode, as another clip.
        if zlib.crc32(data[:BLOCK_BYTES]) != entry.checksum:
            raise self.archive.has_changed()
        if is_small:
            return io.BytesIO(data[BLOCK_BYTES:])
        return _open_range(path, read, entry.offset + BLOCK_BYTES, entry.size_bytes, block_bytes)

    def _read_sizes(self) -> tuple[int, int | None]:
        """Return the size up to which a member is read whole, and the blocks' size above that."""
        return remote.WHOLE_FILE_BYTES, None

    def _read_unpacked(self, start: int, count: int) -> bytes:
        pieces, end = [], start + count
        for part in self.parts:
            if start < min(part.end, end):
                pieces.append(_inflate(self.archive, part)[start - part.start : end - part.start])
                start += len(pieces[-1])
        return b"".join(pieces)


class PackedMember(Member):
    """A pack's clip lists its packets, so a long one is read only in part."""

    __slots__ = ()

    def _read_sizes(self) -> tuple[int, int | None]:
        return 2 << 20, 1 << 18


@functools.lru_cache(3)
def _inflate(archive: Archive, part: Part) -> bytes:
    heartbeat.beat()
    window = b""
    try:
        if part.packed_start:
            window = open_shared(archive.windows, "").read_at(part.window_offset, WINDOW_BYTES)
    except FileNotFoundError:
        remedy = "set read.index_dir to a folder that all nodes share"
        raise StorageError(f"this node does not see {archive.windows}; {remedy}") from None
    if part.packed_start and len(window) < WINDOW_BYTES:
        raise StorageError(f"{archive.windows} is damaged; remove it, and start again")
    packed = archive.open().read_at(part.packed_start, part.packed_end - part.packed_start)
    point = SeekPoint(part.start, part.packed_start, part.bits, window)
    if len(data := inflate(point, packed, part.end - part.start)) < part.end - part.start:
        raise archive.has_changed()  # These bytes did inflate when they were indexed.
    return data


def _open_in_zip(path: str, file: RandomAccessFile, entry: Entry) -> IO[bytes]:
    if entry.method or entry.size_bytes <= remote.WHOLE_FILE_BYTES:
        if len(data := zip_scan.read_member(file, entry)) == entry.size_bytes:
            return io.BytesIO(data)
    elif (start := zip_scan.data_offset(file, entry)) is not None:
        return _open_range(path, file.read_at, start, entry.size_bytes)
    raise DecodeError("unreadable", path, "the archive is damaged within it")


def _open_range(
    path: str, read: _ReadRange, start: int, size_bytes: int, block_bytes: int | None = None
) -> IO[bytes]:
    from raypipe.storage.ranges import RangedFile

    return RangedFile(path, size_bytes, lambda at, count: read(start + at, count), block_bytes)
