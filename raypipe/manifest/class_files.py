"""Files of class names, which may have a header and numbers of their own."""

import csv
import json
import re
from collections.abc import Sequence
from typing import Any

from raypipe.manifest.classes import ClassList, class_name, names_in
from raypipe.manifest.table import ManifestProblem, folded
from raypipe.storage.text import decode_text

_NUMBER = re.compile(r"[a-z]?(\d{1,9})")  # Charades writes c000.
_SEPARATORS = "\t,; "
_HAS_NUMBER = re.compile(r"\d+(\.0+)?[\t,;: ].*|.*[\t,;] ?\d+(\.0+)?")
_NAME_COLUMNS = ("displayname", "name", "classname", "labelname", "label", "class", "key")
_HEADER = re.compile(
    r"(class|label|category|action|activity|display)?(name|text)s?"
    r"|class(es)?|labels?|category|categories|actions?|activity|activities"
)
_SHAPE = "it should be a list of names, or have one name on each line"


def read_class_file(data: bytes, labels: Sequence[Any]) -> ClassList:
    """Read names, or names with their numbers, as lines or as JSON.

    Args:
        data: The file.
        labels: The manifest's labels. If one equals a whole line, the lines are just names.
    """
    try:
        text = decode_text(data, None, "save it as UTF-8").strip()
        is_json = text.startswith(("[", "{")) and text.endswith(("]", "}")) and '"' in text
        document = json.loads(text) if is_json else None
    except (ValueError, RecursionError) as error:
        raise ManifestProblem(str(error)) from None
    if is_json:
        return _from_json(document)
    lines = [line.strip() for line in text.split("\n")]
    used = _names_used(labels)
    has_line_as_label = any(not each.isdecimal() and each in used for each in lines)
    numbered = None if has_line_as_label else _from_numbered_lines(lines)
    if numbered:
        return numbered
    if not has_line_as_label:
        _refuse_if_partly_numbered(lines)
    first = lines[0]
    if first not in used and (_HEADER.fullmatch(folded(first)) or first.startswith("#")):
        raise ManifestProblem(
            f"line 1, {first!r:.80}, looks like a header, which would shift every class by one; "
            "remove it, or give the names as a JSON list"
        )
    return ClassList(lines)


def _refuse_if_partly_numbered(lines: list[str]) -> None:
    """Such lines would be taken for names, and any title above them would shift every class."""
    filled = [line for line in lines if line.strip(_SEPARATORS)]
    numbered = list(filter(_HAS_NUMBER.fullmatch, filled))
    if len(numbered) >= max(2, len(filled) / 3):
        raise ManifestProblem(
            f"lines such as {numbered[0]!r:.60} carry a number, but the file is not a table of "
            "whole numbers and names under at most one header; make it one, or a JSON list of names"
        )


def _names_used(labels: Sequence[Any]) -> set[str]:
    texts = {label for label in labels if isinstance(label, str)}
    others = [label for label in labels if not isinstance(label, str | None)]
    names = {name for label in [*texts, *others] for name in names_in(label)}
    return names | set(map(class_name, texts))


def _from_json(document: Any) -> ClassList:
    if isinstance(document, list) and all(isinstance(name, str | int) for name in document):
        return ClassList([str(name).strip() for name in document])
    if isinstance(document, dict) and all(isinstance(e, str | int) for e in document.values()):
        numbered = _from_rows([[key, str(value)] for key, value in document.items()], [])
        if numbered:
            return numbered
    raise ManifestProblem(_SHAPE)


def _from_numbered_lines(lines: list[str]) -> ClassList | None:
    """Read lines that each have a number before or after the name, under a header or not."""
    lines = [line for line in lines if line.strip(_SEPARATORS)]
    ended = [f"{line}\n" for line in lines]  # A quoted name may hold a line break.
    splits = [list(csv.reader(ended, delimiter=each, skipinitialspace=True)) for each in "\t,;"]
    splits.append([re.split(r"\s*[:.)]\s+|\s+", line, maxsplit=1) for line in lines])
    splits.append([line.rsplit(maxsplit=1) for line in lines])
    for rows in splits:
        rows = [[cell.strip() for cell in row] for row in rows]
        has_header = not any(map(_NUMBER.fullmatch, rows[0])) if rows else False
        numbered = _from_rows(rows[1:], rows[0]) if has_header else _from_rows(rows, [])
        if numbered:
            return numbered
    return None


def _from_rows(rows: list[list[str]], header: list[str]) -> ClassList | None:
    """Return None unless a column numbers the rows, and another has a name for each."""
    width = len(rows[0]) if rows else 0
    if len(rows) < 2 or width < 2 or any(len(row) != width for row in rows):
        return None
    for at in (0, width - 1):
        matches = [_NUMBER.fullmatch(row[at]) for row in rows]
        numbers = [int(found[1]) for found in matches if found]
        if len(set(numbers)) < len(rows):
            continue
        in_order = [row for _, row in sorted(zip(numbers, rows, strict=True))]
        columns = [list(cells) for cells in zip(*in_order, strict=True)]
        # Lines such as "level 1" and "level 2" have no names apart from their numbers.
        unique = [n for n, cells in enumerate(columns) if n != at and len(set(cells)) == len(rows)]
        if not unique:
            continue
        own = _column_of_names(unique, header)
        codes = [list(map(str, sorted(numbers))), columns[at]]
        codes += [columns[n] for n in unique if n != own and not columns[n][0].isdecimal()]
        return ClassList(columns[own], codes)
    return None


def _column_of_names(candidates: list[int], header: list[str]) -> int:
    by_name = {folded(name): at for at, name in enumerate(header) if at in candidates}
    for name in _NAME_COLUMNS:
        if name in by_name:
            return by_name[name]
    if len(candidates) > 1:
        raise ManifestProblem("several columns may hold the names; call one `name` in a header")
    return candidates[0]
