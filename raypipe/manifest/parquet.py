"""Parquet files as manifests. If they hold the videos' bytes, those are not read here."""

import itertools
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe import limits
from raypipe.config import ManifestOptions
from raypipe.errors import StorageError, warn
from raypipe.manifest.arrow import to_columns
from raypipe.manifest.embedded import (
    further_file_columns,
    video_column,
    video_names,
    with_named_files,
)
from raypipe.manifest.roots import Root
from raypipe.manifest.table import LOCATED, ManifestProblem, Needs, Table, check_size, shared
from raypipe.storage import lfs, locations
from raypipe.storage.cells import Cell
from raypipe.storage.places import Unavailable, VideoPath
from raypipe.storage.random_access import Listed, RandomAccessFile

_PARALLEL_FILES = 8
_MAX_OTHER_CELL_BYTES = 16_000
_SMALL_CHUNK_BYTES = 1 << 20
_BATCH_ROWS = 16
_POINTER_BYTES = 1024
_PROBED_ROWS = 32


class _DamagedError(ManifestProblem):
    pass


def read_parquet_files(
    files: list[str], root: Root, options: ManifestOptions, needs: Needs
) -> Table:
    """Read files as one table. Among files of videos, a damaged one becomes a row that fails."""

    def read(location: str) -> tuple[Table, list[str]] | _DamagedError:
        try:
            with RandomAccessFile(location) as file, _reading():
                return _read_file(file, root, options, needs)
        except _DamagedError as error:
            return error

    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        results = list(threads.map(read, files))
    good = [each for each in results if not isinstance(each, _DamagedError)]
    embeds = {LOCATED in table.columns for table, _ in good if table}
    if len(embeds) > 1:
        raise ManifestProblem("only some of its files hold videos; give a glob of just those")
    tables = []
    for location, result in zip(files, results, strict=True):
        if not isinstance(result, _DamagedError):
            tables.append(result[0])
        elif embeds == {True}:
            warn(f"{location}: {result}")
            lost = Unavailable("unreadable", f"all its rows are lost: {result}", location)
            tables.append(Table({LOCATED: [VideoPath.of(location, lost, _stem(location))]}, [1]))
        else:
            raise ManifestProblem(f"{location}: {result}" if len(files) > 1 else result)
    if left_out := sorted({name for _, names in good for name in names}):
        warn(f"the large binary columns {', '.join(left_out)} are left out of the samples")
    return Table.joined(tables)


def read_whole_parquet(file: IO[bytes]) -> Table:
    """Read every column, for a file that can be read only once."""
    with _reading():
        parquet = _Parquet(file)
        return parquet.read(parquet.names)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (StorageError, FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise _DamagedError(f"cannot read it as Parquet: {error}") from None


def _read_file(
    file: RandomAccessFile, root: Root, options: ManifestOptions, needs: Needs
) -> tuple[Table, list[str]]:
    """Return the table, and the names of the columns that are too large to pass on."""
    if file.size_bytes < _POINTER_BYTES and lfs.is_lfs_pointer(file.read_at(0, _POINTER_BYTES)):
        raise _DamagedError(lfs.POINTER_CAUSE)
    parquet = _Parquet(file)
    binary = [name for name in parquet.names if parquet.holds_bytes(name)]
    others = parquet.read([name for name in parquet.names if name not in binary])
    column = None if parquet.is_shard else video_column(binary, others, root, options, needs)
    limit_bytes = _MAX_OTHER_CELL_BYTES * len(others)
    further = further_file_columns(binary, options, needs)
    rest = [name for name in binary if name != column and name not in further]
    left_out = [name for name in rest if column and parquet.size_bytes([name]) > limit_bytes]
    found = others.columns | parquet.read([name for name in rest if name not in left_out]).columns
    columns = {name: found[name] for name in parquet.names if name in found}
    for name in filter(parquet.is_struct_of_paths, list(columns)):
        columns[name] = [cell and cell["path"] for cell in columns[name]]
    for name in further:
        columns[name] = _cells_of(file, name, [None] * len(others))
    if column:
        own = parquet.paths_in(column)
        paths = _cells_of(file, column, video_names(others, own, needs))
        if own and any(own):
            without_bytes = parquet.rows_without_bytes(column, own, root)
            paths = with_named_files(paths, own, without_bytes, root, options)
        columns[LOCATED] = paths
    return Table(columns, others.lines, "row"), left_out


def _cells_of(file: RandomAccessFile, column: str, names: list[str | None]) -> list[str]:
    """Return a path for each row of a binary column. `names` says what each file is called."""
    stem = _stem(file.location)
    listed = Listed(file.version)
    paths: list[str] = []
    for row, name in enumerate(names):
        text = f"{file.location}{locations.INSIDE}{column}/{row}"
        cell = Cell(file.location, listed, column, row)
        paths.append(VideoPath.of(text, cell, name or f"{stem}_{row}.video"))
    return paths


def _stem(location: str) -> str:
    return posixpath.splitext(posixpath.basename(locations.split_options(location)[0]))[0]


class _Parquet:
    """One open file, with what its footer says of each column."""

    def __init__(self, file: Any) -> None:
        self._file = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        metadata, self._schema = self._file.metadata, self._file.schema_arrow
        check_size(metadata.num_rows, metadata.num_columns)
        self.names = [name for name in self._schema.names if not name.startswith("__index_level_")]
        self.is_shard = b"raypipe.format_version" in (self._schema.metadata or {})
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._chunks = [group.column(at) for group in groups for at in range(group.num_columns)]

    def size_bytes(self, names: list[str]) -> int:
        wanted = set(names)
        return sum(
            chunk.total_uncompressed_size
            for chunk in self._chunks
            if not wanted.isdisjoint([chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]])
        )

    def _field_names(self, name: str) -> set[str]:
        kind = self._schema.field(name).type
        return {field.name for field in kind} if pa.types.is_struct(kind) else set()

    def holds_bytes(self, name: str) -> bool:
        kind = self._schema.field(name).type
        if "bytes" in self._field_names(name):
            kind = kind.field("bytes").type
        is_binary = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
        return is_binary and not self.is_struct_of_paths(name)

    def is_struct_of_paths(self, name: str) -> bool:
        """Whether a column of `{bytes, path}` has no bytes in any row, and only names files."""
        if self._field_names(name) != {"bytes", "path"}:
            return False
        chunks = [chunk for chunk in self._chunks if chunk.path_in_schema == f"{name}.bytes"]
        is_null = pa.types.is_null(self._schema.field(name).type.field("bytes").type)
        return is_null or all(
            e.statistics and e.statistics.null_count == e.num_values for e in chunks
        )

    def paths_in(self, name: str) -> list[Any] | None:
        if "path" not in self._field_names(name):
            return None
        return [cell and cell["path"] for cell in self.read([f"{name}.path"]).columns[name]]

    def rows_without_bytes(self, name: str, paths: list[Any], root: Root) -> list[int]:
        """Return the rows whose struct has no bytes. Few files need more than their footer."""
        leaf = f"{name}.bytes"
        chunks = [chunk for chunk in self._chunks if chunk.path_in_schema == leaf]
        rows: list[int] = []
        first = 0
        for group, chunk in enumerate(chunks):
            own = range(first, first + chunk.num_values)
            first = own.stop
            if chunk.statistics and chunk.statistics.has_null_count:
                may_lack_some = chunk.statistics.null_count > 0
            elif chunk.total_uncompressed_size < _SMALL_CHUNK_BYTES:
                may_lack_some = True
            else:  # Reading all the videos is worth it only if any is also a file.
                some = paths[own.start : own.stop : max(1, len(own) // _PROBED_ROWS)]
                may_lack_some = root.has_any(filter(None, some))
            if may_lack_some:
                batches = self._file.iter_batches(_BATCH_ROWS, [group], [leaf], use_threads=False)
                are_null = (e.column(0).flatten()[0].is_null().to_pylist() for e in batches)
                rows += itertools.compress(own, itertools.chain.from_iterable(are_null))
        return rows

    def read(self, names: list[str]) -> Table:
        if self.size_bytes(names) > limits.MAX_MANIFEST_BYTES:
            limit = f"the limit of {limits.MAX_MANIFEST_BYTES:,} bytes"
            raise ManifestProblem(f"it unpacks to over {limit}")
        table = self._file.read(names, use_threads=False)
        columns = {name: shared(cells) for name, cells in to_columns(table).items()}
        return Table(columns, range(1, self._file.metadata.num_rows + 1), "row")
