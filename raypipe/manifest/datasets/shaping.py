"""Gives a named dataset's table a row for each segment, and the columns that its entry names."""

import functools
from dataclasses import replace
from typing import Any

from raypipe.config import DatasetEntry
from raypipe.config.base import suggestion
from raypipe.config.dataset import EntryColumn, compile_template, fields_in
from raypipe.errors import warn
from raypipe.manifest.classes import class_name
from raypipe.manifest.spans import as_list
from raypipe.manifest.table import ManifestProblem, Table, check_size, find_column, folded
from raypipe.sample import rename_reserved

_EDGES: tuple[EntryColumn, ...] = ("start", "end")


def shape(table: Table, entry: DatasetEntry, list_name: str = "") -> Table:
    """Return the table as its entry describes it. The name of its file may add columns."""
    if not table or _is_shaped_already(table, entry):
        return table
    from_name = fields_in(list_name, (*entry.lists, *entry.other_lists)) or {}
    added = {name: [value] * len(table) for name, value in from_name.items()}
    table = replace(
        table,
        columns=table.columns | {n: cells for n, cells in added.items() if n not in table.columns},
        new_columns=frozenset(added.keys() - table.columns.keys()),
        dataset=entry,
    )
    table = _expanded(table, [name for name in entry.expand if name in table.columns])
    for name, template in entry.items.items():
        table = _row_for_each_item(table, _column_among(table, (name,)), template)
    table = _with_named_columns(table, entry)
    for name in entry.skip_without:
        table = _without_empty(table, name, list_name)
    return table


def _is_shaped_already(table: Table, entry: DatasetEntry) -> bool:
    """A user's own list may have keys and full paths too, but it lacks the renamed columns."""
    if not table.is_read_already:
        return False
    renamed = [name for name, sources in entry.columns.items() if name not in sources]
    return not renamed or any(name in table.columns for name in renamed)


def _without_empty(table: Table, name: str, list_name: str) -> Table:
    cells = table.columns[_column_among(table, (name,))]
    kept = [at for at, cell in enumerate(cells) if cell not in (None, "")]
    if len(kept) == len(table):
        return table
    warn(f"left out {len(table) - len(kept):,} rows of {list_name or 'the table'} with no {name}")
    return table.take(kept)


def _column_among(table: Table, names: tuple[str, ...]) -> str:
    found = _find(table, names)
    if found is None:
        hint = suggestion(names[0], table.columns)
        raise ManifestProblem(f"it has no column {names[0]!r}, which read.dataset needs; {hint}")
    return found


def _find(table: Table, names: tuple[str, ...]) -> str | None:
    spellings = tuple(spelling for name in names for spelling in (name, folded(name)))
    return find_column(table.columns, spellings)


def _repeated(table: Table, records: list[list[dict[str, Any]]]) -> Table:
    """Repeat each row for its records, whose fields become columns. A row with none stays."""
    records = [each or [{}] for each in records]
    check_size(sum(map(len, records)), len(table.columns))
    longer = table.take([at for at, each in enumerate(records) for _ in each])
    flat = (record for each in records for record in each)
    longer.columns |= Table.from_records(enumerate(flat)).columns
    return longer


def _expanded(table: Table, names: list[str]) -> Table:
    if not names:
        return table
    records = []
    for line, *cells in zip(table.lines, *(table.columns[name] for name in names), strict=True):
        lists = list(map(as_list, cells))
        if all(each is None for each in lists):
            lists = [[cell] for cell in cells]
        if None in lists or len({len(each or ()) for each in lists}) > 1:
            raise ManifestProblem(f"{table.unit} {line}: {' and '.join(names)} differ in length")
        rows = zip(*(each or [None] for each in lists), strict=True)
        records.append([dict(zip(names, row, strict=True)) for row in rows])
    return _repeated(table, records)


def _row_for_each_item(table: Table, name: str, template: str) -> Table:
    def items_in(cell: Any) -> list[dict[str, Any]]:
        items = []
        for text in filter(None, map(str.strip, str(cell or "").split(";"))):
            fields = fields_in(text, [template])
            if fields is None:
                raise ValueError(f"{text!r:.80} is not like {template}")
            items.append(fields)
        return items

    longer = _repeated(table, table.convert(name, items_in))
    del longer.columns[name]
    for field in compile_template(template).groupindex:
        longer.columns.setdefault(field, [None] * len(longer))
    return longer


def _with_named_columns(table: Table, entry: DatasetEntry) -> Table:
    """Rename the label, the caption and the split. Times keep their names, for the messages."""
    lists = _add_elements(table, entry)
    named: dict[str, list[Any]] = {}
    used = set(lists)
    for column, sources in entry.columns.items():
        if column in entry.may_lack and not _find(table, sources):
            continue
        source = _column_among(table, sources)
        if column in _EDGES:
            continue
        named[column] = table.columns[source]
        if column in entry.values:
            named[column] = table.convert(source, functools.partial(_meaning, entry.values[column]))
        if column == "label" and entry.delete_from_label:
            deletions = str.maketrans("", "", entry.delete_from_label)
            named[column] = [cell and str(cell).translate(deletions) for cell in named[column]]
            if source != column:
                continue  # The source says more than the label does, so it stays.
        if not any(f"{{{source}" in pattern for pattern in (*entry.files, *entry.folders)):
            used.add(source)
    rest = {name: cells for name, cells in table.columns.items() if name not in used}
    taken = [name for name, sources in entry.columns.items() if name in named.keys() - sources]
    return replace(table, columns=rename_reserved(rest, taken) | named)


def _add_elements(table: Table, entry: DatasetEntry) -> set[str]:
    """Add columns such as `segment.0`, and return the names of the lists that they come from."""
    lists = set()
    for source in (name for sources in entry.columns.values() for name in sources):
        name, _, position = source.rpartition(".")
        if position.isdecimal() and name in table.columns:
            table.columns[source] = table.convert(name, functools.partial(_element, int(position)))
            lists.add(name)
    return lists


def _element(position: int, cell: Any) -> Any:
    if cell in (None, ""):
        return None
    elements = as_list(cell)
    if elements is None or len(elements) <= position:
        raise ValueError(f"{cell!r:.80} is not a list with an element {position}")
    return elements[position]


def _meaning(meanings: dict[str, str], cell: Any) -> str | None:
    if cell in (None, "") and "" not in meanings:
        return None
    for code in (str(cell), class_name(cell)):
        if code in meanings:
            return meanings[code]
    raise ValueError(f"{cell!r:.80} is not one of {', '.join(meanings):.200}")


def span_columns(table: Table, named_by: set[str]) -> dict[str, str | None] | None:
    """Return the start and end columns, or None if the table's entry leaves them open.

    `named_by` has the columns of which the files' names are made.
    """
    entry = table.dataset
    if entry is None:
        return None
    for name, (start, end) in entry.span_if_named_by.items():
        if name in named_by:
            return {"start": _column_among(table, (start,)), "end": _column_among(table, (end,))}
    edges: dict[str, str | None] = {
        edge: _find(table, entry.columns.get(edge, ())) for edge in _EDGES
    }
    if entry.already_cut or any(edges.values()):
        return edges
    return None  # A copy of the list may have its times under plain names.
