"""Text tables: finds the separator and the header, if there is one."""

import csv
import re
from collections import Counter

from raypipe.config import ManifestOptions
from raypipe.errors import warn
from raypipe.manifest import table as names
from raypipe.manifest.cells import NUMBER, read_rows
from raypipe.manifest.datasets.entries import SPLITS, entry_for, names_without_header
from raypipe.manifest.lists import is_list_line, is_other_list_line, read_list
from raypipe.manifest.table import ManifestProblem, Table, check_size, folded, looks_like_media

_SEPARATORS = ("\t", ",", ";", "|", " ", ":")
_MAX_TITLE_LINES = 30
_LOCATING = {*names.PATH_NAMES, *names.ID_NAMES}
_KNOWN = {*_LOCATING, *names.LABEL_NAMES, *names.START_NAMES, *names.END_NAMES, "key", "split"}
_OTHER_FILE = re.compile(f"{names.OTHER_SUFFIX}$", re.IGNORECASE)


def read_text_table(text: str, options: ManifestOptions) -> Table:
    lines = text.split("\n")
    if "```" in text:
        lines = ["" if line.startswith("```") else line for line in lines]
    if "# " in text:
        _report_commented_rows(lines)
    separators = (options.separator,) if options.separator else _SEPARATORS
    if hint := re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE):  # Excel's
        lines[0], separators = "", (options.separator or hint[1],)
    if options.layout in ("list", "multilabel", "dali"):
        return read_list(lines, 0, options.layout)
    if options.names:
        return _with_given_names(lines, separators, list(options.names))

    if header := _find_known_header(lines, separators, options):
        at, separator = header
        return _with_header(lines, at, separator)
    for at, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if not _is_comment(line) and (table := _from_first_row(lines, at, separators)):
            return table
    if options.pattern or options.columns or options.layout == "table":
        raise ManifestProblem("line 1: no header names the columns asked for; set read.names")
    return read_list(lines, 0, "auto")


def _is_comment(line: str) -> bool:
    """A name can begin with "#" too, as in "#1 hit.mp4", but not with "# "."""
    line = line.lstrip()
    return line.startswith("# ") or (line.startswith("#") and not is_list_line(line))


def _report_commented_rows(lines: list[str]) -> None:
    numbers = [
        at for at, line in enumerate(lines, 1) if line.startswith("# ") and is_list_line(line)
    ]
    if numbers:
        where = f"{len(numbers):,} in all, from line {numbers[0]} on"
        warn(f"taking rows that begin with '# ' as comments: {where}")


def _names_a_file(cell: str) -> bool:
    return looks_like_media(cell) or bool(_OTHER_FILE.search(cell[-6:]))


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _filled(line: str, separator: str) -> list[str]:
    return [cell for cell in _cells(line, separator) if cell]


def _find_known_header(
    lines: list[str], separators: tuple[str, ...], options: ManifestOptions
) -> tuple[int, str] | None:
    """Find the line and separator that give the most known names, among them a path or an id."""
    patterns = [
        options.pattern or "",
        *(entry_for(options.dataset).files if options.dataset else ()),
    ]
    chosen = [*options.columns.values(), *re.findall(r"\{(\w+)", "".join(patterns))]
    asked = {folded(name) for name in chosen if name}
    best, best_score = None, (0, 0)
    for at, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if any(looks_like_media(cell) for each in separators for cell in _filled(line, each)[:1]):
            break
        for separator in separators:
            cells = _filled(line.lstrip("# "), separator)
            found = {folded(cell) for cell in cells}
            score = (len(found & (_KNOWN | asked)), len(cells))
            # A title such as "Video list: 2024" splits at these separators too.
            is_prose = separator in " :" and len(separators) > 1 and 2 * score[0] <= len(cells)
            is_data = any(map(looks_like_media, cells)) or names_without_header(cells)
            if found & (_LOCATING | asked) and score > best_score and not (is_prose or is_data):
                best, best_score = (at, separator), score
    if best and best_score[1] == 1 and len(separators) > 1:
        # One column. Its separator can only be empty columns that a spreadsheet has added.
        line = lines[best[0]]
        return best[0], next((each for each in ",;\t|" if each in line), "\0")
    return best


def _from_first_row(lines: list[str], at: int, separators: tuple[str, ...]) -> Table | None:
    """Read the table whose first row is line `at`, or return None if that line is not data."""
    above = next((before for before in reversed(range(at)) if lines[before].strip(" \t,;|")), None)
    for separator in separators:
        cells = _filled(lines[at], separator)
        heading = [] if above is None else _filled(lines[above].lstrip("# "), separator)
        if columns := names_without_header(cells):
            if len(heading) >= 3 and (NUMBER.fullmatch(heading[1]) or heading[-1] in SPLITS):
                raise ManifestProblem(f"line {(above or 0) + 1}: expected {', '.join(columns)}")
        elif separator in " :" or len(cells) < 2 or not _is_row(lines, at, separator):
            continue
        elif above is not None and len(heading) >= len(cells) and not _is_comment(lines[above]):
            if not _KNOWN.intersection(map(folded, heading)):
                warn(
                    f"taking line {above + 1} of the manifest as its header: {lines[above]!r:.200}"
                )
            return _with_header(lines, above, separator)
        elif not (columns := _unnamed_columns(lines[at], at + 1, separator)):
            continue
        _report_title(lines[:at])
        indent = _cells(lines[at], separator).index(cells[0])
        return read_rows(lines, at, separator, [""] * indent + columns)
    if not is_list_line(lines[at]) and not is_other_list_line(lines[at]):
        return None
    _report_title(lines[:at])
    return read_list(lines, at, "auto")


def _is_row(lines: list[str], at: int, separator: str) -> bool:
    """Whether a line names a video, or a file of another kind where a later line has a video."""
    cells = _filled(lines[at], separator)
    if any(map(looks_like_media, cells)):
        return True
    place = next((place for place, cell in enumerate(cells) if _names_a_file(cell)), None)
    if place is None:
        return False
    later = (_filled(line, separator) for line in lines[at + 1 : at + _MAX_TITLE_LINES])
    return any(len(row) == len(cells) and looks_like_media(row[place]) for row in later)


def _unnamed_columns(line: str, number: int, separator: str) -> list[str] | None:
    """Name the columns of a row that has no header, or return None for a line of a list."""
    first, *rest = _filled(line, separator)
    if not looks_like_media(first) and (
        any(map(looks_like_media, rest)) or not _names_a_file(first)
    ):
        if separator == "," and re.search(r", [^,]*$", line) and line[0] != '"':
            return None  # a path with a comma in it
        if len(rest) == 1:
            return ["label", "path"]
    elif not any(map(NUMBER.fullmatch, rest[1:])):
        return ["path", "label", *(f"column_{at}" for at in range(3, len(rest) + 2))]
    elif separator == "\t" and all(map(NUMBER.fullmatch, rest)):
        return None
    raise ManifestProblem(
        f"line {number}: {len(rest) + 1} columns and no header; add one, or set read.names"
    )


def _report_title(lines: list[str]) -> None:
    """With no header to mark where the data begins, a title cannot be told from a strange row."""
    for number, line in enumerate(lines, 1):
        if line.strip(" \t,;|") and not line.lstrip().startswith("# "):
            if re.fullmatch(r"\S+\s+\d+", line.strip()) and "/" in line:
                raise ManifestProblem(f"line {number}: {line!r} names no video; set read.layout")
            warn(f"taking line {number} of the manifest as a title: {line!r:.200}")


def _with_given_names(lines: list[str], separators: tuple[str, ...], given: list[str]) -> Table:
    first = next((line for line in lines if line.strip() and not _is_comment(line)), lines[0])
    fitting = (each for each in separators if len(_cells(first, each)) == len(given))
    return read_rows(lines, lines.index(first), next(fitting, separators[0]), given)


def _with_header(lines: list[str], at: int, separator: str) -> Table:
    header = _cells(lines[at].lstrip("# "), separator)
    check_size(1, len(header))
    # camelCase is deliberate. UPPER and Title Case are a matter of who typed the header.
    header = [name if re.search("[a-z][A-Z]", name) else name.lower() for name in header]
    header = ["_".join(name.split()) for name in header]
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise ManifestProblem(f"line {at + 1}: two columns are named {name!r}")
    if separator == " " and header == ["path", "label"]:  # whose paths may hold spaces
        return read_list(lines, at + 1, "list")
    return read_rows(lines, at + 1, separator, header)
