"""Lists a tar.gz in one pass, and cuts it into parts that can each be inflated alone.

    unpacked     | member 1        | member 2             | member 3 ...
    seek points  x   x   x   x   x   x   x   x   x   x   x   x
    parts        [-----------------)
                                 [------------------------)

A part begins at the last seek point before a member, so reading a member costs little more than
its own bytes. Small members share a part, and a large one has several.
"""

import gzip
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import IO, NamedTuple, cast

from raypipe import limits
from raypipe.storage.archives.entries import Contents, ReportProgress
from raypipe.storage.archives.gzip_points import TOP, SeekPoint, find_points
from raypipe.storage.archives.kinds import ArchiveRefusedError
from raypipe.storage.archives.tar_scan import BLOCK_BYTES, scan_tar
from raypipe.storage.random_access import SeekableFile

_MIN_PART_BYTES, _MAX_PART_BYTES = 128 << 10, 8 << 20
_MAX_OVERLAP_BYTES = 512 << 10
_STRETCH_BYTES = 8 << 20


class Part(NamedTuple):
    start: int
    end: int
    packed_start: int
    packed_end: int
    bits: int
    window_offset: int
    """Where its seek point's window lies in the index's file of windows."""


class _PackedStream:
    """Reads the file once, in large requests, and holds on to it from the latest seek point on."""

    def __init__(self, file: SeekableFile, report: ReportProgress) -> None:
        self._file, self._report = file, report
        self._held, self._held_from, self._offset = bytearray(), 0, 0

    def read(self, count: int) -> bytes:
        if self._offset == self._held_from + len(self._held):
            self._report(self._offset)
            if len(self._held) > limits.MAX_GZIP_BLOCK_BYTES:
                raise ArchiveRefusedError("it has no place to seek to; unpack it with `gunzip`")
            self._held += self._file.read_at(self._offset, _STRETCH_BYTES)
        at = self._offset - self._held_from
        data = bytes(self._held[at : at + count])
        self._offset += len(data)
        return data

    def since(self, point: SeekPoint) -> bytes:
        """Return all that was read from a seek point on, and forget what came before it."""
        del self._held[: point.packed_offset - self._held_from]
        self._held_from = point.packed_offset
        return bytes(self._held[: self._offset - self._held_from])


class _UnpackedStream:
    """The tar within the gzip. Seek points are chosen as it is read."""

    def __init__(self, file: SeekableFile, windows: IO[bytes], report: ReportProgress) -> None:
        self._packed, self._windows = _PackedStream(file, report), windows
        self._packed_size = file.size_bytes
        self._gzip = gzip.GzipFile(fileobj=cast(IO[bytes], self._packed), mode="rb")
        self._offset = self._searched_until = 0
        self._has_ended = False
        self.error: Exception | None = None
        self.headers = array("q")
        self._latest = TOP
        self._offsets, self._packed_offsets = array("q"), array("q")
        """Those of every seek point, whether it is kept or not."""
        self._kept = [Part(0, 0, 0, 0, 0, 0)]

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int) -> int:
        while self._offset < offset and self.read(min(offset - self._offset, 1 << 20)):
            pass
        return self._offset

    def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count and not self._has_ended:
            try:
                # Unlike `read`, this loses nothing that came before an error.
                data += (piece := self._gzip.read1(count - len(data)))
                self._has_ended = not piece
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                self._has_ended, self.error = True, error
        self._offset += len(data)
        if self._offset - self._searched_until > _STRETCH_BYTES:
            self._choose_points()
        return bytes(data)

    def _choose_points(self) -> None:
        self._searched_until = self._offset
        found = find_points(self._latest, self._packed.since(self._latest))
        for point, following in pairwise([self._latest, *found]):
            self._keep_if_useful(point, following.offset)
            self._offsets.append(following.offset)
            self._packed_offsets.append(following.packed_offset)
            self._latest = following

    def _keep_if_useful(self, point: SeekPoint, until: int) -> None:
        has_header = bisect_left(self.headers, point.offset) < bisect_left(self.headers, until)
        distance = point.offset - self._kept[-1].start
        if distance >= (_MIN_PART_BYTES if has_header else _MAX_PART_BYTES):
            at = self._windows.tell()
            self._kept.append(Part(point.offset, 0, point.packed_offset, 0, point.bits, at))
            self._windows.write(point.window)

    def finish(self, needed_bytes: int) -> list[Part]:
        """Return the parts that cover the first `needed_bytes` of the tar."""
        if not needed_bytes:
            return []
        self._choose_points()
        self._keep_if_useful(self._latest, self._offset)
        kept = [part for part in self._kept if part.start < needed_bytes]
        parts = []
        for part, end in zip(kept, [*(each.start for each in kept[1:]), needed_bytes], strict=True):
            # A part goes on to the end of a member that only just reaches into the next part.
            at = bisect_left(self.headers, end)
            if at < len(self.headers) and self.headers[at] - end < _MAX_OVERLAP_BYTES:
                end = min(self.headers[at], needed_bytes)
            at = bisect_left(self._offsets, end)
            is_last = at == len(self._offsets)
            packed_end = self._packed_size if is_last else self._packed_offsets[at] + 1
            packed_end = min(packed_end, part.packed_start + 2 * (end - part.start) + (1 << 20))
            parts.append(part._replace(end=end, packed_end=packed_end))
        return parts


def scan_gzip_tar(
    file: SeekableFile, windows: IO[bytes], report: ReportProgress
) -> tuple[Contents, list[Part]]:
    """List a tar.gz's files, and write the windows of its parts' seek points to `windows`."""
    stream = _UnpackedStream(file, windows, report)
    contents = scan_tar(
        stream, lambda: stream.seek(1 << 62), stream.headers.append, notes_checksums=True
    )
    if stream.error and not isinstance(stream.error, EOFError):
        _account_for_damage(contents, stream.error)
    ends = (e.offset + BLOCK_BYTES + e.size_bytes for e in contents.entries if not e.problem)
    parts = stream.finish(max(ends, default=0))
    for at, entry in enumerate(contents.entries):
        own = [] if entry.problem else parts_of(parts, entry.offset, BLOCK_BYTES + entry.size_bytes)
        size_bytes = sum(part.end - part.start for part in own)
        packed_bytes = sum(part.packed_end - part.packed_start for part in own)
        if cause := limits.why_too_expanded(size_bytes, packed_bytes):
            contents.entries[at] = entry._replace(problem=("too-large", f"it {cause}"))
    return contents, parts


def _account_for_damage(contents: Contents, error: Exception) -> None:
    """Damaged gzip data gives wrong bytes for a while, or for good, before any error shows."""
    if "Not a gzipped file" in str(error) and not contents.losses:
        return  # That is only junk after the end.
    if "CRC check failed" in str(error) or not contents.losses:
        # Nothing tells which member has the wrong bytes, so none can be trusted.
        cause = "the archive's checksum is wrong, so any member may be damaged; get it again"
        contents.entries = [
            entry._replace(problem=entry.problem or ("unreadable", cause))
            for entry in contents.entries
        ]
        return
    # The tar has lost its way after this member, so the wrong bytes began within it.
    if contents.entries and contents.losses[-1][1].endswith(contents.entries[-1].name):
        contents.fail_last(("unreadable", "the archive is damaged within it"))
        contents.losses.pop()
        contents.add_loss("unreadable", "is damaged, and gzip cannot be read on")


def parts_of(parts: Sequence[Part], start: int, count: int) -> tuple[Part, ...]:
    """Return the parts that hold a range of the unpacked stream."""
    first = last = bisect_right(parts, start, key=lambda part: part.start) - 1
    while parts[last].end < start + count:
        last += 1
    return tuple(parts[first : last + 1])
