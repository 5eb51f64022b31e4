"""File names for lists that give an id instead of a path."""

import re
import string
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from raypipe.config import DatasetEntry, ManifestOptions
from raypipe.config.base import suggestion
from raypipe.manifest import table as names
from raypipe.manifest.datasets import entries
from raypipe.manifest.numbers import mark_of_whole_seconds, parse_seconds
from raypipe.manifest.roots import Root
from raypipe.manifest.table import (
    ManifestProblem,
    Needs,
    Table,
    find_column,
    folded,
    looks_like_media,
)
from raypipe.storage import locations

_ALIASES = {
    "id": names.ID_NAMES,
    "youtubeid": names.ID_NAMES,
    "label": names.LABEL_NAMES,
    "start": names.START_NAMES,
    "end": names.END_NAMES,
}
_PROBED_ROWS = 16
_SEARCHED_ROWS = 500
# A GIF beside a video is a preview of it.
_VIDEO_EXTENSIONS = tuple(each for each in names.VIDEO_EXTENSIONS if each != "gif")


class Pattern:
    """A `str.format` pattern over a row. `id`, `label`, `start` and `end` find their columns."""

    def __init__(self, text: str, columns: Collection[str]) -> None:
        self._parts = list(string.Formatter().parse(text))
        if any(re.search(r"\d{4}", spec or "") for _, _, spec, _ in self._parts):
            raise ValueError("a field is wider than a file's name can be")
        self.columns = {
            field: find_column(columns, (folded(field), *_ALIASES.get(folded(field), ())))
            for _, field, _, _ in self._parts
            if field is not None
        }
        self.extension = text.rpartition(".")[2].lower()
        self.whole_column = self.columns.get(text[1:-1])
        """The column that holds the whole name, if the pattern is just one field."""

    def names(self, table: Table) -> Iterator[str]:
        """Yield each row's file name."""
        parts = self._parts
        fields = [(self.columns[field] or "", spec or "") for _, field, spec, _ in parts if field]
        numbers = {str(cell) for name, spec in fields if spec for cell in table.columns[name]}
        mark = mark_of_whole_seconds(numbers)
        values = [_formatted(table, name, spec, mark) for name, spec in fields]
        template = "".join(
            literal.replace("%", "%%") + ("%s" if field else "") for literal, field, _, _ in parts
        )
        return (template % row for row in zip(*values, strict=True))


def _formatted(table: Table, name: str, spec: str, mark: str) -> list[str]:
    cells = table.columns[name]
    are_plain_ids = set(map(type, cells)) == {str} and "" not in cells and "#NAME?" not in cells
    if are_plain_ids and not spec:
        return cells
    return table.convert(name, partial(_format, spec, mark))


def _format(spec: str, mark: str, value: Any) -> str:
    if value == "#NAME?":
        raise ValueError("a spreadsheet has turned an id that begins with a dash into #NAME?")
    if value in (None, ""):
        raise ValueError("it is empty, and the file's name needs it")
    if spec[-1:] not in ("d", "f", "g"):
        return format(str(value), spec)
    if (number := parse_seconds(value, mark)) is None:
        raise ValueError(f"{value!r} is not a number")
    return format(int(number) if spec.endswith("d") else number, spec)


class FileNames(NamedTuple):
    """How the rows of one list get their files' names."""

    pattern: Pattern
    elsewhere: Sequence[Pattern] = ()
    """The same file in other folders, for the rows that `pattern` does not find."""
    extensions: Sequence[str] = ()
    """Those that a file may have in place of the pattern's, best first."""

    def names(self, table: Table, root: Root) -> list[str]:
        """Return each row's name. A file that is nowhere keeps the one that `pattern` gives."""
        chosen = list(self.pattern.names(table))
        if not self.extensions:
            return chosen
        absent: Sequence[int] = range(len(table))
        for pattern in (self.pattern, *self.elsewhere):
            if not absent:
                break
            with suppress(ManifestProblem):  # A column that this folder needs has gaps.
                is_first = pattern is self.pattern
                tried = list(chosen if is_first else pattern.names(table.take(absent)))
                found = dict(zip(absent, root.find_each(tried, self.extensions), strict=True))
                for at, name in found.items():
                    chosen[at] = name or chosen[at]
                absent = [at for at, name in found.items() if name is None]
        return chosen


def file_names_for(
    table: Table, root: Root, options: ManifestOptions, needs: Needs
) -> FileNames | None:
    """Return how a table's files are named, or None if a column has their paths."""
    if options.pattern is not None:
        return FileNames(_own_pattern(options.pattern, table))
    if options.columns.get("path"):
        return None
    further = [*needs.file_columns]
    if not needs.audio_files:
        further.append(needs.audio_column(table.columns) or "")
    own = table.without(further)
    if table.dataset and table.dataset.files:
        return _of_named_dataset(own, table.dataset, root, needs)
    return _of_list_of_ids(own, root, needs, has_links=len(own.columns) < len(table.columns))


def _own_pattern(text: str, table: Table) -> Pattern:
    try:
        pattern = Pattern(text, table.columns)
    except ValueError as error:
        raise ManifestProblem(f"read.pattern: {error}") from None
    for field, column in (pattern.columns or {"": None}).items():
        if column is None:
            hint = suggestion(field, table.columns)
            raise ManifestProblem(f"read.pattern names no column with {{{field}}}; {hint}")
    return pattern


def _of_named_dataset(
    table: Table, entry: DatasetEntry, root: Root, needs: Needs
) -> FileNames | None:
    """Copies of a dataset often add a column of paths, which says more than an id does."""
    sample = table.sample(_PROBED_ROWS)
    with_videos = [
        name for name, cells in sample.columns.items() if all(map(_is_video_file, cells))
    ]
    listed = find_column(with_videos, names.PATH_NAMES)
    if listed and root.has_any(sample.columns[listed]):
        return None
    wants_sound = needs.audio_files or entry is entries.ENTRIES["audioset"]
    candidates = _candidates(entry, table, wants_sound and entries.has_youtube_ids(entry))
    found = _first_that_finds(candidates, table, root)
    if found or listed:
        return found
    if not candidates:
        field = next(iter(Pattern(entry.files[0], ()).columns), "")
        hint = suggestion(field, table.columns)
        raise ManifestProblem(f"read.dataset needs the columns of {entry.files[0]}; {hint}")
    return FileNames(candidates[0].pattern)


def _of_list_of_ids(table: Table, root: Root, needs: Needs, has_links: bool) -> FileNames | None:
    """`has_links` says that a column names files, which are used if the ids find no video."""
    present = {folded(name) for name in table.columns}
    entry = entries.entry_by_columns(table.columns) or entries.ANY_LIST_OF_IDS
    has_links |= "contenturl" in present
    with_sound = False
    if entries.has_youtube_ids(entry):
        heads = (cell for column in table.columns.values() for cell in column[:_PROBED_ROWS])
        media = [cell for cell in heads if looks_like_media(cell)]
        if not _gives_only_ids(present, media):
            return None
        has_links |= any(re.search(f"{names.MEDIA_SUFFIX}$", each, re.I) for each in media)
        with_sound = not has_links and (needs.audio_files or entry is entries.ENTRIES["audioset"])
    candidates = _candidates(entry, table, with_sound)
    found = _first_that_finds(candidates, table, root)
    if found or has_links or not candidates:
        return found
    return FileNames(candidates[0].pattern)


def _gives_only_ids(present: set[str], media: list[str]) -> bool:
    """`present` has the folded names of the columns, and `media` some cells that name media."""
    if not present & set(names.ID_NAMES) or present & set(names.PATH_NAMES) - {"url"}:
        return False
    # A link to a YouTube page, as Panda-70M has beside its ids, is not the video's file.
    links_to_pages = any(map(names.is_upload_page, media))
    if "url" in present and not (present & set(names.YOUTUBE_ID_NAMES) or links_to_pages):
        return False
    return not any(map(_is_video_file, media))


def _is_video_file(cell: Any) -> bool:
    if not isinstance(cell, str) or locations.scheme_of(cell) in locations.HTTP_SCHEMES:
        return False
    return cell.rpartition(".")[2].lower() in names.VIDEO_EXTENSIONS


def _candidates(entry: DatasetEntry, table: Table, with_sound: bool) -> list[FileNames]:
    """Return the ways of naming that the table has the columns for, best first."""
    groups = [entries.in_folders([file], entry.folders) for file in entry.files]
    if with_sound:
        groups += [(file,) for file in entries.sound_files(entry)]
    # A column of numbers called `id` counts the rows, and would find other rows' videos.
    own_ids = table.columns.get(find_column(table.columns, ("id",)) or "", [])[:_PROBED_ROWS]
    if not all(str(cell).isdecimal() for cell in own_ids):
        by_video = [group for group in groups if "{youtube_id}" in group[0]]
        groups += [tuple(e.replace("{youtube_id}", "{id}") for e in group) for group in by_video]
    candidates = []
    for group in groups:
        patterns = [Pattern(text, table.columns) for text in group]
        usable = [pattern for pattern in patterns if all(pattern.columns.values())]
        for pattern in usable:
            is_sound = pattern.extension in names.AUDIO_EXTENSIONS
            extensions = names.AUDIO_EXTENSIONS if is_sound else _VIDEO_EXTENSIONS
            elsewhere = [other for other in usable if other is not pattern]
            candidates.append(FileNames(pattern, elsewhere, extensions))
    return candidates


def _first_that_finds(candidates: list[FileNames], table: Table, root: Root) -> FileNames | None:
    """Try the exact names on a few rows, and then any extension on many."""
    sample = table.sample(_PROBED_ROWS)
    for candidate in candidates:
        with suppress(ManifestProblem):  # A column that this pattern needs has gaps.
            if root.has_any(candidate.pattern.names(sample)):
                return candidate
    if locations.is_web(root.base):  # It would take a request for each name and extension.
        return None
    sample = table.sample(_SEARCHED_ROWS)
    for candidate in candidates:
        with suppress(ManifestProblem):
            tried = list(candidate.pattern.names(sample))
            found = list(filter(None, root.find_each(tried, candidate.extensions)))
            # `find_each` takes the names on trust where it may not list their folder.
            if root.has_any(found[:_PROBED_ROWS]):
                return candidate
    return None
