"""`array_format: arrow`: arrays, and what a transform adds, as typed Parquet columns.

An array of N axes is a list nested N deep, so a vector is a plain list and a number is a number.
Only the user's transform knows what it gives, so the types come from a few example samples.
"""

import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raypipe.errors import JobError
from raypipe.manifest.arrow import JSON_TEXT, can_hold, field_for, to_array
from raypipe.sample import EXTRAS_COLUMN
from raypipe.shards.records import ARRAY_NAMES, Record, to_npy

EXAMPLE_SAMPLES = 16
ARRAY_FORMAT = b"raypipe.array_format"
TRANSFORM_COLUMNS = b"raypipe.transform_columns"
_LISTS = {b"raypipe.encoding": b"array"}
_NPY = {b"raypipe.encoding": b"npy"}

Values = dict[str, Any]


def is_typed(schema: pa.Schema) -> bool:
    return ARRAY_FORMAT in (schema.metadata or {})


def values_of(record: Record) -> Values:
    """Return a record's values by column. Arrays are numpy's, and JPEG frames stay bytes."""
    values = dict(record)
    for name in values.pop(ARRAY_NAMES):
        if isinstance(values.get(name), bytes):
            values[name] = np.load(io.BytesIO(values[name]))
    for file_name, data in values.pop(EXTRAS_COLUMN, ()):
        name, _, kind = file_name.partition(".")
        values[name] = json.loads(data) if kind == "json" else np.load(io.BytesIO(data))
    return values


def example_of(record: Record) -> Values:
    """Return all that `schema_from` needs of a record, with its arrays emptied."""
    return {
        name: np.zeros([0] * value.ndim, value.dtype) if isinstance(value, np.ndarray) else value
        for name, value in values_of(record).items()
    }


def schema_from(untyped: pa.Schema, examples: Sequence[Values], arrays: list[str]) -> pa.Schema:
    """Return the schema for samples like the examples.

    Args:
        untyped: The job's schema under `array_format: npy`.
        examples: What `example_of` gave for some of the job's samples.
        arrays: The names of the arrays that the spec gives. A transform may have removed some.
    """
    fields = {field.name: field for field in untyped if field.name not in (*arrays, EXTRAS_COLUMN)}
    changed = []
    for name in dict.fromkeys(name for example in examples for name in example):
        values = [example[name] for example in examples if example.get(name) is not None]
        first_array = next((each for each in values if isinstance(each, np.ndarray)), None)
        if first_array is not None:
            fields[name] = _array_field(name, first_array)
        elif name in fields and can_hold(fields[name], values):
            continue
        else:
            fields[name] = _value_field(name, values)
        changed += [] if name in arrays else [name]
    metadata = {
        ARRAY_FORMAT: "arrow",
        TRANSFORM_COLUMNS: json.dumps(changed),
    }
    return pa.schema(fields.values(), metadata=untyped.metadata | metadata)


def _array_field(name: str, array: NDArray[Any]) -> pa.Field:
    if array.dtype.kind not in "biuf":  # Parquet has no type for such things as complex numbers.
        return pa.field(name, pa.binary(), metadata=_NPY)
    kind = pa.from_numpy_dtype(array.dtype)
    for _ in range(array.ndim):
        kind = pa.list_(kind)
    return pa.field(name, kind, metadata=_LISTS)


def _value_field(name: str, values: list[Any]) -> pa.Field:
    field = field_for(name, values)
    if not values or "null" in str(field.type):  # The examples do not show the type.
        return pa.field(name, pa.string(), metadata=JSON_TEXT)
    return field


def dictionary_columns(schema: pa.Schema) -> list[str]:
    """Name the columns of pixels. Without a dictionary, Parquet takes four bytes for each."""
    return [
        field.name + ".list.element" * str(field.type).count("list<")
        for field in schema
        if field.metadata == _LISTS and re.search("uint(8|16)", str(field.type))
    ]


def to_cells(values: Values, schema: pa.Schema) -> list[pa.Array]:
    """Return one row's columns, or raise `JobError` if a value is unlike the examples'."""
    for name in values.keys() - set(schema.names):
        if values[name] is not None:
            raise _misfit(name, values, "has no column, as the example samples lacked it")
    cells = []
    for field in schema:
        value = values.get(field.name)
        if value is None:
            cells.append(pa.nulls(1, field.type))
        elif isinstance(value, np.ndarray) and _array_field(field.name, value).equals(field, True):
            cells.append(
                _to_lists(value) if field.metadata == _LISTS else pa.array([to_npy(value)])
            )
        elif isinstance(value, np.ndarray):
            given = f"{value.dtype} with {value.ndim} axes"
            raise _misfit(field.name, values, f"is {given}, and its column holds {field.type}")
        elif can_hold(field, [value]) and field.metadata != _NPY:
            cells.append(to_array(field, [value]))
        else:
            raise _misfit(
                field.name, values, f"is {value!r:.100}, and its column holds {field.type}"
            )
    return cells


def _misfit(name: str, values: Values, problem: str) -> JobError:
    remedy = "give every sample the same fields and types, or use array_format: npy"
    return JobError(f"the field {name!r} of clip {values['key']} {problem}; {remedy}")


def _to_lists(array: NDArray[Any]) -> pa.Array:
    cell = pa.array(array.reshape(-1))
    for axis in reversed(range(array.ndim)):
        starts = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        cell = pa.ListArray.from_arrays(pa.array(starts, pa.int32()), cell)
    return cell


def empty_shapes(values: Values) -> dict[str, tuple[int, ...]]:
    """Return the shapes that lists cannot show, such as (0, 4) for a clip with no boxes."""
    return {
        name: value.shape
        for name, value in values.items()
        if isinstance(value, np.ndarray) and 0 in value.shape[:-1]
    }


def to_record(row: pa.Table, shapes: Mapping[str, Any], array_names: list[str]) -> Record:
    """Undo `to_cells` for a table of one row. `shapes` has each key's `empty_shapes`."""
    own_shapes = shapes.get(row["key"][0].as_py(), {})
    record: Record = {ARRAY_NAMES: array_names}
    for field, column in zip(row.schema, row.columns, strict=True):
        if column.null_count:
            continue
        if field.metadata == _LISTS:
            record[field.name] = _from_lists(column.chunk(0), own_shapes.get(field.name))
        elif field.metadata == _NPY:
            record[field.name] = np.load(io.BytesIO(column[0].as_py()))
        elif field.metadata == JSON_TEXT:
            record[field.name] = json.loads(column[0].as_py())
        else:
            record[field.name] = column[0].as_py()
    return record


def _from_lists(cell: pa.Array, known_shape: list[int] | None) -> NDArray[Any]:
    shape = []
    while pa.types.is_list(cell.type):
        lists, cell = len(cell), cell.flatten()
        shape.append(len(cell) // max(1, lists))
    array: NDArray[Any] = cell.to_numpy(zero_copy_only=False, writable=True)
    return array.reshape(known_shape or shape)
