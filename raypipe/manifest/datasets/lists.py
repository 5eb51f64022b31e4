"""Finds a named dataset's lists, and reads those that are not plain tables."""

import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from raypipe.config import DatasetEntry
from raypipe.config.dataset import fields_in
from raypipe.manifest.formats import begins_like_json, json_documents
from raypipe.manifest.listing import is_hidden
from raypipe.manifest.table import ManifestProblem, Table

_Record = dict[str, Any]


def list_name(location: str) -> str:
    return posixpath.basename(location).removesuffix(".gz")


def lists_among(names: list[str], entry: DatasetEntry) -> list[str]:
    """Return those of a folder's files that are the dataset's lists."""
    fitting = (name for name in names if fields_in(list_name(name), entry.lists) is not None)
    return [name for name in fitting if not is_hidden(name)]


def check_one_of_each(lists: list[str], entry: DatasetEntry, is_glob: bool) -> None:
    """Refuse a folder that has no list, or the lists of several copies or versions."""
    if is_glob:  # The user has then chosen them.
        if not lists:
            raise ManifestProblem("it matches no list")
        return
    if not lists:
        wanted = f"no list named {' or '.join(entry.lists)}" if entry.lists else "no known list"
        raise ManifestProblem(f"it has {wanted}; give the list as the manifest, and set the root")
    by_name: dict[str, str] = {}
    for name in lists:
        first = by_name.setdefault(list_name(name), name)
        if first != name:
            raise ManifestProblem(
                f"it has both {first} and {name}; give one as the manifest, and set the root"
            )


def read_own_format(entry: DatasetEntry, text: str) -> Table | None:
    """Read lines or nested JSON as the entry describes them. Return None for a plain table."""
    if begins_like_json(text):
        return _read_nested(entry, text) if entry.rows else None
    if entry.line:
        return Table.from_records(_records_of_lines(entry, text))
    return None


def _records_of_lines(entry: DatasetEntry, text: str) -> Iterator[tuple[int, _Record]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        fields = fields_in(line.strip(), entry.line)
        if fields is None:
            raise ManifestProblem(f"line {number}: {line!r:.80} is not like {entry.line[0]}")
        yield number, fields


def _read_nested(entry: DatasetEntry, text: str) -> Table | None:
    documents = [document for _, document in json_documents(text)]
    steps = (entry.rows or "").split("/")
    if not all(_begins_with(document, steps[0]) for document in documents):
        return None  # Copies of a dataset often have its rows as one flat list.
    records = []
    for document in documents:
        own = list(_walk(document, steps, {}, "the top", is_top=True))
        if entry.join:
            path, field = entry.join
            others = _walk(document, path.split("/"), {}, "the top", is_top=True)
            own = _joined(own, others, field)
        records += own
    return Table.from_records(enumerate(records, 1), unit="entry")


def _begins_with(document: Any, step: str) -> bool:
    if step == "*":
        return isinstance(document, list)
    if not isinstance(document, dict):
        return False
    if step.startswith("{"):
        return all(isinstance(value, dict | list) for value in document.values())
    return step in document


def _walk(
    node: Any, steps: list[str], outer: _Record, where: str, is_top: bool = False
) -> Iterator[_Record]:
    """Yield the objects at the end of the steps, each with the fields of those around it."""
    step = steps[0] if steps else ""
    is_as_wanted = isinstance(node, list if step == "*" else dict)
    if not is_as_wanted:
        wanted = "a list" if step == "*" else "an object"
        raise ManifestProblem(f"at {where:.80}, expected {wanted}, not {node!r:.60}")
    if not steps:
        yield outer | node
    elif step == "*":
        if not node and outer and len(steps) == 1:  # A video without annotations is still a row.
            yield outer
        for child in node:
            yield from _walk(child, steps[1:], outer, where)
    elif step.startswith("{"):
        for key, child in node.items():
            yield from _walk(child, steps[1:], outer | {step.strip("{}"): key}, key)
    elif step not in node:
        raise ManifestProblem(f"at {where:.80}, expected {step!r}")
    else:
        # The top of a file describes the dataset, and not any one row.
        own = {} if is_top else {name: value for name, value in node.items() if name != step}
        yield from _walk(node[step], steps[1:], outer | own, step)


def _joined(records: list[_Record], others: Iterable[_Record], field: str) -> list[_Record]:
    """Repeat each record for the others that share its `field`."""
    by_value: dict[str, list[_Record]] = {str(record.get(field)): [] for record in records}
    for other in others:
        value = str(other.get(field))
        if field not in other or value not in by_value:
            raise ManifestProblem(f"no video has the {field} of {other!r:.100}")
        by_value[value].append(other)
    return [
        record | other for record in records for other in by_value[str(record.get(field))] or [{}]
    ]
