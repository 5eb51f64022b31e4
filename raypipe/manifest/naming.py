"""File names for lists that give an id instead of a path."""

import string
from typing import Any

from raypipe.manifest import table as names
from raypipe.manifest.numbers import mark_of_whole_seconds, parse_seconds
from raypipe.manifest.table import Record, Table, folded
from raypipe.storage import locations, remote

_ALIASES = {
    "id": names.ID_NAMES,
    "youtubeid": names.ID_NAMES,
    "label": names.LABEL_NAMES,
    "start": names.START_NAMES,
    "end": names.END_NAMES,
}
_FOLDERS = ("", "{label}/", "{split}/", "{split}/{label}/", "video/", "videos/")
_PROBED_ROWS = 24


def find_column(table: Table, spellings: tuple[str, ...]) -> str | None:
    """The column with the best of these folded names."""
    by_name = {folded(name): name for name in reversed(table.names)}
    exact = (each if each in table.names else by_name.get(each) for each in spellings)
    return next(filter(None, exact), None)


class Pattern:
    """A `str.format` pattern over a row. `id`, `label`, `start` and `end` find their columns."""

    def __init__(self, table: Table, text: str) -> None:
        self._table, self._parts = table, list(string.Formatter().parse(text))
        self.columns = {
            field: find_column(table, (folded(field), *_ALIASES.get(folded(field), ())))
            for _, field, _, _ in self._parts
            if field is not None
        }
        numeric = [self.columns[field] for _, field, spec, _ in self._parts if field and spec]
        cells = [row.cells.get(name) for row in table.records for name in numeric if name]
        self._mark = mark_of_whole_seconds(cells)

    def name(self, record: Record) -> str:
        pieces = []
        for literal, field, spec, _ in self._parts:
            pieces.append(literal)
            if field is not None:
                value = record.cells.get(self.columns[field] or "")
                try:
                    pieces.append(self._format(value, spec or ""))
                except ValueError as error:
                    raise self._table.problem(record, f"{self.columns[field]}: {error}") from None
        return "".join(pieces)

    def _format(self, value: Any, spec: str) -> str:
        if value == "#NAME?":
            raise ValueError("a spreadsheet has turned an id that begins with a dash into #NAME?")
        if value in (None, ""):
            raise ValueError("it is empty, and the file's name needs it")
        if spec[-1:] not in ("d", "f", "g"):
            return format(str(value), spec)
        if (number := parse_seconds(value, self._mark)) is None:
            raise ValueError(f"{value!r} is not a number")
        return format(int(number) if spec.endswith("d") else number, spec)


def dataset_pattern(table: Table, base: str) -> Pattern | None:
    """The naming of a known dataset's files: the first under which some are found on disk."""
    present = {folded(name) for name in table.names}
    has_url = "contenturl" in present
    if has_url and {"videoid", "pagedir"} <= present:  # WebVid
        candidates = ["{page_dir}/{id}.mp4", "videos/{page_dir}/{id}.mp4", "{id}.mp4"]
    elif {"videoid", "wav", "videopath"} <= present:  # CAV-MAE, whose video_path is a folder
        candidates = ["{id}.mp4"]
    elif present & set(names.ID_NAMES) and not present & set(names.PATH_NAMES) - {"url"}:
        if "url" in present and not present & set(names.YOUTUBE_ID_NAMES):
            return None
        files = ["{id}_{start:06d}_{end:06d}.mp4", "{id}_{start:06d}.mp4", "{id}_{start:.3f}.mp4"]
        if "positivelabels" in present:  # AudioSet, whose downloaders agree on no name
            files.reverse()
        files += ["{id}_{start:d}.mp4", "{id}_{start:d}_{end:d}.mp4", "{id}.mp4", "Y{id}.mp4"]
        candidates = [folder + file for file in files for folder in _FOLDERS]
    else:
        return None

    step = max(1, len(table.records) // _PROBED_ROWS)
    probed = table.records[:_PROBED_ROWS] + table.records[_PROBED_ROWS::step]
    sample = Table(table.names, probed, table.unit, table.separator)
    usable = [text for text in candidates if all(Pattern(sample, text).columns.values())]
    for text in usable:
        trial = Pattern(sample, text)
        has_fields = [
            row for row in probed if all(row.cells.get(c or "") for c in trial.columns.values())
        ]
        if any(remote.exists(locations.join(base, trial.name(row))) for row in has_fields):
            return Pattern(table, text)
    return None if has_url else Pattern(table, usable[0])
