"""Which files a row reads, and what it takes from each. They all share the row's clock."""

import math
import os
from typing import NamedTuple

from raypipe.config import ClipSpec
from raypipe.errors import DecodeError
from raypipe.manifest.table import AUDIO_PATH
from raypipe.sample import Row, UnreadPath, is_empty_cell
from raypipe.storage.places import path_of_bytes


class RowFile(NamedTuple):
    """One of a row's files, described as if it were the row's only one."""

    spec: ClipSpec
    """It has only the views that show this file, and audio only if the sound comes from here."""
    row: Row
    """Its `path` is this file. Its span and its times are still on the row's clock."""
    offset_seconds: float = 0.0
    """The file's time at the row's time 0."""
    columns: tuple[str, ...] = ("path",)
    """The columns that name it."""
    max_seconds: float = math.inf
    """How much of the row's span is needed, from its start."""

    @property
    def path(self) -> str:
        path: str = self.row["path"]
        return path


def file_columns(spec: ClipSpec) -> list[str]:
    """Return the columns other than `path` that can name a row's files."""
    return list(dict.fromkeys([*spec.file_columns, AUDIO_PATH]))


def files_of(spec: ClipSpec, row: Row) -> list[RowFile]:
    """Return the row's files, beginning with the first view's.

    Raises:
        DecodeError: The row lacks a view's file or its offset.
    """
    audio_path = None if spec.audio is None else _path_in(row, AUDIO_PATH)
    if not (audio_path or spec.file_columns or spec.offset_columns):
        return [RowFile(spec, row)]

    # Views share a decode if they have the same file at the same offset.
    view_names: dict[tuple[str, float], list[str]] = {}
    columns: dict[tuple[str, float], list[str]] = {}
    for name, view in spec.all_views.items():
        column = getattr(view, "path_column", None) or "path"
        path = _path_in(row, column)
        if path is None:
            raise DecodeError("missing", row["path"], f"its column {column!r} names no file")
        place = (path, _offset_in(row, getattr(view, "offset_column", None)))
        view_names.setdefault(place, []).append(name)
        columns.setdefault(place, []).append(column)

    own_places = [place for place in view_names if place[0] == row["path"]]
    own_place = own_places[0] if own_places else (row["path"], 0.0)
    if own_places:
        columns[own_place].append("path")
    sound_place = None
    if audio_path:
        sound_place = (audio_path, _offset_in(row, spec.audio_offset_column))
        columns.setdefault(sound_place, []).append(AUDIO_PATH)
    elif spec.audio is not None:
        sound_place = own_place
        columns.setdefault(sound_place, []).append("path")

    files = []
    for place, named_by in columns.items():
        path, offset_seconds = place
        part = _part_of(spec, view_names.get(place, []), place == sound_place, "path" in named_by)
        own_row = row | {"path": path}
        files.append(RowFile(part, own_row, offset_seconds, tuple(dict.fromkeys(named_by))))
    return files


def _part_of(spec: ClipSpec, view_names: list[str], is_heard: bool, is_own: bool) -> ClipSpec:
    changes: dict[str, object] = {}
    if not view_names:
        changes |= {"frames": 0, "views": None}
    elif spec.views:
        changes["views"] = {name: spec.views[name] for name in view_names}
    if not is_heard:
        changes |= {"audio": None, "audio_stream": None}
    if not is_own:
        changes["video_stream"] = None
    return spec.model_copy(update=changes)


def _path_in(row: Row, column: str) -> str | None:
    cell = row.get(column)
    if isinstance(cell, bytes | bytearray | memoryview):
        return path_of_bytes(cell)
    if is_empty_cell(cell) or isinstance(cell, UnreadPath):
        return None
    if isinstance(cell, str | os.PathLike):
        return os.fspath(cell)
    raise DecodeError("missing", row["path"], f"its column {column!r} holds {cell!r:.80}, no path")


def _offset_in(row: Row, column: str | None) -> float:
    """An empty cell does not count as 0, as that would show another episode without a sign."""
    if column is None:
        return 0.0
    try:
        seconds = float(row[column])
    except (KeyError, TypeError, ValueError):
        seconds = math.nan
    if not math.isfinite(seconds):
        cause = f"its column {column!r} needs an offset in seconds, not {row.get(column)!r:.80}"
        raise DecodeError("out-of-range", row["path"], cause)
    return seconds
