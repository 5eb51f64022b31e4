"""A manifest's columns in Arrow, with every value kept."""

import json
from collections import deque
from typing import Any

import pyarrow as pa

from raypipe.arrays import as_lists
from raypipe.storage.places import VideoPath

JSON_TEXT = {b"raypipe.encoding": b"json"}
ARROW_TYPES = {float: pa.float64(), int: pa.int64(), str: pa.string(), bool: pa.bool_()}


def field_for(name: str, values: list[Any]) -> pa.Field:
    """Give a column its own type if that keeps every value, and otherwise store JSON text."""
    try:
        if set(map(type, values)) <= {str, VideoPath, type(None)}:
            deque(map(str.encode, filter(None, values)), maxlen=0)  # a path need not be UTF-8
            return pa.field(name, pa.string())
        values = list(map(as_lists, values))
        array = pa.array(values)
        if "struct<>" not in str(array.type) and all(map(_same, array.to_pylist(), values)):
            return pa.field(name, array.type)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        pass
    return pa.field(name, pa.string(), metadata=JSON_TEXT)


def can_hold(field: pa.Field, values: list[Any]) -> bool:
    """Whether a column of this field would give these values back unchanged."""
    values = list(map(as_lists, values))
    try:
        return field.metadata == JSON_TEXT or _same_items(
            pa.array(values, field.type).to_pylist(), values
        )
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        return False


def _same_items(stored: Any, given: Any) -> bool:
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(_same_items, stored, given))
    return _same(stored, given)


def _same(stored: Any, given: Any) -> bool:
    return bool(stored == given or (stored != stored and given != given))  # NaN equals NaN here


def json_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.metadata == JSON_TEXT]


def to_array(field: pa.Field, cells: list[Any]) -> pa.Array:
    """Convert a column, or some of it, to the field that `field_for` gave."""
    cells = list(map(as_lists, cells))
    if field.metadata == JSON_TEXT:
        cells = [None if cell is None else json.dumps(cell, default=str) for cell in cells]
    return pa.array(cells, field.type)


def to_columns(table: pa.Table) -> dict[str, list[Any]]:
    """Undo `to_array` for every column."""
    columns: dict[str, list[Any]] = table.to_pydict()
    for name in json_columns(table.schema):
        columns[name] = [None if text is None else json.loads(text) for text in columns[name]]
    return columns
