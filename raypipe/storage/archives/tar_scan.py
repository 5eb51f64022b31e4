"""Lists a tar's members from their headers, and goes on past damage."""

import io
import math
import tarfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Protocol, cast

from raypipe.storage import checksums
from raypipe.storage.archives.entries import LINK, Contents, Entry, Problem, ReportProgress
from raypipe.storage.joined import JoinedFile

BLOCK_BYTES = tarfile.BLOCKSIZE
# tarfile reads the previous member's last byte, and then usually three blocks at most.
_HEADER_READ_BYTES = 1 + 3 * BLOCK_BYTES
_MAX_RECORD_BYTES = 1 << 20
_MAX_READ_BYTES = 16 << 20


class TarStream(Protocol):
    """A tar's unpacked bytes. Where they are damaged beyond reading, they just end."""

    def read(self, count: int, /) -> bytes: ...
    def seek(self, offset: int, /) -> int: ...
    def tell(self) -> int: ...


class _WatchedStream:
    """Shows what `tarfile` passes over in silence as it looks for the next header."""

    def __init__(self, stream: TarStream) -> None:
        self._stream, self.tell = stream, stream.tell
        self.last_block, self.has_ended = b"", False
        self.members_end = 0
        """Where the latest member ends, and so where the next header should be."""
        self.first_data: float = math.inf
        """The first block from there on that is not all zeros."""

    def seek(self, offset: int) -> int:
        return self._stream.seek(offset)

    def read(self, count: int) -> bytes:
        start, data = self.tell(), self._stream.read(min(max(count, 0), _MAX_READ_BYTES))
        if start >= self.members_end and data.strip(b"\0"):
            self.first_data = min(self.first_data, start)
        self.last_block, self.has_ended = data, len(data) < min(count, _MAX_READ_BYTES)
        return data

    def has_skipped_damage(self, until: int) -> bool:
        # A tar ends with two blocks of zeros, and is filled up to a whole record. That is 10 kB,
        # or a power of two with `tar -b`. More zeros are a hole, as a broken download leaves.
        record_bytes = max(tarfile.RECORDSIZE, math.gcd(until, _MAX_RECORD_BYTES))
        return self.first_data < until or until - self.members_end > record_bytes + 2 * BLOCK_BYTES


def scan_plain_tar(file: JoinedFile, report: ReportProgress) -> Contents:
    """List a tar that is not compressed, reading little more than its headers."""
    stream = io.BufferedReader(file, _HEADER_READ_BYTES)
    try:
        contents = scan_tar(stream, lambda: file.size_bytes, report)
    finally:
        stream.detach()
    # Damage right after a member that lies across two files means that the first is incomplete.
    for at, entry in enumerate(contents.entries if contents.losses else ()):
        end = entry.offset + BLOCK_BYTES + entry.size_bytes
        is_across = bisect_right(file.starts, entry.offset) < bisect_left(file.starts, end)
        if is_across and any(cause.endswith(entry.name) for _, cause in contents.losses):
            problem: Problem = "unreadable", "the archive is damaged within it"
            contents.entries[at] = entry._replace(problem=entry.problem or problem)
    return contents


def scan_tar(
    stream: TarStream,
    readable_bytes: Callable[[], int],
    on_header: Callable[[int], None],
    notes_checksums: bool = False,
) -> Contents:
    """List a tar's files, only ever seeking forwards.

    Args:
        stream: The tar, at its beginning.
        readable_bytes: Gives the stream's length, once it has been read to its end.
        on_header: Is told where each file's header is.
        notes_checksums: Whether to read all the contents, and note their checksums.
    """
    contents, watched = Contents(), _WatchedStream(stream)
    for member, following, has_global_header in _members(watched):
        # A global header, as `git archive` writes, comes before a member and is no damage.
        if watched.has_skipped_damage(member.offset) and not has_global_header:
            contents.add_loss("unreadable", "is damaged")
        watched.members_end, watched.first_data = following, math.inf
        if not member.isdir():
            offset, checksum = member.offset_data - BLOCK_BYTES, zlib.crc32(watched.last_block)
            on_header(offset)
            entry = Entry(member.name, offset, member.size, checksum, problem=_problem(member))
            comment = member.pax_headers.get("comment", "")
            entry = entry._replace(block_crc32s=checksums.from_tar_comment(comment))
            contents.add(entry, lambda each: stream.read(each.size_bytes))
            is_unread = stream.tell() == member.offset_data
            if notes_checksums and is_unread and not (entry.problem or entry.block_crc32s):
                block_crc32s = checksums.block_crc32s(_pieces(stream, member.size))
                contents.entries[-1] = contents.entries[-1]._replace(block_crc32s=block_crc32s)

    length = readable_bytes()
    last = contents.entries[-1] if contents.entries else None
    if last and last.offset + BLOCK_BYTES + last.size_bytes > length:
        contents.fail_last(("truncated", "the archive stops in the middle of it"))
        contents.add_loss("truncated", "stops early,")
    elif length < watched.members_end + BLOCK_BYTES:  # A whole tar ends with blocks of zeros.
        contents.add_loss("truncated", "stops early,")
    elif watched.has_skipped_damage(length):
        contents.add_loss("unreadable", "is damaged")
    return contents


def _pieces(stream: TarStream, size_bytes: int) -> Iterator[bytes]:
    while size_bytes > 0 and (piece := stream.read(min(size_bytes, checksums.BLOCK_BYTES))):
        size_bytes -= len(piece)
        yield piece


def _members(stream: _WatchedStream) -> Iterator[tuple[tarfile.TarInfo, int, bool]]:
    """Yield each member, where the next should begin, and whether a global header preceded it."""
    while not stream.has_ended:
        start, global_headers = stream.tell(), dict[str, str]()
        # With `ignore_zeros`, tarfile reads on through joined tars and past most damaged headers.
        with suppress(tarfile.TarError, ValueError, OverflowError):
            file = cast(IO[bytes], stream)
            tar = tarfile.TarFile(fileobj=file, ignore_zeros=True, encoding="utf-8")
            while (member := tar.next()) and member.size >= 0:
                tar.members.clear()  # type: ignore[attr-defined]
                yield member, tar.offset, tar.pax_headers != global_headers
                global_headers = dict(tar.pax_headers)
        # It gives up on a damaged header that follows a long name, so it is started again.
        stream.seek(max(start + BLOCK_BYTES, math.ceil(stream.tell() / BLOCK_BYTES) * BLOCK_BYTES))


def _problem(member: tarfile.TarInfo) -> Problem | None:
    if member.issym() or member.islnk():
        return LINK
    if member.issparse():
        return "unsupported", "it is stored as a sparse file"
    return None if member.isreg() else ("unsupported", "it is a device or a pipe")
