"""What every manifest format is first read into, and the column names that have a meaning."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Record(NamedTuple):
    line: int
    cells: dict[str, Any]


@dataclass
class Table:
    names: list[str]
    records: list[Record]
    unit: str = "line"
    """What `Record.line` counts."""
    separator: str = ""
    counts_from_end: bool = False
    """Whether a negative start or end has DALI's meaning."""

    def problem(self, record: Record, cause: str) -> ManifestProblem:
        return ManifestProblem(f"{self.unit} {record.line}: {cause}")


def folded(name: str) -> str:
    """A column's name without case, spaces, punctuation or a unit in brackets."""
    return re.sub(r"[(\[](s|sec|seconds)[)\]]|[\W_]", "", name.lower())


def looks_like_media(cell: object) -> bool:
    return isinstance(cell, str) and _MEDIA_NAME.fullmatch(cell) is not None
