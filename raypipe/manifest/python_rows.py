"""Rows that are passed in Python: paths, bytes, dicts, a pandas DataFrame or an Arrow table."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raypipe.config import ManifestOptions
from raypipe.errors import warn
from raypipe.errors.redaction import may_hold_secrets
from raypipe.manifest import spans
from raypipe.manifest.columns import Manifest
from raypipe.manifest.embedded import bytes_in
from raypipe.manifest.keys import (
    HASHED_LINKS,
    LINKS_OF_0_2,
    LinkRule,
    default_key,
    make_unique,
    safe_key,
    tell_apart,
)
from raypipe.manifest.rows import folder_name, locate_column
from raypipe.manifest.table import YOUTUBE_ID_NAMES, Needs, Table, find_column
from raypipe.sample import COMPUTED_COLUMNS, ClipRequest, Row, rename_reserved
from raypipe.storage.lookup import split_inside
from raypipe.storage.places import VideoPath, path_of_bytes

_BYTES_KEYS = ("path", "bytes", "video", "mp4")
RowLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Mapping[str, Any]


def has_key(given: RowLike) -> bool:
    return isinstance(given, Mapping) and given.get("key") is not None


def request_for(given: RowLike, epoch: int = 0) -> ClipRequest:
    """Return the request for one row, with the random draws that it has in a list of its own."""
    row = _as_row(given)
    return ClipRequest(row, epoch, safe_key(row["key"]))


def manifest_from_list(
    items: list[RowLike],
    locate: Callable[[list[str]], list[str]],
    *,
    file_columns: Collection[str],
    label_from_folder: bool,
    has_root: bool,
) -> Manifest:
    """Read paths and dicts whose columns already have the names that raypipe uses.

    Args:
        items: The rows.
        locate: Turns the rows' paths into full ones.
        file_columns: The columns other than `path` that may name files.
        label_from_folder: As in `ManifestOptions`.
        has_root: Whether the caller has named a root. If not, a path also works as it was given.
    """
    if not items:
        return Manifest({"key": [], "path": []})
    as_given: defaultdict[str, dict[int, Any]] = defaultdict(dict)

    def complete(number: int, item: RowLike) -> tuple[int, Row]:
        row = _as_row(item)
        if label_from_folder:
            row["label"] = ""  # This holds the column's place until the full paths are known.
        for name, cell in row.items():
            if cell is None:
                as_given[name][number] = None
        return number, row

    columns = Table.from_records(map(complete, range(len(items)), items)).columns
    listed_paths = columns["path"]
    listed_keys = _with_namesakes_told_apart(columns["key"], listed_paths, items)
    paths = locate(listed_paths)
    keys = _safe_unique_keys(listed_keys, paths)
    del columns["key"]  # It comes first, wherever the dicts have it.
    columns = {"key": keys, **columns, "path": paths}
    for name in columns.keys() & file_columns:
        table = Table({name: list(map(_plain, columns[name]))}, range(len(items)), "row")
        columns[name] = locate_column(table, name, "", locate)
    if label_from_folder:
        columns["label"] = list(map(folder_name, paths))

    for number, item in enumerate(items):
        if has_key(item) and listed_keys[number] != keys[number]:
            as_given["key"][number] = listed_keys[number]
        if not has_root and listed_paths[number] != paths[number]:
            as_given["path"][number] = listed_paths[number]
    manifest = Manifest(columns, as_given=dict(as_given), listed_keys=_if_other(listed_keys, keys))
    if not any(map(may_hold_secrets, paths)):
        return manifest
    listed_keys = [_as_row(item, LINKS_OF_0_2)["key"] for item in items]
    listed_keys = _with_namesakes_told_apart(listed_keys, listed_paths, items, LINKS_OF_0_2)
    keys = _safe_unique_keys(listed_keys, paths, LINKS_OF_0_2)
    return replace(manifest, keys_of_0_2=keys, listed_keys_of_0_2=_if_other(listed_keys, keys))


def _if_other(listed_keys: list[Any], keys: list[str]) -> list[str] | None:
    return None if listed_keys == keys else list(map(str, listed_keys))


def as_if_listed(manifest: Manifest) -> Manifest:
    """Return a Python table's rows as they are read from a list of dicts.

    The columns come in the order in which the rows first fill them. Shards store that order, so it
    has to stay the same for a job to resume.
    """

    def first_filled_row(name: str) -> int:
        cells = manifest.columns[name]
        return next(number for number, cell in enumerate(cells) if cell is not None)

    names = sorted(manifest.columns, key=first_filled_row)
    columns = {name: manifest.columns[name] for name in names}
    columns["key"] = _safe_unique_keys(columns["key"], columns["path"])
    earlier = manifest.keys_of_0_2
    earlier = earlier and _safe_unique_keys(earlier, columns["path"], LINKS_OF_0_2)
    return Manifest(columns, keys_of_0_2=earlier, new_columns=manifest.new_columns)


def _safe_unique_keys(
    listed_keys: list[Any], paths: list[str], rule: LinkRule = HASHED_LINKS
) -> list[str]:
    keys = list(map(safe_key, listed_keys))
    make_unique(keys, lambda at: f"{listed_keys[at]} {''.join(rule.split(paths[at]))}")
    return keys


def _with_namesakes_told_apart(
    keys: list[Any], paths: list[str], items: list[RowLike], rule: LinkRule = HASHED_LINKS
) -> list[Any]:
    """Add a hash to the keys that different files have got from one file name."""
    unnamed = [number for number, item in enumerate(items) if not has_key(item)]
    default_keys = [keys[number] for number in unnamed]
    told_apart = tell_apart(default_keys, lambda at: "".join(rule.split(paths[unnamed[at]])))
    keys = list(keys)
    for number, key in zip(unnamed, told_apart, strict=True):
        keys[number] = key
    return keys


def _as_row(given: RowLike, rule: LinkRule = HASHED_LINKS) -> Row:
    """Complete one path or dict. Without a key of its own, it is named after its file and span."""
    if not isinstance(given, Mapping):
        given = {"path": given}
    given = _with_path_for_bytes(given)
    if not isinstance(given.get("path"), str | os.PathLike):
        raise TypeError("expected a path, a URL, a video's bytes, or a row with a `path`")
    row = rename_reserved(given, COMPUTED_COLUMNS)
    row["path"] = os.fspath(given["path"])
    for edge in ("start", "end"):
        if row.get(edge) != row.get(edge):  # NaN, which is how pandas writes a missing value
            del row[edge]
    if not has_key(given):
        name, link_hash = rule.split(_own_name(row["path"]))
        start, end = row.get("start"), row.get("end")
        row["key"] = default_key(os.path.basename(name), start, end, link_hash)
    elif isinstance(row["key"], str):
        row["key"] = rule.own_key(row["key"], row["path"])
    return row


def _own_name(path: str) -> str:
    """Return the video's own name, which for a member of an archive is not the archive's."""
    name = path
    if isinstance(path, VideoPath):
        name = path.name
    elif inside := split_inside(path):
        _, name = inside
    return name


def _with_path_for_bytes(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move a video's bytes into the row's `path`, so that they are not copied into the sample."""
    for key in _BYTES_KEYS:
        cell = given.get(key)
        data = bytes_in(cell)
        if data is None:
            continue
        # Hugging Face keeps a video as a dict of its `bytes` and its `path`.
        holder = cell if isinstance(cell, dict) else given
        name = holder.get("path")
        if not isinstance(name, str):
            name = None
        row = dict(given)
        del row[key]
        row["path"] = path_of_bytes(data, name)
        return row
    return given


def unused_times_warning(given: RowLike, spec_columns: Collection[str] = ()) -> str | None:
    """Return a warning if a dict has times that are not called `start` and `end`."""
    if not isinstance(given, Mapping):
        return None
    table = _one_row_table(given).without(spec_columns)
    if find_column(table.columns, YOUTUBE_ID_NAMES):  # Its file is cut from the upload already.
        return None
    roles = {edge: edge for edge in ("start", "end") if edge in given}
    unused = spans.unused_times(table, roles)
    if not unused:
        return None
    names = " and ".join(map(repr, unused.values()))
    return f"the times in {names} are not used; a row's span is its `start` and `end`, in seconds"


def _one_row_table(given: Mapping[str, Any]) -> Table:
    return Table({str(name): [cell] for name, cell in given.items()}, [0])


def _needs_roles(items: list[Any], options: ManifestOptions, needs: Needs) -> bool:
    """Whether these are dicts whose columns have to be renamed, as a manifest file's would be."""
    if not items or not all(isinstance(item, Mapping) for item in items):
        return False
    first = items[0]
    if options.columns or options.pattern or "path" not in _with_path_for_bytes(first):
        return True
    if has_key(first):  # Such are the rows that `read_manifest` gives, whose spans are settled.
        return False
    if options.dataset:
        return True
    table = _one_row_table(first).without(needs.spec_columns)
    has_youtube_ids = find_column(table.columns, YOUTUBE_ID_NAMES) is not None
    edges = spans.plain_edges(list(table.columns), has_youtube_ids)
    has_other_pair = all(edges.values()) and list(edges) != list(edges.values())
    return has_other_pair or spans.spans_column(table) is not None


def table_or_items(given: Any, options: ManifestOptions, needs: Needs) -> Table | list[RowLike]:
    """Return a table whose columns still need their roles, or else a list that needs none."""
    if hasattr(given, "to_pydict"):  # an Arrow table
        return _table_of(given.to_pydict(), len(given))
    if hasattr(given, "notna") and hasattr(given, "columns"):  # a DataFrame
        with_none_for_nan = given.astype(object).where(given.notna(), None)
        return _table_of(with_none_for_nan.to_dict("list"), len(given))
    if isinstance(given, Mapping):
        raise TypeError("expected a manifest, a table, or a list of rows or paths, not a dict")
    items = list(given)
    if _needs_roles(items, options, needs):
        return _table_of(Table.from_records(enumerate(items)).columns, len(items))
    if items and (warning := unused_times_warning(items[0], needs.spec_columns)):
        warn(warning)
    return items


def _table_of(columns: Mapping[Any, list[Any]], row_count: int) -> Table:
    plain = {str(name): list(map(_plain, cells)) for name, cells in columns.items()}
    return Table(plain, range(row_count), "row")


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray) and cell.dtype == object:  # a list that came through pandas
        return [each.tolist() if isinstance(each, np.ndarray) else each for each in cell]
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    return cell
