"""What every manifest format is first read into, and the column names that have a meaning."""

import functools
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

_Value = TypeVar("_Value")
_CHUNK_ROWS = 20_000

VIDEO_EXTENSIONS = (
    *("mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "f4v", "ts", "mts", "m2ts", "mpg", "mpeg"),
    *("vob", "wmv", "asf", "ogv", "3gp", "3g2", "mxf", "gif", "y4m", "h264", "h265", "hevc", "ivf"),
)
AUDIO_EXTENSIONS = ("wav", "flac", "mp3", "m4a", "aac", "ogg", "opus", "mka", "wma", "aiff")
MEDIA_SUFFIX = rf"\.(?:{'|'.join(VIDEO_EXTENSIONS + AUDIO_EXTENSIONS)})"
_MEDIA_NAME = re.compile(rf".*{MEDIA_SUFFIX}|[a-z0-9]+://\S+", re.IGNORECASE)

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

    @classmethod
    def from_records(cls, records: Iterable[tuple[int, dict[str, Any]]], **facts: Any) -> Self:
        """From (line, cells by name), whose names may differ from row to row."""
        columns: dict[str, list[Any]] = {}
        lines = array("q")
        for chunk in chunks(records):
            numbers, rows = zip(*chunk, strict=True)
            for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
                if name not in columns:
                    columns[name] = [None] * len(lines)
            for name, column in columns.items():
                column += shared([row.get(name) for row in rows])
            lines.extend(numbers)
        return cls(columns, lines, **facts)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Sequence[int]) -> Self:
        columns = {name: [column[at] for at in rows] for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[at] for at in rows])

    def convert(self, name: str, conversion: Callable[[Any], _Value]) -> list[_Value]:
        """Map a column. A ValueError becomes a problem that names the row."""
        remembering = functools.lru_cache(_CHUNK_ROWS)(conversion)
        values: list[_Value] = []
        try:
            for cell in self.columns[name]:
                values.append(remembering(cell) if isinstance(cell, str) else conversion(cell))
        except ValueError as error:
            where = f"{self.unit} {self.lines[len(values)]}"
            raise ManifestProblem(f"{where}: {name}: {error}") from None
        return values


def chunks(items: Iterable[_Value]) -> Iterator[list[_Value]]:
    source = iter(items)
    return iter(lambda: list(itertools.islice(source, _CHUNK_ROWS)), [])


def shared(cells: Iterable[Any]) -> list[Any]:
    """The cells, with one object for equal texts, such as labels."""
    seen: dict[str, str] = {}
    return [seen.setdefault(cell, cell) if isinstance(cell, str) else cell for cell in cells]


def folded(name: str) -> str:
    """A column's name without case, spaces, punctuation or a unit in brackets."""
    return re.sub(r"[(\[](s|sec|seconds)[)\]]|[\W_]", "", name.lower())


def looks_like_media(cell: object) -> bool:
    return isinstance(cell, str) and _MEDIA_NAME.fullmatch(cell) is not None
