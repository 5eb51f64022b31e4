"""Starts to inflate in the middle of a gzip file, with the indexed_gzip library.

The library holds a whole index in memory, at 32 kB for each seek point. To keep memory flat, it is
given just one point and one stretch of the file at a time, in its documented index format.
"""

import io
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

WINDOW_BYTES = 32 << 10
_SPACING_BYTES = 64 << 10
_HEADER, _POINT = struct.Struct("<5sBBQQIII"), struct.Struct("<QQBB")
_LEAD = bytes(16)  # This goes before a stretch, as the library takes offset 0 for a gzip header.
_FAR = 1 << 48


class SeekPoint(NamedTuple):
    """The beginning of a deflate block."""

    offset: int
    """In the unpacked stream."""
    packed_offset: int
    """The first byte that is needed in the file. The top of the file is 0."""
    bits: int
    """How many bits of that byte belong to the block, if not all do."""
    window: bytes
    """The 32 kB that came before, to which the block may refer."""


TOP = SeekPoint(0, 0, 0, b"")


def find_points(start: SeekPoint, packed: bytes) -> list[SeekPoint]:
    """Return the seek points after `start`, given the file's bytes from there on."""
    import indexed_gzip

    with _open_at(start, packed, may_extend=True) as file:
        with suppress(indexed_gzip.ZranError):  # The points before any damage still hold.
            file.seek(_FAR)
        file.export_index(fileobj=(exported := io.BytesIO()))
    exported.seek(0)
    count = _HEADER.unpack(exported.read(_HEADER.size))[-1]
    rows = list(_POINT.iter_unpack(exported.read(count * _POINT.size)))
    lead, points = len(_LEAD) if start.packed_offset else 0, []
    for packed_offset, offset, bits, has_window in rows[:-1]:  # The last only marks the end.
        window = exported.read(WINDOW_BYTES) if has_window else bytes(WINDOW_BYTES)
        first_byte = start.packed_offset + packed_offset - lead - (1 if bits else 0)
        if offset > lead:
            points.append(SeekPoint(start.offset + offset - lead, first_byte, bits, window))
    return points


def inflate(start: SeekPoint, packed: bytes, count: int) -> bytes:
    """Return `count` unpacked bytes from a seek point on, or fewer if the data is damaged."""
    import indexed_gzip

    with _open_at(start, packed, may_extend=False) as file:
        try:
            file.seek(len(_LEAD) if start.packed_offset else 0)
            data: bytes = file.read(count)
        except indexed_gzip.ZranError:
            return b""
    return data


def _open_at(start: SeekPoint, packed: bytes, may_extend: bool) -> Any:
    from indexed_gzip import IndexedGzipFile

    data = _LEAD + packed if start.packed_offset else packed
    options = {"spacing": _SPACING_BYTES, "auto_build": may_extend, "skip_crc_check": True}
    # The raw file is used, as the buffered one would read on beyond the stretch.
    file = IndexedGzipFile(fileobj=io.BytesIO(data), **options).detach()
    if start.packed_offset:
        own = len(_LEAD) + (1 if start.bits else 0), len(_LEAD), start.bits, 1
        file.import_index(fileobj=_index_file(len(data), [(1, 0, 0, 0), own], start.window))
    return file


def _index_file(size_bytes: int, points: Sequence[tuple[int, ...]], window: bytes) -> IO[bytes]:
    header = _HEADER.pack(b"GZIDX", 1, 0, size_bytes, 0, _SPACING_BYTES, WINDOW_BYTES, len(points))
    return io.BytesIO(header + b"".join(_POINT.pack(*each) for each in points) + window)
