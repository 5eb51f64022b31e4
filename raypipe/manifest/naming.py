"""File names for lists that give an id instead of a path."""

import re
import string
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from raypipe.manifest import table as names
from raypipe.manifest.numbers import mark_of_whole_seconds, parse_seconds
from raypipe.manifest.roots import Root
from raypipe.manifest.table import ManifestProblem, Table, find_column, folded, looks_like_media
from raypipe.storage import locations

_ALIASES = {
    "id": names.ID_NAMES,
    "youtubeid": names.ID_NAMES,
    "label": names.LABEL_NAMES,
    "start": names.START_NAMES,
    "end": names.END_NAMES,
}
_FOLDERS = ("", "{label}/", "{split}/", "{split}/{label}/", "video/", "videos/")
_AUDIO_FOLDERS = ("", "audio/", "{split}/")
_PROBED_ROWS = 16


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

    def names(self, table: Table) -> Iterator[str]:
        """Yield each row's file name."""
        parts = self._parts
        fields = [(self.columns[field] or "", spec or "") for _, field, spec, _ in parts if field]
        numbers = {str(cell) for name, spec in fields if spec for cell in table.columns[name]}
        mark = mark_of_whole_seconds(numbers)
        values = [table.convert(name, partial(_format, spec, mark)) for name, spec in fields]
        template = "".join(
            literal.replace("%", "%%") + ("%s" if field else "") for literal, field, _, _ in parts
        )
        return (template % row for row in zip(*values, strict=True))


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


def _is_video_file(cell: str) -> bool:
    is_link = locations.scheme_of(cell) in locations.HTTP_SCHEMES
    return not is_link and cell.rpartition(".")[2].lower() in names.VIDEO_EXTENSIONS


def dataset_pattern(table: Table, root: Root, audio_files: bool) -> Pattern | None:
    """Return how a known dataset names its files: the first way under which some are found."""
    present = {folded(name) for name in table.columns}
    has_paths = "contenturl" in present
    heads = (cell for column in table.columns.values() for cell in column[:_PROBED_ROWS])
    media = [cell for cell in heads if looks_like_media(cell)]
    if has_paths and {"videoid", "pagedir"} <= present:  # WebVid
        candidates = ["{page_dir}/{id}.mp4", "videos/{page_dir}/{id}.mp4", "{id}.mp4"]
    elif {"videoid", "wav", "videopath"} <= present:  # CAV-MAE, whose video_path is a folder
        candidates = ["{id}.mp4"]
    elif present & set(names.ID_NAMES) and not present & set(names.PATH_NAMES) - {"url"}:
        # A link to a YouTube page, as Panda-70M has beside its ids, is not the video's file.
        links_to_pages = any(map(names.is_upload_page, media))
        if "url" in present and not (present & set(names.YOUTUBE_ID_NAMES) or links_to_pages):
            return None
        if any(map(_is_video_file, media)):  # A column of real paths says more than an id does.
            return None
        # A column of links or of audio files is used if no video is found under its id.
        has_paths = has_paths or any(
            re.search(f"{names.MEDIA_SUFFIX}$", each, re.I) for each in media
        )
        files = ["{id}_{start:06d}_{end:06d}.mp4", "{id}_{start:06d}.mp4", "{id}_{start:.3f}.mp4"]
        if "positivelabels" in present:  # AudioSet, whose downloaders agree on no name
            files.reverse()
        files += ["{id}_{start:d}.mp4", "{id}_{start:d}_{end:d}.mp4", "{id}.mp4", "Y{id}.mp4"]
        candidates = [folder + file for file in files for folder in _FOLDERS]
        if (audio_files or "positivelabels" in present) and not has_paths:
            stems = [*(file.removesuffix(".mp4") for file in files), "Y{id}_{start:.3f}_{end:.3f}"]
            files = [f"{stem}.{extension}" for stem in stems for extension in ("wav", "flac")]
            candidates += [folder + file for file in files for folder in _AUDIO_FOLDERS]
    else:
        return None

    sample = table.sample(_PROBED_ROWS)
    patterns = (Pattern(text, table.columns) for text in candidates)
    usable = [pattern for pattern in patterns if all(pattern.columns.values())]
    for pattern in usable:
        with suppress(ManifestProblem):  # a column that this pattern needs has gaps
            if root.has_any(pattern.names(sample)):
                return pattern
    return None if has_paths else usable[0]
