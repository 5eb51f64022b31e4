"""`read.where`: keeps the rows that have given values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from raypipe.config import ManifestOptions
from raypipe.config.base import some_of, suggestion
from raypipe.manifest.classes import class_name, names_in
from raypipe.manifest.columns import Manifest
from raypipe.manifest.spans import spans_column
from raypipe.manifest.table import LOCATED, ManifestProblem, Table, find_column, folded
from raypipe.storage.places import Unavailable, VideoPath

Conditions = Mapping[str, Sequence[Any]]
"""By column, the values of which a row has to have one."""
_MADE_BY_READING = ("key", "path", "label", "start", "end")


def narrow_table(table: Table, options: ManifestOptions) -> tuple[Table, Conditions]:
    """Meet what conditions can be met before any file is looked for, and return the others.

    The files of the rows that are left out may never have been downloaded.
    """
    if not table or not options.where or spans_column(table) or options.columns.get("spans"):
        return table, options.where
    early = {
        name: values
        for name, values in options.where.items()
        if name not in _MADE_BY_READING and _column_for(name, table.columns)
    }
    later = {name: values for name, values in options.where.items() if name not in early}
    return (table.take(_matching_rows(table.columns, early)) if early else table), later


def narrow(rows: Manifest, conditions: Conditions, is_narrowed: bool = False) -> Manifest:
    """Keep the rows that meet the conditions. `is_narrowed` says that they have met others."""
    if not rows or not conditions:
        return rows
    try:
        return rows.take(_matching_rows(rows.columns, conditions))
    except ManifestProblem as problem:
        if not is_narrowed:
            raise
        raise ManifestProblem(f"{problem} (in the rows that meet the other conditions)") from None


def _column_for(name: str, columns: Mapping[str, list[Any]]) -> str | None:
    return find_column(columns, (name, folded(name)))


def _matching_rows(columns: Mapping[str, list[Any]], conditions: Conditions) -> list[int]:
    """Return the numbers of the rows that meet all the conditions, of which there is at least one.

    A value that no row has is refused, as `val` for `validation` would silently lose rows.
    """
    damaged = _damaged_rows(columns)
    kept: set[int] | None = None
    for name, values in conditions.items():
        column = _column_for(name, columns)
        if column is None:
            raise ManifestProblem(f"read.where: no column {name!r}; {suggestion(name, columns)}")
        own = _rows_with(name, columns[column], set(map(_comparable, values)))
        # Their values are lost with them. They stay, so that they are listed as failures.
        own.update(at for at in damaged if columns[column][at] is None)
        kept = own if kept is None else kept & own
    if not kept:
        raise ManifestProblem("read.where: no row meets all the conditions")
    return sorted(kept)


def _damaged_rows(columns: Mapping[str, list[Any]]) -> list[int]:
    """Return the rows of an archive or a Parquet file that are known to be unreadable."""
    damaged = []
    for at, path in enumerate(columns.get(LOCATED) or columns.get("path") or ()):
        place = path.place if isinstance(path, VideoPath) else None
        if isinstance(place, Unavailable) and place.kind != "missing":
            damaged.append(at)
    return damaged


def _rows_with(name: str, cells: list[Any], wanted: set[str]) -> set[int]:
    values_by_text: dict[str, set[str]] = {}
    seen: Counter[str] = Counter()
    rows = set()
    for at, cell in enumerate(cells):
        if type(cell) is not str:
            values = _values_in(cell)
        elif cell in values_by_text:
            values = values_by_text[cell]
        else:
            values = values_by_text[cell] = _values_in(cell)
        seen.update(values)
        if values & wanted:
            rows.add(at)
    for value in sorted(wanted - seen.keys()):
        found = some_of(each for each, _ in seen.most_common()) or "nothing"
        raise ManifestProblem(f"read.where: no row has {name} = {value!r:.80}; it holds {found}")
    return rows


def _values_in(cell: Any) -> set[str]:
    """A cell with several labels has each of them."""
    if cell is None:
        return set()
    values = set(map(_comparable, names_in(cell)))
    if isinstance(cell, str):
        values.add(_comparable(cell))
    return values


def _comparable(value: Any) -> str:
    """A number or a truth value is the same whether a file, YAML or the command line spells it."""
    text = class_name(value)
    return text.lower() if text.lower() in ("true", "false") else text
