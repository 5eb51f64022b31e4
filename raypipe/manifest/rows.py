"""Gives a table's columns their roles, and every row its full path and its key."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from raypipe.config import ManifestOptions
from raypipe.config.base import suggestion
from raypipe.manifest import spans
from raypipe.manifest import table as names
from raypipe.manifest.columns import Manifest
from raypipe.manifest.keys import default_key, make_unique, safe_key
from raypipe.manifest.naming import Pattern, dataset_pattern
from raypipe.manifest.table import ManifestProblem, Table, find_column, folded, looks_like_media
from raypipe.sample import COMPUTED_COLUMNS, rename_reserved
from raypipe.storage import locations

_RESERVED = {"key", "path", "label", "start", "end", *COMPUTED_COLUMNS}
_PROBED_ROWS = 50


def manifest_from_listing(base: str, file_names: list[str]) -> Manifest:
    return _with_keys({"path": locations.join_all(base, file_names)}, None, base)


def manifest_from_table(table: Table, base: str, options: ManifestOptions) -> Manifest:
    if not table:
        raise ManifestProblem("it has no rows")
    pattern = _pattern(table, base, options)
    roles = _roles(table, options, pattern)
    if "spans" in roles:
        table = spans.one_row_per_span(table, roles)

    file_names: Iterable[str]
    if pattern:
        file_names = pattern.names(table)
    else:
        file_names = table.convert(roles["path"], functools.partial(_typed_name, base))
    columns: dict[str, list[Any]] = {"path": locations.join_all(base, file_names)}
    if "label" in roles:
        columns["label"] = table.columns[roles["label"]]
    columns |= spans.read_spans(table, roles)
    renamed = rename_reserved(table.columns, _RESERVED.difference(roles.values()))
    columns |= {name: column for name, column in renamed.items() if name not in roles.values()}
    return _with_keys(columns, table.columns[roles["key"]] if "key" in roles else None, base)


def _with_keys(columns: dict[str, list[Any]], given: list[Any] | None, base: str) -> Manifest:
    paths = columns["path"]
    absent = [None] * len(paths)
    starts, ends, chosen = columns.get("start", absent), columns.get("end", absent), given or absent
    prefix = locations.split_options(base)[0].rstrip("/") + "/"

    def relative(path: str) -> str:
        return (path if path[0] == "/" else locations.split_options(path)[0]).removeprefix(prefix)

    keys = [
        default_key(relative(path), start, end) if key in (None, "") else safe_key(str(key))
        for path, start, end, key in zip(paths, starts, ends, chosen, strict=True)
    ]
    make_unique(keys, lambda at: f"{chosen[at]} {relative(paths[at])} {starts[at]} {ends[at]}")
    if given and any(old not in (None, "", new) for old, new in zip(given, keys, strict=True)):
        columns = rename_reserved(columns | {"key": given}, ["key"])
    filled = {name: each for name, each in columns.items() if any(c is not None for c in each)}
    return Manifest({"key": keys, **filled})


def _pattern(table: Table, base: str, options: ManifestOptions) -> Pattern | None:
    if options.pattern is None:
        return None if options.columns.get("path") else dataset_pattern(table, base)
    try:
        pattern = Pattern(options.pattern, table.columns)
    except ValueError as error:
        raise ManifestProblem(f"read.pattern: {error}") from None
    for field, column in (pattern.columns or {"": None}).items():
        if column is None:
            hint = suggestion(field, table.columns)
            raise ManifestProblem(f"read.pattern names no column with {{{field}}}; {hint}")
    return pattern


def _roles(table: Table, options: ManifestOptions, pattern: Pattern | None) -> dict[str, str]:
    """Return which column is the path, key, label, start, end and list of spans."""
    find = functools.partial(find_column, table.columns)
    roles = {
        "path": None if pattern else _path_column(table),
        "key": find(("key",)),
        "label": find(names.LABEL_NAMES),
        "spans": spans.spans_column(table),
    }
    # In a list of YouTube ids the times refer to the upload, and the file is cut from it already.
    has_ids = find(names.YOUTUBE_ID_NAMES) is not None
    edges = spans.plain_edges(table.columns, has_ids)
    named_by = set(pattern.columns.values()) if pattern else set()
    if not (pattern and (has_ids or edges["start"] in named_by)):
        roles |= edges
    for role in options.columns:  # A role that is asked for replaces the others that give its edge.
        if role in spans.TIME_ROLES:
            roles.pop("start" if role.startswith("start") else "end", None)
    for role, name in options.columns.items():
        roles[role] = name and (name if name in table.columns else find((folded(name),)))
        if name and not roles[role]:
            raise ManifestProblem(f"it has no column {name!r}; {suggestion(name, table.columns)}")
    if not (pattern or roles["path"]):
        raise ManifestProblem(
            f"none of its columns ({', '.join(table.columns)}) names a video; "
            "name one `path`, or set read.columns.path or read.pattern"
        )
    found = {role: name for role, name in roles.items() if name}
    is_cut_already = find(names.START_NAMES) in named_by
    if not is_cut_already and not options.columns.keys() & set(spans.TIME_ROLES):
        spans.warn_of_unused_times(table, found)
    return found


def _path_column(table: Table) -> str | None:
    heads = {name: column[:_PROBED_ROWS] for name, column in table.columns.items()}
    with_media = [name for name, cells in heads.items() if any(map(looks_like_media, cells))]
    return (
        find_column(table.columns, ("path",))
        or find_column(with_media, names.PATH_NAMES)
        or (with_media[0] if len(with_media) == 1 else None)
        or find_column(table.columns, names.PATH_NAMES)
    )


def _typed_name(base: str, name: Any) -> str:
    if not isinstance(name, str) or not name.strip() or "\n" in name:
        is_empty = name in (None, "")
        raise ValueError("it names no video" if is_empty else f"{name!r:.80} is not a path")
    if name == "#NAME?":
        raise ValueError("a spreadsheet has turned a name that begins with a dash into #NAME?")
    if "\\" in name and not os.path.exists(locations.join(base, name)):  # typed on Windows
        return name.replace("\\", "/")
    return name
