"""Reads the rows of a text table whose separator and header are known."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator

from raypipe import limits
from raypipe.errors import warn
from raypipe.manifest.lists import is_list_line
from raypipe.manifest.table import ManifestProblem, Table, check_size, chunks, shared

# The csv module refuses a field over 128 kB unless it is told otherwise, for the whole process.
csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_MANIFEST_BYTES))

NUMBER = re.compile(r"-?\d[\d.,]*([eE][-+]?\d+)?")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_Rows = Iterator[tuple[int, list[str]]]


class _QuotingProblem(ManifestProblem):
    pass


def read_rows(lines: list[str], first: int, separator: str, header: list[str]) -> Table:
    """Read the table from `lines[first]` on. Columns named "" are dropped if they are empty."""

    def rest() -> Iterator[str]:
        return itertools.islice(lines, first, None)

    try:
        table = _collect(_parse(rest(), first, separator), lines, header)
    except _QuotingProblem:
        if separator == "\t":  # TSV often has no quoting at all
            rows: _Rows = enumerate((line.split("\t") for line in rest()), first + 1)
        else:  # or spaces may pad the quoted fields
            padding = re.compile(rf'" +(?={re.escape(separator)}|$)')
            rows = _parse((padding.sub('"', line) for line in rest()), first, separator)
        table = _collect(rows, lines, header)
    table.separator = separator
    return table


def _parse(lines: Iterable[str], first: int, separator: str) -> _Rows:
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    number = first + 1
    try:
        for cells in reader:
            following = first + reader.line_num + 1
            if following > number + 1 and any(map(_takes_in_rows, cells)):
                raise csv.Error("it takes in later rows")
            yield number, cells
            number = following
    except csv.Error as error:
        raise _QuotingProblem(f"line {number}: a quote is not closed properly ({error})") from None


def _takes_in_rows(cell: str) -> bool:
    return "\n" in cell and is_list_line(cell.rpartition("\n")[2])


def _is_plain(rows: list[list[str]], header: list[str]) -> bool:
    """Whether `_data_rows` would pass all these rows as they are. This is many times as quick."""
    if not header or set(map(len, rows)) != {len(header)}:
        return False
    first_cells = "\n".join(["", *(cells[0].strip() for cells in rows), ""])
    may_repeat_header = f"\n{header[0].lower()}\n" in first_cells.lower().replace(" ", "_")
    return not ("\n\n" in first_cells or "\n#" in first_cells or may_repeat_header)


def _data_rows(rows: _Rows, lines: list[str], header: list[str], last_width: int) -> _Rows:
    """Yield rows as wide as the header, without blank rows, comments and repeats of the header.

    `last_width` is that of the row before these.
    """
    width, repeat = len(header), "".join(header).lower()
    for number, cells in rows:
        text = "".join(cells).strip()
        if not text or lines[number - 1].startswith("# "):
            continue
        if len(text) < 2 * len(repeat) and text.lower().replace(" ", "_") == repeat:
            continue  # files were joined
        if len(cells) < min(width, last_width) and number == len(lines):
            warn(f"the manifest looks cut off, in line {number}")
        if (last_width := len(cells)) != width:
            if "".join(cells[width:]).strip():
                raise ManifestProblem(
                    f"line {number}: {len(cells)} fields where {width} were expected; "
                    "put quotes around a value that holds the separator"
                )
            cells = (cells + [""] * width)[:width]
        yield number, cells


def _collect(rows: _Rows, lines: list[str], header: list[str]) -> Table:
    header = header[: max((at + 1 for at, name in enumerate(header) if name), default=0)]
    check_size(len(lines) - lines.count(""), len(header))
    columns: list[list[str]] = [[] for _ in header]
    numbers = array("q")
    last_width = len(header)
    for chunk in chunks(rows):
        kept = chunk
        if not _is_plain([cells for _, cells in chunk], header):
            kept = list(_data_rows(iter(chunk), lines, header, last_width))
        last_width = len(chunk[-1][1])
        numbers.extend([number for number, _ in kept])
        for at, column in enumerate(columns):
            texts = [cells[at].strip() for _, cells in kept]
            column += shared(texts)

    last = [column[-1] for column in columns if column and column[-1]]
    if last and _TOTAL.fullmatch(last[0]) and all(map(NUMBER.fullmatch, last[1:])):
        warn(f"taking line {numbers.pop()} of the manifest as a total")
        for column in columns:
            column.pop()
    named = enumerate(zip(header, columns, strict=True), 1)
    filled = {name or f"column_{at}": column for at, (name, column) in named if name or any(column)}
    return Table(filled, numbers)
