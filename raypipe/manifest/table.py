"""What every manifest format is first read into, and the column names that have a meaning."""

import functools
import itertools
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple, Self, TypeVar

from raypipe import limits
from raypipe.config import DatasetEntry
from raypipe.storage import locations

_Value = TypeVar("_Value")
_CHUNK_ROWS = 20_000

VIDEO_EXTENSIONS = (
    *("mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "f4v", "ts", "mts", "m2ts", "mpg", "mpeg"),
    *("vob", "wmv", "asf", "ogv", "3gp", "3g2", "mxf", "gif", "y4m", "h264", "h265", "hevc", "ivf"),
    *("264", "265", "266", "h266", "vvc", "avc", "av1", "obu", "m1v", "m2v", "mpv", "mpe", "mp2v"),
    *("m2t", "m2p", "tp", "trp", "mod", "tod", "vro", "dv", "dif", "qt", "3gpp", "mp4v", "divx"),
    *("xvid", "ogm", "rm", "rmvb", "wtv", "nut", "mjpeg", "mjpg", "mj2", "vc1", "dav", "amv"),
)
AUDIO_EXTENSIONS = (
    *("wav", "flac", "mp3", "m4a", "aac", "ogg", "opus", "mka", "wma", "aiff", "aif", "oga", "m4b"),
    *("mp2", "ac3", "eac3", "amr", "caf", "au", "w64", "wv", "ape"),
)
MEDIA_SUFFIX = rf"\.(?:{'|'.join(VIDEO_EXTENSIONS + AUDIO_EXTENSIONS)})"
# An extension that raypipe does not know, and that is no document's and no word of a column's name.
OTHER_SUFFIX = (
    r"(?<=\S)\.(?!(?:[ct]sv|txt|json|xlsx?|id|name|path|file|url|key)\b)(?=\d*[a-z])[a-z\d]{2,4}"
)
_MEDIA_NAME = re.compile(rf".*{MEDIA_SUFFIX}|[a-z0-9]+://\S+", re.IGNORECASE)
_UPLOAD_PAGE = re.compile(r"https?://((www\.|m\.)?youtube\.com|youtu\.be)/")

# Spellings as `folded` leaves them, best first.
PATH_NAMES = (
    *("path", "videopath", "filepath", "filename", "file", "videofile", "clippath", "video"),
    *("audiopath", "url", "videourl", "uri", "contenturl"),
)
YOUTUBE_ID_NAMES = ("youtubeid", "ytid")
ID_NAMES = (*YOUTUBE_ID_NAMES, "videoid")
LABEL_NAMES = ("label", "labels", "positivelabels", "class", "category")
START_NAMES = ("start", "startseconds", "startsec", "starttime", "timestart")
END_NAMES = ("end", "endseconds", "endsec", "endtime", "timeend")
LOCATED = "\0located"
"""The column of a table whose videos are found already. It holds each one's full path."""
AUDIO_PATH: Final = "audio_path"
"""The column that names a separate file for a row's sound."""


class Needs(NamedTuple):
    """What a clip's settings change about reading its manifest."""

    audio_files: bool = False
    """Whether a file of sound counts as much as a video."""
    file_columns: tuple[str, ...] = ()
    """The columns that name further files of a row, apart from `audio_path`."""
    spans_in_frames: bool = False
    """Whether the user has said that starts and ends are frame numbers."""
    spec_columns: tuple[str, ...] = ()
    """Other columns that the settings read by name, such as offsets. They take no role."""
    separate_audio: bool = True
    """Whether `audio_path` names a row's sound. To releases 0.1 and 0.2 it was any column."""

    def audio_column(self, columns: Collection[str]) -> str | None:
        """Return the column that names the rows' sound, unless `read.columns` names another."""
        return find_column(columns, ("audiopath",)) if self.separate_audio else None


class ManifestProblem(Exception):
    """Becomes a `ConfigError` that names the manifest."""


@dataclass
class Table:
    """Held by column, as a dict for each of millions of rows would take gigabytes."""

    columns: dict[str, list[Any]]
    """All equally long. None stands where a row has no value."""
    lines: Sequence[int]
    """Where each row is in the file."""
    unit: str = "line"
    """What `lines` counts."""
    separator: str = ""
    counts_from_end: bool = False
    """Whether a negative start or end has DALI's meaning."""
    describes_files: bool = False
    """Whether the columns came with the files, so that their times and keys are only facts."""
    dataset: DatasetEntry | None = None
    """The entry that `read.dataset` names, once the table has been shaped by it."""
    new_columns: frozenset[str] = frozenset()
    """The columns that release 0.2.0 did not give for the same input."""

    @classmethod
    def from_records(cls, records: Iterable[tuple[int, dict[str, Any]]], **facts: Any) -> Self:
        """Gather (line, cells by name), whose names may differ from row to row."""
        columns: dict[str, list[Any]] = {}
        lines = array("q")
        for chunk in chunks(records):
            numbers, rows = zip(*chunk, strict=True)
            names = dict.fromkeys(itertools.chain.from_iterable(rows))
            check_size(len(lines) + len(rows), len(names.keys() | columns.keys()))
            for name in names:
                if name not in columns:
                    columns[name] = [None] * len(lines)
            for name, column in columns.items():
                column += shared([row.get(name) for row in rows])
            lines.extend(numbers)
        return cls(columns, lines, **facts)

    @classmethod
    def joined(cls, tables: Iterable[Self]) -> Self:
        """Put tables one after another, whatever columns each has."""
        columns: dict[str, list[Any]] = {}
        rows = 0
        for table in tables:
            check_size(rows + len(table), len(columns.keys() | table.columns.keys()))
            for name in table.columns:
                if name not in columns:
                    columns[name] = [None] * rows
            for name, column in columns.items():
                column += table.columns.get(name) or [None] * len(table)
            rows += len(table)
        return cls(columns, range(1, rows + 1), "row")

    @classmethod
    def of_one_dataset(cls, tables: Sequence[Self]) -> Self:
        """Join a named dataset's lists."""
        if len(tables) == 1:
            return tables[0]
        joined = cls.joined(tables)
        joined.dataset = next(filter(None, (table.dataset for table in tables)), None)
        return joined

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def is_read_already(self) -> bool:
        """Whether these are rows that raypipe has given, whose paths and spans are settled."""
        if not (self and {"key", "path"} <= self.columns.keys()):
            return False
        path = str(self.columns["path"][0])
        return path.startswith(("/", "<bytes ")) or bool(locations.scheme_of(path))

    def without(self, names: Collection[str]) -> Self:
        columns = {name: cells for name, cells in self.columns.items() if name not in names}
        return replace(self, columns=columns)

    def take(self, rows: Sequence[int]) -> Self:
        columns = {name: [column[at] for at in rows] for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[at] for at in rows])

    def sample(self, count: int) -> Self:
        """Return the first `count` rows, and about as many from all through the table."""
        step = max(1, len(self) // count)
        return self.take(sorted({*range(len(self))[:count], *range(0, len(self), step)}))

    def convert(self, name: str, conversion: Callable[[Any], _Value]) -> list[_Value]:
        """Map a column. A ValueError becomes a problem that names the row."""
        cells = self.columns[name]
        convert_cell = conversion
        # Numbers are not remembered, as 1, 1.0 and True would be taken for one another.
        if set(map(type, cells)) <= {str, type(None)}:
            convert_cell = functools.lru_cache(_CHUNK_ROWS)(conversion)
        values: list[_Value] = []
        try:
            for cell in cells:
                values.append(convert_cell(cell))
        except ValueError as error:
            where = f"{self.unit} {self.lines[len(values)]}"
            raise ManifestProblem(f"{where}: {name}: {error}") from None
        return values


def check_size(rows: int, columns: int = 1) -> None:
    for count, unit, limit in [
        (rows, "rows", limits.MAX_MANIFEST_ROWS),
        (columns, "columns", limits.MAX_MANIFEST_COLUMNS),
        (rows * columns, "cells", limits.MAX_MANIFEST_CELLS),
    ]:
        if count > limit:
            raise ManifestProblem(f"it is over the limit of {limit:,} {unit}; split it up")


def find_column(columns: Collection[str], spellings: tuple[str, ...]) -> str | None:
    """Return the column with the best of these folded names."""
    by_name = _by_folded_name(tuple(columns))
    found = (each if each in columns else by_name.get(each) for each in spellings)
    return next(filter(None, found), None)


@functools.lru_cache(2)
def _by_folded_name(columns: tuple[str, ...]) -> dict[str, str]:
    return {folded(name): name for name in reversed(columns)}


def chunks(items: Iterable[_Value]) -> Iterator[list[_Value]]:
    source = iter(items)
    return iter(lambda: list(itertools.islice(source, _CHUNK_ROWS)), [])


def shared(cells: list[Any]) -> list[Any]:
    """Return the cells, with one object for equal texts, such as labels."""
    seen: dict[str, str] = {}
    if set(map(type, cells)) == {str}:
        return list(map(seen.setdefault, cells, cells))
    return [seen.setdefault(cell, cell) if type(cell) is str else cell for cell in cells]


def folded(name: str) -> str:
    """Return a column's name without case, spaces, punctuation or a unit in brackets."""
    return re.sub(r"[(\[](s|sec|seconds)[)\]]|[\W_]", "", name.lower())


def media_extensions(audio_files: bool) -> set[str]:
    return {*VIDEO_EXTENSIONS, *(AUDIO_EXTENSIONS if audio_files else ())}


def looks_like_media(cell: object) -> bool:
    return isinstance(cell, str) and _MEDIA_NAME.fullmatch(cell) is not None


def is_upload_page(cell: object) -> bool:
    """Whether a cell links to a page on YouTube, which is not a video's file."""
    return isinstance(cell, str) and _UPLOAD_PAGE.match(cell) is not None
