"""Lists with no header and spaces between fields: `path [label...]` and `path label start end`."""

import itertools
import re
from collections.abc import Iterator

from raypipe.manifest.table import MEDIA_SUFFIX, ManifestProblem, Table

_NUMBER = r"-?\d+(?:[.,]\d+)?"
# A path may hold spaces, so it ends at its closing quote, its extension, or the numbers after it.
_QUOTED = re.compile(r"""(["'])(.+?)\1(?:\s+(.*))?""")
_BY_EXTENSION = re.compile(rf"(.*{MEDIA_SUFFIX})(?:\s+(.*))?", re.IGNORECASE)
_HOLDS_MEDIA = re.compile(rf"""{MEDIA_SUFFIX}(["'\s,;|]|$)""", re.IGNORECASE)
_URL = re.compile(r"([a-z0-9]+://\S+)(?:\s+(.*))?", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(rf"{_NUMBER}(\s+{_NUMBER})+")
_BY_NUMBERS = re.compile(rf"(.+?)((?:\s+{_NUMBER})*)")


def is_list_line(line: str) -> bool:
    """Whether a line surely names a video, and so is no title."""
    line = line.strip()
    return bool(_HOLDS_MEDIA.search(line) or _URL.fullmatch(line))


def _split(line: str) -> tuple[str, str]:
    if (found := _QUOTED.fullmatch(line)) and not found[3] and _BY_EXTENSION.fullmatch(found[2]):
        return _split(found[2])  # a spreadsheet has quoted the whole line
    if found:
        return found[2], found[3] or ""
    found = _BY_EXTENSION.fullmatch(line) or _URL.fullmatch(line) or _BY_NUMBERS.fullmatch(line)
    assert found is not None
    return found[1], (found[2] or "").strip()


def _entries(lines: list[str], first: int) -> Iterator[tuple[int, str, str]]:
    """(line number, path, the rest of the line)."""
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
    records = (_cells(layout, *entry) for entry in entries)
    return Table.from_records(records, separator=" ", counts_from_end=layout == "dali")


def _guess_layout(entries: list[tuple[int, str, str]]) -> str:
    for number, path, rest in entries:
        if not _BY_EXTENSION.fullmatch(path) and not _URL.fullmatch(path):
            if re.search(r"[,;\t|]", path):
                raise ManifestProblem(
                    f"line {number}: no column names a video; name one `path`, "
                    "or set read.columns.path or read.pattern"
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
