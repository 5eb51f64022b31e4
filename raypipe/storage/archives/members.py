"""Reads one member of an indexed archive, and nothing else of it."""

import functools
import io
import zlib
from typing import IO, NamedTuple

from raypipe import heartbeat
from raypipe.errors import DecodeError, StorageError
from raypipe.storage import checksums, remote
from raypipe.storage.archives import zip_scan
from raypipe.storage.archives.entries import Entry
from raypipe.storage.archives.gzip_points import WINDOW_BYTES, SeekPoint, inflate
from raypipe.storage.archives.gzip_scan import Part
from raypipe.storage.archives.kinds import Kind
from raypipe.storage.archives.tar_scan import BLOCK_BYTES
from raypipe.storage.joined import JoinedFile, Piece
from raypipe.storage.random_access import Listed, SeekableFile, open_shared
from raypipe.storage.retry import has_changed


class Archive(NamedTuple):
    """An archive as it was when it was indexed."""

    location: str
    kind: Kind
    size_bytes: int
    listed: Listed
    windows: str
    """For a tar.gz, the index's file with the windows of its seek points."""
    pieces: tuple[Piece, ...] = ()
    """The files into which it was split, if it was. `location` is then the first one's."""

    @property
    def files(self) -> list[str]:
        """The locations of all its files, in order."""
        return [each.location for each in self.pieces] or [self.location]

    @property
    def all_pieces(self) -> tuple[Piece, ...]:
        """Its files, of which there is one unless it was split."""
        return self.pieces or (Piece(self.location, self.size_bytes, self.listed),)

    def open(self) -> JoinedFile:
        return JoinedFile(self.all_pieces)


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

    @property
    def stamp(self) -> str:
        entry = self.entry
        if entry.block_crc32s:  # These stay the same in a copy, which then need not be read.
            return f"{entry.size_bytes} {checksums.crc32(entry.block_crc32s.encode())}"
        if self.archive.kind == "zip":
            return f"{entry.size_bytes} {entry.checksum:08x}"
        version = self.archive.listed.version
        return version and f"{self.archive.size_bytes} {version} {entry.offset}"

    def open(self, path: str) -> IO[bytes]:
        """Every read is checked, as other bytes at this offset could decode as another clip."""
        file = self.archive.open()
        entry = self.entry
        whole_bytes, block_bytes = self._read_sizes()
        read = self._read_unpacked if self.parts else file.read_at
        if self.archive.kind == "zip":
            if not entry.block_crc32s:
                return _open_whole_in_zip(path, file, entry)
            data_offset = zip_scan.data_offset(file, entry)
            if data_offset is None:
                raise _damage(path)
        else:
            data_offset = entry.offset + BLOCK_BYTES

        def read_with_checksums(start: int, count: int) -> bytes:
            data = read(data_offset + start, count)
            if not checksums.blocks_match(entry.block_crc32s, start, count, data):
                raise _damage(path)
            return data

        def read_without_checksums(start: int, count: int) -> bytes:
            # The header comes with the first bytes. It tells another node's copy from another tar.
            header_bytes = 0 if start else BLOCK_BYTES
            data = read(data_offset + start - header_bytes, header_bytes + count)
            if header_bytes and zlib.crc32(data[:header_bytes]) != entry.checksum:
                raise has_changed(self.file)
            file.check_unchanged()
            return data[header_bytes:]

        read_checked = read_with_checksums if entry.block_crc32s else read_without_checksums
        if entry.size_bytes <= whole_bytes:
            return io.BytesIO(read_checked(0, entry.size_bytes))
        from raypipe.storage.ranges import RangedFile

        return RangedFile(path, entry.size_bytes, read_checked, block_bytes)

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
        return 2 << 20, checksums.BLOCK_BYTES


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
        raise has_changed(archive.location)  # These bytes did inflate when they were indexed.
    return data


def _open_whole_in_zip(path: str, file: SeekableFile, entry: Entry) -> IO[bytes]:
    data = zip_scan.read_member(file, entry)
    if len(data) != entry.size_bytes:
        raise _damage(path)
    return io.BytesIO(data)


def _damage(path: str) -> DecodeError:
    cause = "the archive is damaged within it, as its bytes do not match their checksum"
    return DecodeError("unreadable", path, cause)
