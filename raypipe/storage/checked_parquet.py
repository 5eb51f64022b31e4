"""Parquet files in which every byte has a checksum. Other readers see ordinary files.

Parquet's own checksums cover only the contents of pages. A flipped bit in a page's header, or in
the footer, can still rename a column or change its values. So the footer's metadata also has a
CRC-32 of the footer itself, followed by one for each row group.
"""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.storage.checksums import (
    DIGITS,
    UNSET,
    DamagedError,
    Seekable,
    crc32,
    crc32_around,
    read_at,
    size_of,
)

_KEY = b"raypipe.checksums"
_MARK = b"raypipe crc32:"
_MAGIC = b"PAR1"
_TAIL = struct.Struct("<I4s")


def reserve_checksums(writer: pq.ParquetWriter, row_groups: int) -> None:
    """Make room in the footer. Call this just before closing, and `fill_checksums` just after."""
    writer.add_key_value_metadata({_KEY: _MARK + UNSET.encode() * (1 + row_groups)})


def fill_checksums(file: IO[bytes]) -> str:
    """Write the checksums into a finished file. Return the footer's, which stands for all."""
    size_bytes = size_of(file)
    footer = _read_footer(file, size_bytes)
    footer_start = size_bytes - len(footer)
    ranges = _row_group_ranges(_parse(footer), footer_start)
    groups = (read_at(file, start, stop - start) for start, stop in ranges)
    of_groups = "".join(map(crc32, groups)).encode()
    own_offset = footer.rindex(_MARK) + len(_MARK)
    groups_offset = own_offset + DIGITS
    footer = footer[:groups_offset] + of_groups + footer[groups_offset + len(of_groups) :]
    own = crc32_around(footer, own_offset)
    file.seek(footer_start + own_offset)
    file.write(own.encode() + of_groups)
    file.flush()
    return own


class CheckedParquet:
    """Reads a file a row group at a time, or raises `DamagedError`.

    Attributes:
        metadata: The parsed footer.
        checksum: That of the footer, which stands for the whole file. It is "" for a file without
            any, of which only the pages' own checksums can be checked.
    """

    def __init__(self, file: Seekable) -> None:
        self._file = file
        self._size_bytes = size_bytes = size_of(file)
        footer = _read_footer(file, size_bytes)
        self.checksum = ""
        # This comes before parsing, as pyarrow aborts the process on some damaged footers.
        if _MARK in footer:
            own_offset = footer.rindex(_MARK) + len(_MARK)
            self.checksum = crc32_around(footer, own_offset)
            if not footer.startswith(self.checksum.encode(), own_offset):
                raise DamagedError("its footer does not match its checksum")
        elif _KEY in footer:
            raise DamagedError("its footer does not match its checksum")
        with _arrow_errors_as_damage():
            self.metadata = _parse(footer)
        if self.checksum:
            self._ranges = _row_group_ranges(self.metadata, size_bytes - len(footer))
            self._group_checksums = self.metadata.metadata[_KEY][len(_MARK) + DIGITS :].decode()

    def read_row_group(self, number: int) -> pa.Table:
        source: Seekable = self._file
        if self.checksum:
            start, stop = self._ranges[number]
            data = read_at(self._file, start, stop - start)
            if not self._group_checksums.startswith(crc32(data), number * DIGITS):
                raise DamagedError(f"its row group {number} does not match its checksum")
            source = _OneRange(data, start, self._size_bytes)
        with _arrow_errors_as_damage():
            file = pq.ParquetFile(
                source,
                metadata=self.metadata,
                pre_buffer=False,
                page_checksum_verification=not self.checksum,
            )
            return file.read_row_group(number, use_threads=False)

    def read_whole(self) -> pa.Table:
        groups = range(self.metadata.num_row_groups)
        tables = [self.read_row_group(at) for at in groups if self.metadata.row_group(at).num_rows]
        return pa.concat_tables(tables or [self.metadata.schema.to_arrow_schema().empty_table()])


class _OneRange(io.RawIOBase):
    """A file of which one range is in memory, so that pyarrow parses the checked bytes."""

    def __init__(self, data: bytes, start: int, size_bytes: int) -> None:
        self._data = memoryview(data)
        self._start = start
        self._size_bytes = size_bytes
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size_bytes)[whence]
        return self._offset

    def read(self, count: int = -1) -> Any:
        at = self._offset - self._start
        piece = self._data[at : at + count]
        self._offset += len(piece)
        return piece


@contextmanager
def _arrow_errors_as_damage() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, IndexError) as error:
        # pyarrow reports bad data as a plain `OSError`, and passes on those of the storage.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise DamagedError(f"it cannot be parsed ({' '.join(str(error).split())})") from None


def _read_footer(file: Seekable, size_bytes: int) -> bytes:
    """Return the metadata, with the length and the magic word that follow it."""
    if size_bytes >= len(_MAGIC) + _TAIL.size:
        metadata_bytes, magic = _TAIL.unpack(read_at(file, size_bytes - _TAIL.size, _TAIL.size))
        footer_bytes = metadata_bytes + _TAIL.size
        if magic == _MAGIC and footer_bytes < size_bytes:
            return read_at(file, size_bytes - footer_bytes, footer_bytes)
    raise DamagedError("it is cut short, or its end is damaged")


def _parse(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(_MAGIC + footer))


def _row_group_ranges(metadata: pq.FileMetaData, footer_start: int) -> list[tuple[int, int]]:
    starts = []
    for number in range(metadata.num_row_groups):
        chunk = metadata.row_group(number).column(0)
        starts.append(chunk.dictionary_page_offset or chunk.data_page_offset)
    return list(pairwise([*starts, footer_start]))
