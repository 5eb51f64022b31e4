"""Gives a table's columns their roles, and every row its full path and its key."""

import functools
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from raypipe.config import ManifestOptions
from raypipe.config.base import suggestion
from raypipe.manifest import table as names
from raypipe.manifest.columns import Manifest
from raypipe.manifest.keys import default_key, make_unique, safe_key
from raypipe.manifest.naming import Pattern, dataset_pattern, find_column
from raypipe.manifest.numbers import decimal_mark, parse_seconds
from raypipe.manifest.table import ManifestProblem, Table, folded, looks_like_media
from raypipe.sample import COMPUTED_COLUMNS, Row, rename_reserved
from raypipe.storage import locations

RowLike = str | os.PathLike[str] | Mapping[str, Any]
_RESERVED = {"key", "path", "label", "start", "end", *COMPUTED_COLUMNS}
_PROBED_ROWS = 50


def as_row(given: RowLike) -> Row:
    """Complete a path or a row that was passed in Python, as a manifest's row would be."""
    given = given if isinstance(given, Mapping) else {"path": given}
    if not isinstance(given.get("path"), str | os.PathLike):
        raise TypeError("expected a path, a URL, or a row with a `path`")
    row = rename_reserved(given, COMPUTED_COLUMNS) | {"path": os.fspath(given["path"])}
    for edge in ("start", "end"):
        if row.get(edge) != row.get(edge):  # NaN, which is how pandas writes a missing value
            del row[edge]
    if row.get("key") is None:
        row["key"] = default_key(os.path.basename(row["path"]), row.get("start"), row.get("end"))
    return row


def manifest_from_listing(base: str, file_names: list[str]) -> Manifest:
    return _with_keys({"path": locations.join_all(base, file_names)}, None, base)


def manifest_from_table(table: Table, base: str, options: ManifestOptions) -> Manifest:
    if not table:
        raise ManifestProblem("it has no rows")
    pattern = _pattern(table, base, options)
    roles = _roles(table, options, pattern)
    if "spans" in roles:
        table = _one_row_per_span(table, roles)

    file_names: Iterable[str]
    if pattern:
        file_names = pattern.names(table)
    else:
        file_names = table.convert(roles["path"], functools.partial(_typed_name, base))
    columns: dict[str, list[Any]] = {"path": locations.join_all(base, file_names)}
    if "label" in roles:
        columns["label"] = table.columns[roles["label"]]
    edges = {edge: roles[edge] for edge in ("start", "end") if edge in roles}
    cells = itertools.chain.from_iterable(table.columns[name] for name in edges.values())
    to_seconds = functools.partial(_seconds, decimal_mark(cells, table.separator), table)
    columns |= {edge: table.convert(name, to_seconds) for edge, name in edges.items()}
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
    """Which column is the path, key, label, start, end and list of spans."""
    find = functools.partial(find_column, table.columns)
    roles = {
        "path": None if pattern else _path_column(table),
        "key": find(("key",)),
        "label": find(names.LABEL_NAMES),
        "spans": _spans_column(table),
    }
    # In a list of YouTube ids the times refer to the upload, and the file is cut from it already.
    has_ids = find(names.YOUTUBE_ID_NAMES) is not None
    start, end = (
        find(spellings[:1] if has_ids else spellings[:-1])
        for spellings in (names.START_NAMES, names.END_NAMES)
    )
    if not (pattern and (has_ids or (start and start in pattern.columns.values()))):
        roles |= {"start": start, "end": end}
    for role, name in options.columns.items():
        roles[role] = name and (name if name in table.columns else find((folded(name),)))
        if name and not roles[role]:
            raise ManifestProblem(f"it has no column {name!r}; {suggestion(name, table.columns)}")
    if not (pattern or roles["path"]):
        raise ManifestProblem(
            f"none of its columns ({', '.join(table.columns)}) names a video; "
            "name one `path`, or set read.columns.path or read.pattern"
        )
    return {role: name for role, name in roles.items() if name}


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


def _seconds(mark: str | None, table: Table, cell: Any) -> float | None:
    seconds = parse_seconds(cell, mark)
    if seconds and seconds < 0 and not table.counts_from_end:
        raise ValueError("it is negative; leave it empty for none")
    return seconds


def _spans_column(table: Table) -> str | None:
    name = find_column(table.columns, ("spans", "clips"))
    first = next(filter(None, table.columns[name]), "") if name else ""
    return name if str(first).replace(" ", "").startswith("[[") else None


def _pairs(cell: Any) -> list[Any]:
    pairs = json.loads(cell.replace("'", '"')) if cell and isinstance(cell, str) else cell or []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise ValueError(f"{cell!r:.80} is not a list of [start, end] pairs")
    return pairs or [[None, None]]


def _one_row_per_span(table: Table, roles: dict[str, str]) -> Table:
    """Also points the roles `start` and `end` at the columns that it adds."""
    listed = table.convert(roles["spans"], _pairs)
    longer = table.take([at for at, pairs in enumerate(listed) for _ in pairs])
    for at, edge in enumerate(("start", "end")):
        roles[edge] = f"{roles['spans']} {edge}"
        longer.columns[roles[edge]] = [pair[at] for pairs in listed for pair in pairs]
    return longer
