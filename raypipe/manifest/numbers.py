"""Times as people type them: 1.5, "1,5", "1.5 s", "1:30" and "00:01:30.5"."""

import datetime
import math
import re
from collections.abc import Collection, Iterable
from decimal import Decimal

_BLANKS = ("", "na", "n/a", "nan", "null", "none", "-")
_PLAIN = re.compile(r"[0-9]+(\.[0-9]+)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 or 1.234, which may be either


def decimal_mark(cells: Iterable[object], separator: str) -> str | None:
    """What a file's own numbers show its decimal mark to be. None if they do not."""
    marks = {
        found[1]
        for cell in {cell for cell in cells if isinstance(cell, str)}
        if not _GROUPED.fullmatch(cell)
        and (found := re.fullmatch(r"[^:]*([.,])\d+", cell))
        and cell.count(found[1]) == 1
    }
    if len(marks) == 1:
        return marks.pop()
    return ";" if separator == ";" and not marks else None


def mark_of_whole_seconds(cells: Collection[str]) -> str:
    """The decimal mark among whole times, as in files' names: "30,000", or "1,200" beside "30"."""
    grouped = {found[1] for cell in cells if (found := _GROUPED.fullmatch(cell))}
    if len(grouped) != 1:
        return "."
    mark = grouped.pop()
    has_fixed_places = all(cell.endswith(f"{mark}000") for cell in cells)
    return mark if has_fixed_places else decimal_mark(cells, "") or ".,".replace(mark, "")


def parse_seconds(cell: object, mark: str | None) -> float | None:
    """None for a blank. Raises ValueError with the cause.

    `mark` is ".", ",", None for unknown, or ";" where that separator suggests a comma.
    """
    if cell is None:
        return None
    if isinstance(cell, str) and _PLAIN.fullmatch(cell) and mark != ",":
        return float(cell)
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if isinstance(cell, int | float | Decimal) and not isinstance(cell, bool):
        if math.isinf(cell):
            raise ValueError(f"{cell} is not a time in seconds")
        return None if math.isnan(cell) else float(cell)
    text = re.sub(r"\s*(s|sec|secs|seconds)$", "", str(cell).strip().lower()).replace("\u2212", "-")
    if text in _BLANKS:
        return None
    if re.fullmatch(r"\d+(:[0-5]?\d){1,2}([.,]\d+)?", text):
        parts = text.replace(",", ".").split(":")
        return sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))

    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", text)
    if grouped := _GROUPED.fullmatch(text):
        if grouped[1] == "," and mark is None:
            raise ValueError(f"{cell!r} may have a decimal or a thousands comma; use a point")
        if mark in (".", ",") and grouped[1] != mark:
            text = text.replace(grouped[1], "")
    elif found := re.fullmatch(r"-?\d{1,3}(?:([.,])\d{3})+(?!\1)[.,]\d+", text):
        text = text.replace(found[1], "")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", text):
        raise ValueError(f"{cell!r} is not a time in seconds")
    return float(text.replace(",", "."))
