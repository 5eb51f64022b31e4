"""Parquet shards: one row per sample, with arrays in binary columns."""

import json
import struct
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.manifest import Manifest
from raypipe.manifest.arrow import ARROW_TYPES, field_for, json_columns
from raypipe.sample import ARRAY_COLUMNS, EXTRAS_COLUMN
from raypipe.shards.records import ARRAY_NAMES, FORMAT_VERSION, Record, RecordFormat

_ROW_GROUP_BYTES = 16 << 20  # what a writer or a reader holds at once
_OTHER_ARRAYS = b"raypipe.other_arrays"


def schema_for(manifest: Manifest, stored_as: RecordFormat) -> pa.Schema:
    """Derive the schema from the whole manifest, so that all shards read as one table."""
    own = stored_as.value_types
    fields = [field_for(name, cells) for name, cells in manifest.columns.items() if name not in own]
    fields += [(name, ARROW_TYPES[kind]) for name, kind in own.items()]
    for name in stored_as.array_names:
        fields.append((name, pa.list_(pa.binary()) if stored_as.is_jpeg(name) else pa.binary()))
    if stored_as.has_transform:
        fields.append((EXTRAS_COLUMN, pa.map_(pa.string(), pa.binary())))
    metadata = {b"raypipe.format_version": str(FORMAT_VERSION)}
    if others := [name for name in stored_as.array_names if name not in ARRAY_COLUMNS]:
        metadata[_OTHER_ARRAYS] = json.dumps(others)
    return pa.schema(fields, metadata=metadata)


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

    def __init__(self, file: IO[bytes], schema: pa.Schema) -> None:
        self._schema, self._as_json = schema, json_columns(schema)
        self._group: list[pa.RecordBatch] = []
        self._group_bytes = 0
        # Pixels do not compress, and statistics or a dictionary would copy them.
        arrays = _array_names(schema)
        small = [name for name in schema.names if name not in arrays]
        options = {"compression": "none", "use_dictionary": False, "write_statistics": small}
        # pyarrow gets a handle of its own, as it copies all that it passes to a Python file.
        self._sink = pa.OSFile(f"/dev/fd/{file.fileno()}", "wb")
        self._writer = pq.ParquetWriter(self._sink, schema, **options)

    def add(self, record: Record) -> None:
        names = record.keys() & self._as_json
        texts = {name: json.dumps(record[name], default=str) for name in names}
        cells = record | texts
        columns = [_one_cell(cells.get(field.name), field.type) for field in self._schema]
        self._group.append(pa.RecordBatch.from_arrays(columns, schema=self._schema))
        self._group_bytes += self._group[-1].nbytes
        if self._group_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        group, self._group, self._group_bytes = self._group, [], 0
        if group:
            self._writer.write_table(pa.Table.from_batches(group))

    def close(self) -> None:
        with closing(self._sink):
            self._flush()
            self._writer.close()


def read(file: IO[bytes]) -> Iterator[Record]:
    shard = pq.ParquetFile(file, pre_buffer=False)
    as_json, arrays = json_columns(shard.schema_arrow), _array_names(shard.schema_arrow)
    for group in range(shard.num_row_groups):
        for row in shard.read_row_group(group, use_threads=False).to_pylist():
            yield {ARRAY_NAMES: arrays} | {
                name: json.loads(value) if name in as_json else value
                for name, value in row.items()
                if value is not None
            }
