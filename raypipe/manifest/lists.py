"""Lists with no header and spaces between fields: `path [label...]` and `path label start end`."""

import itertools
import re
from collections.abc import Iterator

from raypipe.errors import warn
from raypipe.manifest.table import MEDIA_SUFFIX, OTHER_SUFFIX, ManifestProblem, Table

_NAME_THEM = "name the fields, as in read.names: [path, start, end]"
_NUMBER = r"-?\d+(?:[.,]\d+)?"
# A path may hold spaces, so it ends at its closing quote, its extension, or the numbers after it.
_QUOTED = re.compile(r"""(["'])(.+?)\1(?:\s+(.*))?""")
_BY_EXTENSION = re.compile(rf"(.*{MEDIA_SUFFIX})(?:\s+(.*))?", re.IGNORECASE)
_HOLDS_MEDIA = re.compile(rf"""{MEDIA_SUFFIX}(["'\s,;|]|$)""", re.IGNORECASE)
_URL = re.compile(r"([a-z0-9]+://\S+)(?:\s+(.*))?", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(rf"{_NUMBER}(\s+{_NUMBER})+")
_BY_OTHER_EXTENSION = re.compile(rf"(\S+{OTHER_SUFFIX})(?:\s+(.*))?", re.IGNORECASE)
_TIME = r"\d+(?::\d\d)*(?:[.,]\d+)?s?"
_TWO_TIMES = re.compile(rf"{_TIME}\s+{_TIME}")


def is_list_line(line: str) -> bool:
    """Whether a line surely names a video, and so is no title."""
    line = line.strip()
    return bool(_HOLDS_MEDIA.search(line) or _URL.fullmatch(line))


def is_other_list_line(line: str) -> bool:
    """Whether a line is like `clip.xyz label` or `my clip.xyz 3`, with an unknown extension."""
    path, rest = _split(line.strip()) if line.strip() else ("", "")
    has_extension = re.search(f"{OTHER_SUFFIX}$", path[-6:], re.IGNORECASE)
    return bool(has_extension and (rest or " " not in path) and not re.search(r"[,;|\t]", path))


def _split(line: str) -> tuple[str, str]:
    if (found := _QUOTED.fullmatch(line)) and not found[3] and _BY_EXTENSION.fullmatch(found[2]):
        return _split(found[2])  # a spreadsheet has quoted the whole line
    if found:
        return found[2], found[3] or ""
    for pattern in (_BY_EXTENSION, _URL, _BY_OTHER_EXTENSION):
        if found := pattern.fullmatch(line):
            return found[1], (found[2] or "").strip()
    words = list(re.finditer(r"\S+", line))
    while len(words) > 1 and re.fullmatch(_NUMBER, words[-1][0]):
        words.pop()
    return line[: words[-1].end()], line[words[-1].end() :].strip()


def _entries(lines: list[str], first: int) -> Iterator[tuple[int, str, str]]:
    """Yield (line number, path, the rest of the line)."""
    for number, line in enumerate(itertools.islice(lines, first, None), first + 1):
        if (line := line.strip(" \t\xa0").rstrip(",;|").rstrip()) and not line.startswith("# "):
            yield number, *_split(line)


def _cells(layout: str, number: int, path: str, rest: str) -> tuple[int, dict[str, object]]:
    cells: dict[str, object] = {"path": path}
    if layout == "dali":
        fields = rest.split()
        if not 1 <= len(fields) <= 3:
            raise ManifestProblem(f"line {number}: expected `path label [start [end]]`")
        cells |= zip(("label", "start", "end"), fields, strict=False)
        if re.fullmatch(r"0+([.,]0*)?", str(cells.get("end"))):  # to DALI, the video's end
            del cells["end"]
    elif rest:
        cells["label"] = rest.split() if layout == "multilabel" else rest.strip('"')
    return number, cells


def read_list(lines: list[str], first: int, layout: str) -> Table:
    entries = list(_entries(lines, first))
    if layout == "auto":
        layout = _guess_layout(entries)
        _report_other_reading(entries, layout)
    records = (_cells(layout, *entry) for entry in entries)
    return Table.from_records(records, separator=" ", counts_from_end=layout == "dali")


def _report_other_reading(entries: list[tuple[int, str, str]], layout: str) -> None:
    """Warn if every line could also hold a start and an end in another place."""
    fields = [rest.split() for _, _, rest in entries]
    if layout == "dali":
        # Only a whole number of a label, followed by a span with fractions, leaves no doubt.
        is_unclear = not any(len(each) == 3 and re.search("[.,-]", each[2]) for each in fields)
        reading = "a label, a start and perhaps an end"
    elif layout == "multilabel":
        is_unclear = all(len(each) == 3 and _rises(each[0], each[1]) for each in fields)
        reading = "several labels"
    else:
        ends = ((" ".join(each[:2]), " ".join(each[-2:])) for each in fields)
        is_unclear = all(any(map(_TWO_TIMES.fullmatch, pair)) for pair in ends)
        reading = "one label"
    if entries and is_unclear:
        number, _, rest = next(entry for entry in entries if len(entry[2].split()) > 1)
        guess = f"taking {rest!r:.80} in line {number} as {reading}"
        warn(f"{guess}; to confirm it, set read.layout: {layout}; or {_NAME_THEM}")


def _rises(first: str, second: str) -> bool:
    return first.isdecimal() and second.isdecimal() and float(first) < float(second)


def _guess_layout(entries: list[tuple[int, str, str]]) -> str:
    for number, path, rest in entries:
        if not _BY_EXTENSION.fullmatch(path) and not _URL.fullmatch(path):
            if re.search(r"[,;\t|]", path):
                raise ManifestProblem(
                    f"line {number}: no column names a video; name one `path`, "
                    "or set read.dataset, read.columns.path or read.pattern"
                )
            if len(rest.split()) == 2:
                raise ManifestProblem(
                    f"line {number}: this looks like `frame_folder count label`, and raypipe "
                    "reads video files; if it is not, set read.layout"
                )
    several = [
        (number, [float(field.replace(",", ".")) for field in rest.split()], rest)
        for number, _, rest in entries
        if _SEVERAL_NUMBERS.fullmatch(rest)
    ]
    if not several:
        return "list"
    for number, _, rest in several:
        if re.search("[.,]", rest.split()[0]):  # A label would be a whole number.
            raise ManifestProblem(
                f"line {number}: {rest!r:.80} may begin with a label or a time; {_NAME_THEM}"
            )
    if any(re.search("[.,-]", rest) for _, _, rest in several):
        return "dali"
    could_be_spans = [len(n) == 2 or (len(n) == 3 and not 0 < n[2] <= n[1]) for _, n, _ in several]
    if not all(could_be_spans):
        return "multilabel"
    if len(several) == len(entries) and all(len(numbers) == 3 for _, numbers, _ in several):
        return "dali"
    raise ManifestProblem(
        f"line {several[0][0]}: {several[0][2]!r} may be several labels, or a label and a span; "
        "set read.layout to multilabel or dali"
    )
