"""Parquet shards: one row per sample, with arrays in binary columns or else typed ones."""

import base64
import json
import struct
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.arrays import as_lists
from raypipe.errors import ConfigError, warn
from raypipe.manifest import Manifest
from raypipe.manifest.arrow import ARROW_TYPES, can_hold, field_for, json_columns, to_columns
from raypipe.sample import ARRAY_COLUMNS, EXTRAS_COLUMN, Row
from raypipe.shards.formats import typed_columns
from raypipe.shards.records import ARRAY_NAMES, Record, RecordFormat
from raypipe.storage.checked_parquet import CheckedParquet, fill_checksums, reserve_checksums
from raypipe.storage.checksums import DamagedError, Seekable
from raypipe.storage.folder import Folder
from raypipe.storage.output_names import FORMAT_VERSION

_ROW_GROUP_BYTES = 16 << 20  # what a writer or a reader holds at once
_TYPED_ROW_GROUP_BYTES = 2 << 20  # Parquet works through lists value by value, which takes longer.
_VERSION = b"raypipe.format_version"
_OTHER_ARRAYS = b"raypipe.other_arrays"
_EMPTY_SHAPES = b"raypipe.empty_shapes"


def schema_for(manifest: Manifest, stored_as: RecordFormat) -> pa.Schema:
    """Derive the schema from the whole manifest, so that all shards read as one table."""
    own = stored_as.value_types
    computed = {*own, *stored_as.array_names}  # A column of boxes may give way to their array.
    fields = [field_for(name, e) for name, e in manifest.columns.items() if name not in computed]
    fields += [(name, ARROW_TYPES[kind]) for name, kind in own.items()]
    for name in stored_as.array_names:
        fields.append((name, pa.list_(pa.binary()) if stored_as.is_jpeg(name) else pa.binary()))
    if stored_as.has_transform:
        fields.append((EXTRAS_COLUMN, pa.map_(pa.string(), pa.binary())))
    metadata = {_VERSION: str(FORMAT_VERSION)}
    if others := [name for name in stored_as.array_names if name not in ARRAY_COLUMNS]:
        metadata[_OTHER_ARRAYS] = json.dumps(others)
    return pa.schema(fields, metadata=metadata)


def stored_schema(folder: Folder, name: str) -> pa.Schema:
    """Return exactly the schema that a shard was written with. Reading it renames lists' items."""
    with folder.open_ranges(name) as file:
        text = CheckedParquet(file).metadata.metadata[b"ARROW:schema"]
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def continued_schema(earlier: pa.Schema, manifest: Manifest, own: dict[str, type]) -> pa.Schema:
    """Return a schema under which further rows read as one table with the earlier shards.

    Raises:
        ConfigError: A column's new values do not fit its type.
    """
    from_transform = json.loads(earlier.metadata.get(typed_columns.TRANSFORM_COLUMNS, "[]"))
    schema = earlier
    for name, cells in manifest.columns.items():
        if name in own or name in from_transform or name in _array_names(earlier):
            continue
        if name not in earlier.names:
            schema = schema.append(field_for(name, cells))
        elif not can_hold(field := earlier.field(name), cells):
            example = next(cell for cell in cells if not can_hold(field, [cell]))
            cause = f"the column {name!r} holds {field.type}, and a new row has {example!r:.100}"
            raise ConfigError(f"cannot add to the finished shards: {cause}")
    if added := schema.names[len(earlier) :]:
        warn(
            f"the earlier shards lack the columns {', '.join(added)}; see docs/output.md#appending"
        )
    return schema


def _array_names(schema: pa.Schema) -> list[str]:
    return [*ARRAY_COLUMNS, *json.loads((schema.metadata or {}).get(_OTHER_ARRAYS, "[]"))]


def _one_cell(value: Any, kind: pa.DataType) -> pa.Array:
    if kind != pa.binary() or not isinstance(value, bytes):
        return pa.array([value], kind)
    # The array shares the bytes, which `pa.array` would copy.
    offsets = pa.py_buffer(struct.pack("=2i", 0, len(value)))
    return pa.Array.from_buffers(kind, 1, [None, offsets, pa.py_buffer(value)])


class Writer:
    """Gathers records into row groups."""

    def __init__(self, file: IO[bytes], schema: pa.Schema, is_checked: bool) -> None:
        if not is_checked:  # An output of an earlier release goes on as it began.
            version = "3" if typed_columns.is_typed(schema) else "1"
            schema = schema.with_metadata(schema.metadata | {_VERSION: version})
        self._file = file
        self._is_checked = is_checked
        self._row_groups = 0
        self.seal = ""
        self._schema, self._as_json = schema, json_columns(schema)
        self._group: list[pa.RecordBatch] = []
        self._group_bytes = 0
        self._is_typed = typed_columns.is_typed(schema)
        self._empty_shapes: dict[str, Any] = {}
        # Pixels do not compress, and statistics or a dictionary would copy them.
        arrays = _array_names(schema)
        small = [name for name in schema.names if name not in arrays]
        dictionary = typed_columns.dictionary_columns(schema) or False
        options = {"compression": "none", "use_dictionary": dictionary, "write_statistics": small}
        # pyarrow gets a handle of its own, as it copies all that it passes to a Python file.
        self._sink = pa.OSFile(f"/dev/fd/{file.fileno()}", "wb")
        self._writer = pq.ParquetWriter(
            self._sink, schema, write_page_checksum=is_checked, **options
        )

    def add(self, record: Record) -> None:
        # An earlier release stored an array's text in a JSON column, and its output goes on so.
        as_given = [] if self._is_checked else self._as_json
        record = {
            name: value if name in as_given else as_lists(value) for name, value in record.items()
        }
        cells = self._typed_cells(record) if self._is_typed else self._binary_cells(record)
        self._group.append(pa.RecordBatch.from_arrays(cells, schema=self._schema))
        self._group_bytes += self._group[-1].nbytes
        if self._group_bytes >= (_TYPED_ROW_GROUP_BYTES if self._is_typed else _ROW_GROUP_BYTES):
            self._flush()

    def _binary_cells(self, record: Record) -> list[pa.Array]:
        names = record.keys() & self._as_json
        values = record | {name: json.dumps(record[name], default=str) for name in names}
        return [_one_cell(values.get(field.name), field.type) for field in self._schema]

    def _typed_cells(self, record: Record) -> list[pa.Array]:
        values = typed_columns.values_of(record)
        if shapes := typed_columns.empty_shapes(values):
            self._empty_shapes[record["key"]] = shapes
        return typed_columns.to_cells(values, self._schema)

    def _flush(self) -> None:
        group, self._group, self._group_bytes = self._group, [], 0
        if group:
            self._writer.write_table(pa.Table.from_batches(group), row_group_size=len(group))
            self._row_groups += 1

    def close(self) -> None:
        if self._sink.closed:
            return
        with closing(self._sink):
            self._flush()
            if self._empty_shapes:
                self._writer.add_key_value_metadata({_EMPTY_SHAPES: json.dumps(self._empty_shapes)})
            if self._is_checked:
                reserve_checksums(self._writer, self._row_groups)
            self._writer.close()
        if self._is_checked:
            self.seal = fill_checksums(self._file)


def seal_of(file: Seekable) -> str:
    return CheckedParquet(file).checksum


def _open(file: Seekable, seal: str) -> CheckedParquet:
    shard = CheckedParquet(file)
    if shard.checksum != seal:
        raise DamagedError("it has been replaced by another file")
    return shard


def read(file: Seekable, seal: str) -> Iterator[Record]:
    shard = _open(file, seal)
    for group in range(shard.metadata.num_row_groups):
        yield from _to_records(shard, shard.read_row_group(group))


def locate(file: Seekable, seal: str) -> Iterator[tuple[int, int]]:
    """Yield each sample's row group, and its place in that."""
    metadata = _open(file, seal).metadata
    for group in range(metadata.num_row_groups):
        for at in range(metadata.row_group(group).num_rows):
            yield group, at


def read_one(file: Seekable, seal: str, group: int, at: int) -> Record:
    shard = _open(file, seal)
    return next(_to_records(shard, shard.read_row_group(group).slice(at, 1)))


def list_rows(folder: Folder, name: str) -> list[Row]:
    with folder.open_ranges(name) as file:
        shard = pq.ParquetFile(file, page_checksum_verification=True)
        names = [each for each in ("key", "path", "video_key") if each in shard.schema_arrow.names]
        return Manifest(to_columns(shard.read(names, use_threads=False))).rows()


def _to_records(shard: CheckedParquet, rows: pa.Table) -> Iterator[Record]:
    schema = rows.schema
    as_json, arrays = json_columns(schema), _array_names(schema)
    if typed_columns.is_typed(schema):
        shapes = json.loads(shard.metadata.metadata.get(_EMPTY_SHAPES, "{}"))
        for at in range(len(rows)):
            yield typed_columns.to_record(rows.slice(at, 1), shapes, arrays)
        return
    for row in rows.to_pylist():
        yield {ARRAY_NAMES: arrays} | {
            name: json.loads(value) if name in as_json else value
            for name, value in row.items()
            if value is not None
        }
