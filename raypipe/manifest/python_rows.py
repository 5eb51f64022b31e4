"""Rows that are passed in Python: paths, bytes, dicts, a pandas DataFrame or an Arrow table."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from raypipe.config import ManifestOptions
from raypipe.errors import warn
from raypipe.errors.redaction import without_secrets
from raypipe.manifest import spans
from raypipe.manifest.embedded import bytes_in
from raypipe.manifest.keys import default_key, tell_apart
from raypipe.manifest.table import YOUTUBE_ID_NAMES, Table, find_column
from raypipe.sample import COMPUTED_COLUMNS, Row, rename_reserved
from raypipe.storage.lookup import split_inside
from raypipe.storage.places import VideoPath, path_of_bytes

_BYTES_KEYS = ("path", "bytes", "video", "mp4")
RowLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Mapping[str, Any]


def has_key(given: RowLike) -> bool:
    return isinstance(given, Mapping) and given.get("key") is not None


def as_row(given: RowLike) -> Row:
    """Complete one path or dict. Without a key of its own, it is named after its file and span."""
    given = _with_path_for_bytes(given if isinstance(given, Mapping) else {"path": given})
    if not isinstance(given.get("path"), str | os.PathLike):
        raise TypeError("expected a path, a URL, a video's bytes, or a row with a `path`")
    row = rename_reserved(given, COMPUTED_COLUMNS) | {"path": os.fspath(given["path"])}
    for edge in ("start", "end"):
        if row.get(edge) != row.get(edge):  # NaN, which is how pandas writes a missing value
            del row[edge]
    if not has_key(given):
        path = row["path"]
        name = path.name if isinstance(path, VideoPath) else (split_inside(path) or [path])[-1]
        name = os.path.basename(without_secrets(name))
        row["key"] = default_key(name, row.get("start"), row.get("end"))
    elif isinstance(row["key"], str):
        row["key"] = without_secrets(row["key"])
    return row


def _with_path_for_bytes(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move a video's bytes into the row's `path`, so that they are not copied into the sample."""
    for key in _BYTES_KEYS:
        if (data := bytes_in(cell := given.get(key))) is not None:
            name = (cell if isinstance(cell, dict) else given).get("path")
            path = path_of_bytes(data, name if isinstance(name, str) else None)
            return {each: value for each, value in given.items() if each != key} | {"path": path}
    return given


def as_rows(given: Iterable[RowLike]) -> list[Row]:
    """Complete several. Different files of one name get different keys, and so different draws."""
    items = list(given)
    rows = [as_row(item) for item in items]
    unnamed = [row for row, item in zip(rows, items, strict=True) if not has_key(item)]
    keys = tell_apart(
        [row["key"] for row in unnamed], lambda at: without_secrets(unnamed[at]["path"])
    )
    for row, key in zip(unnamed, keys, strict=True):
        row["key"] = key
    return rows


def unused_times_warning(given: RowLike) -> str | None:
    """Return a warning if a dict has times that are not called `start` and `end`."""
    if not isinstance(given, Mapping):
        return None
    table = Table({str(name): [cell] for name, cell in given.items()}, [0])
    if find_column(table.columns, YOUTUBE_ID_NAMES):  # Its file is cut from the upload already.
        return None
    roles = {edge: edge for edge in ("start", "end") if edge in given}
    if not (names := " and ".join(map(repr, spans.unused_times(table, roles).values()))):
        return None
    return f"the times in {names} are not used; a row's span is its `start` and `end`, in seconds"


def _needs_roles(items: list[Any], options: ManifestOptions) -> bool:
    """Whether these are dicts whose columns have to be renamed, as a manifest file's would be."""
    if not items or not all(isinstance(item, Mapping) for item in items):
        return False
    names = list(map(str, items[0]))
    edges = spans.plain_edges(names, find_column(names, YOUTUBE_ID_NAMES) is not None)
    has_other_pair = all(edges.values()) and list(edges) != list(edges.values())
    is_unclear = "path" not in _with_path_for_bytes(items[0])
    has_spans = spans.spans_column(
        Table.from_records([(0, dict(zip(names, items[0].values(), strict=True)))])
    )
    is_unclear |= bool(has_other_pair or has_spans) and not has_key(items[0])
    return bool(options.columns or options.pattern or is_unclear)


def table_or_items(given: Any, options: ManifestOptions) -> Table | list[RowLike]:
    """Return a table whose columns still need their roles, or else rows that `as_rows` takes."""
    if hasattr(given, "to_pydict"):
        columns = given.to_pydict()
    elif hasattr(given, "notna") and hasattr(given, "columns"):
        columns = given.astype(object).where(given.notna(), None).to_dict("list")
    elif isinstance(given, Mapping):
        raise TypeError("expected a manifest, a table, or a list of rows or paths, not a dict")
    elif _needs_roles(given := list(given), options):
        columns = Table.from_records(enumerate(given)).columns
    else:
        if given and (warning := unused_times_warning(given[0])):
            warn(warning)
        return list(given)
    cells = {str(name): list(map(_plain, column)) for name, column in columns.items()}
    return Table(cells, range(len(given)), "row")


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray) and cell.dtype == object:  # a list that came through pandas
        return [each.tolist() if isinstance(each, np.ndarray) else each for each in cell]
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell
