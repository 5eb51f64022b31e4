"""Gives a table's columns their roles, and turns its records into rows."""

import json
import os
from collections.abc import Iterator
from typing import Any

from raypipe.columns import COMPUTED_COLUMNS, Row, displaced_name
from raypipe.config import ManifestOptions
from raypipe.config.base import suggestion
from raypipe.manifest import table as names
from raypipe.manifest.keys import default_key, make_unique, safe_key
from raypipe.manifest.naming import Pattern, dataset_pattern, find_column
from raypipe.manifest.numbers import decimal_mark, parse_seconds
from raypipe.manifest.table import ManifestProblem, Record, Table, folded, looks_like_media
from raypipe.storage import locations

_RESERVED = {"key", "path", "label", "start", "end", *COMPUTED_COLUMNS}
_PROBED_ROWS = 50


def rows_from_table(table: Table, base: str, options: ManifestOptions, listed: bool) -> list[Row]:
    """`listed` says that the paths come from a folder's listing, and so are exact."""
    if not table.records:
        raise ManifestProblem("it has no rows")
    options = ManifestOptions() if listed else options
    pattern = _pattern(table, base, options)
    roles = _roles(table, options, pattern)
    kept = {
        name: displaced_name(name, table.names) if name in _RESERVED else name
        for name in table.names
        if name not in roles.values()
    }
    times = (row.cells.get(roles.get(e, "")) for row in table.records for e in ("start", "end"))
    mark = decimal_mark(times, table.separator)

    rows, keys, identities = [], [], []
    for record in table.records:
        name = pattern.name(record) if pattern else record.cells.get(roles["path"])
        if not listed:
            name = _typed_name(table, record, name, base)
        path = locations.join(base, str(name))
        for start, end in _spans(table, record, roles, mark):
            row = {"key": None, "path": path, "label": record.cells.get(roles.get("label", ""))}
            row |= {"start": start, "end": end}
            row |= {new: record.cells.get(old) for old, new in kept.items()}
            given = record.cells.get(roles.get("key", ""))
            relative = _relative(path, base)
            keys.append(
                default_key(relative, start, end) if given in (None, "") else safe_key(str(given))
            )
            identities.append(f"{given} {relative} {start} {end}")
            rows.append((given, {name: value for name, value in row.items() if value is not None}))

    unique = make_unique(keys, identities)
    altered = any(
        given not in (None, "", key) for (given, _), key in zip(rows, unique, strict=True)
    )
    original = displaced_name("key", kept.values())
    return [
        {"key": key, **row, **({original: given} if altered and given is not None else {})}
        for (given, row), key in zip(rows, unique, strict=True)
    ]


def _pattern(table: Table, base: str, options: ManifestOptions) -> Pattern | None:
    if options.pattern is None:
        return None if options.columns.get("path") else dataset_pattern(table, base)
    try:
        pattern = Pattern(table, options.pattern)
    except ValueError as error:
        raise ManifestProblem(f"read.pattern: {error}") from None
    for field, column in pattern.columns.items():
        if column is None:
            hint = suggestion(field, table.names)
            raise ManifestProblem(f"read.pattern names no column with {{{field}}}; {hint}")
    return pattern


def _roles(table: Table, options: ManifestOptions, pattern: Pattern | None) -> dict[str, str]:
    """Which column is the path, key, label, start, end and list of spans."""
    # In a list of YouTube ids the times refer to the upload, and the file is cut from it already.
    has_ids = find_column(table, names.YOUTUBE_ID_NAMES) is not None
    in_name = set(pattern.columns.values()) if pattern else set()
    roles = {
        "path": None if pattern else _path_column(table),
        "key": find_column(table, ("key",)),
        "label": find_column(table, names.LABEL_NAMES),
        "spans": _spans_column(table),
    }
    start, end = (
        find_column(table, spellings[:1] if has_ids else spellings[:-1])
        for spellings in (names.START_NAMES, names.END_NAMES)
    )
    if not (pattern and (has_ids or (start and start in in_name))):
        roles |= {"start": start, "end": end}
    for role, name in options.columns.items():
        roles[role] = name and (
            name if name in table.names else find_column(table, (folded(name),))
        )
        if name and not roles[role]:
            raise ManifestProblem(f"it has no column {name!r}; {suggestion(name, table.names)}")
    if not (pattern or roles["path"]):
        raise ManifestProblem(
            f"none of its columns ({', '.join(table.names)}) names a video; "
            "name one `path`, or set read.columns.path or read.pattern"
        )
    return {role: name for role, name in roles.items() if name}


def _path_column(table: Table) -> str | None:
    if exact := find_column(table, ("path",)):
        return exact
    probed = table.records[:_PROBED_ROWS]
    with_media = [
        name for name in table.names if any(looks_like_media(row.cells.get(name)) for row in probed)
    ]
    named = find_column(Table(with_media, []), names.PATH_NAMES)
    only = with_media[0] if len(with_media) == 1 else None
    return named or only or find_column(table, names.PATH_NAMES)


def _spans_column(table: Table) -> str | None:
    name = find_column(table, ("spans", "clips"))
    first = str(table.records[0].cells.get(name or ""))
    return name if first.replace(" ", "").startswith("[[") else None


def _typed_name(table: Table, record: Record, name: Any, base: str) -> str:
    if not isinstance(name, str) or not name.strip() or "\n" in name:
        cause = "it names no video" if name in (None, "") else f"{name!r:.80} is not a path"
        raise table.problem(record, cause)
    if name == "#NAME?":
        raise table.problem(record, "a spreadsheet has turned a name with a dash into #NAME?")
    if "\\" in name and not os.path.exists(locations.join(base, name)):  # typed on Windows
        return name.replace("\\", "/")
    return name


def _relative(path: str, base: str) -> str:
    if locations.scheme_of(path):
        path, base = locations.split_options(path)[0], locations.split_options(base)[0]
    return path.removeprefix(base.rstrip("/") + "/")


def _spans(
    table: Table, record: Record, roles: dict[str, str], mark: str | None
) -> Iterator[tuple[float | None, float | None]]:
    listed = record.cells.get(roles.get("spans", ""))
    try:
        pairs = (
            json.loads(listed.replace("'", '"')) if isinstance(listed, str) and listed else listed
        )
        own = [record.cells.get(roles.get(edge, "")) for edge in ("start", "end")]
        for pair in pairs or [own]:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise ValueError(f"{pair!r} is not a pair of a start and an end")
            start, end = (None if cell is None else parse_seconds(cell, mark) for cell in pair)
            if min(start or 0, end or 0) < 0 and not table.counts_from_end:
                raise ValueError("a start or an end is negative; leave it empty for none")
            yield start, end
    except ValueError as error:
        raise table.problem(record, str(error)) from None
