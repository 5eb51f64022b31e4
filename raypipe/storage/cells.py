"""Videos that are stored as bytes in a Parquet column."""

import functools
import io
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from raypipe import heartbeat, limits
from raypipe.errors import DecodeError
from raypipe.storage.random_access import Listed, RandomAccessFile, open_listed

_BATCH_BYTES = 16 << 20
_READ_BYTES = 1 << 20
_lock = threading.Lock()


class Cell(NamedTuple):
    """One row's value in a binary column, or in the `bytes` field of a struct column."""

    file: str
    listed: Listed
    column: str
    row: int

    @property
    def stamp(self) -> str:
        return self.listed.version and f"{self.listed.version} {self.column} {self.row}"

    def open(self, path: str) -> IO[bytes]:
        import pyarrow

        version = self.listed.version
        try:
            with _lock:
                data = _open_column(self.file, version, self.column, os.getpid()).read(self.row)
        except _TooLargeError as error:
            raise DecodeError("too-large", path, str(error)) from None
        except (pyarrow.ArrowException, OSError, LookupError) as error:
            _open_column.cache_clear()
            open_listed(self.file, version).check_unchanged(self.listed)
            # pyarrow reports damaged data as a plain OSError, and passes on those of the storage.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            cause = f"its Parquet file cannot give it: {' '.join(str(error).split())}"
            raise DecodeError("unreadable", path, cause) from None
        open_listed(self.file, version).check_unchanged(self.listed)
        if data is None:
            raise DecodeError("missing", path, "its cell holds no bytes")
        return io.BytesIO(data)


class _TooLargeError(Exception):
    pass


class _Column:
    """Parquet can only be read onwards from the start of a row group, so this keeps its place."""

    def __init__(self, location: str, column: str) -> None:
        import pyarrow.parquet

        self._file = pyarrow.parquet.ParquetFile(
            RandomAccessFile(location),
            buffer_size=_READ_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self._is_struct = self._file.schema_arrow.field(column).type.num_fields > 0
        self._leaf = f"{column}.bytes" if self._is_struct else column
        self._unread_rows = range(0)
        self._batches: Iterator[Any] = iter(())
        # Threads ask for neighbouring rows in any order, so the batch before the last stays too.
        self._recent: deque[tuple[range, Any]] = deque(maxlen=2)

    def read(self, row: int) -> bytes | None:
        while not any(row in rows for rows, _ in self._recent):
            if row not in self._unread_rows:
                self._start_group_of(row)
            heartbeat.beat()
            if (batch := next(self._batches, None)) is None:
                raise LookupError("its row group stops early")
            self._recent.append((self._unread_rows[: len(batch)], batch.column(0)))
            self._unread_rows = self._unread_rows[len(batch) :]
        rows, values = next(each for each in self._recent if row in each[0])
        value = values[row - rows.start].as_py()
        data = value["bytes"] if value and self._is_struct else value
        if not isinstance(data, bytes | None):
            raise LookupError(f"its column {self._leaf} does not hold bytes")
        return data

    def _start_group_of(self, row: int) -> None:
        first = 0
        for number in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(number)
            if row < first + group.num_rows:
                break
            first += group.num_rows
        else:
            raise LookupError(f"it has only {first:,} rows")
        chunks = map(group.column, range(group.num_columns))
        chunk = next((each for each in chunks if each.path_in_schema == self._leaf), None)
        if chunk is None:
            raise LookupError(f"it has no column {self._leaf}")
        size_bytes = chunk.total_uncompressed_size
        if cause := limits.why_too_expanded(size_bytes, chunk.total_compressed_size):
            raise _TooLargeError(f"its row group {cause}")
        batch_rows = max(1, _BATCH_BYTES * group.num_rows // max(1, size_bytes))
        self._unread_rows = range(first, first + group.num_rows)
        self._batches = self._file.iter_batches(
            min(batch_rows, group.num_rows), [number], [self._leaf], use_threads=False
        )


@functools.lru_cache(2)
def _open_column(location: str, version: str, column: str, process_id: int) -> _Column:
    return _Column(location, column)
