"""Tables that hold the videos' bytes: which column that is, and what each video is called."""

import posixpath
from collections.abc import Collection
from typing import Any

from raypipe.config import ManifestOptions
from raypipe.manifest import table as names
from raypipe.manifest.roots import Root
from raypipe.manifest.rows import locate_names, path_column
from raypipe.manifest.table import (
    AUDIO_PATH,
    LOCATED,
    ManifestProblem,
    Needs,
    Table,
    find_column,
    folded,
)
from raypipe.storage.places import path_of_bytes

_VIDEO_NAMES = (
    *("video", "videobytes", "videodata", "videoblob", "videofile", "videocontent", "path"),
    *("media", "bytes", *names.VIDEO_EXTENSIONS),
)
_AUDIO_NAMES = ("audio", "audiobytes", *names.AUDIO_EXTENSIONS)
_VAGUE_NAMES = ("data", "content", "contents", "blob", "binary", "file", *_AUDIO_NAMES)
_PROBED_ROWS = 16


def video_column(
    binary: Collection[str], others: Table, root: Root, options: ManifestOptions, needs: Needs
) -> str | None:
    """Return the binary column that holds the videos, or None if the table only names them.

    Args:
        binary: The names of the columns of bytes, or of `{bytes, path}` structs.
        others: The table without those.
        root: Where the table's paths would lead.
        options: The user's settings.
        needs: What the clip's settings ask for.
    """
    if not binary or options.pattern:
        return None
    if asked := options.columns.get("path"):
        return None if asked in others.columns else find_column(binary, (asked, folded(asked)))
    further = further_file_columns(binary, options, needs)
    binary = [name for name in binary if name not in further]
    if not binary:
        return None
    if plain := find_column(binary, _VIDEO_NAMES + (_AUDIO_NAMES if needs.audio_files else ())):
        return plain
    by_ending = (name for name in binary if folded(name).endswith(("bytes", "data", "blob")))
    vague = find_column(binary, _VAGUE_NAMES) or next(by_ending, None)
    if listed := path_column(others, needs):
        cells = others.sample(_PROBED_ROWS).columns[listed]
        return None if not vague or root.has_any(e for e in cells if isinstance(e, str)) else vague
    if vague or find_column(others.columns, names.ID_NAMES):
        return vague
    if len(binary) > 1:
        raise ManifestProblem(f"set read.columns.path to one of {', '.join(binary)}")
    return next(iter(binary))


def further_file_columns(
    binary: Collection[str], options: ManifestOptions, needs: Needs
) -> list[str]:
    """Return the binary columns that hold a row's separate sound, or the video of a view."""
    named = {*needs.file_columns, options.columns.get(AUDIO_PATH, AUDIO_PATH)}
    return [name for name in binary if name in named]


def video_names(others: Table, own: list[Any] | None, needs: Needs) -> list[str | None]:
    """Return what each video is called, going by its struct's `path` or else a column of names."""
    listed = path_column(others, needs)
    given = own if own and any(own) else others.columns[listed] if listed else [None] * len(others)
    # A full path says where the file was on the machine that made the table.
    return [
        (posixpath.basename(name) if name.startswith("/") or "://" in name else name)
        if name and isinstance(name, str)
        else None
        for name in given
    ]


def locate_bytes(table: Table, root: Root, options: ManifestOptions, needs: Needs) -> Table:
    """Give paths to the videos of a table that is in memory, if it holds their bytes."""
    firsts = {
        name: next((c for c in cells if c is not None), None)
        for name, cells in table.columns.items()
    }
    for name, first in firsts.items():
        is_struct = isinstance(first, dict) and first.keys() == {"bytes", "path"}
        if is_struct and not any(map(bytes_in, table.columns[name])):  # They only name files.
            table.columns[name] = [cell and cell["path"] for cell in table.columns[name]]
    binary = [name for name, first in firsts.items() if _holds_bytes(first, table.columns[name])]
    plain = {name: cells for name, cells in table.columns.items() if name not in binary}
    others = Table(plain, table.lines)
    column = video_column(binary, others, root, options, needs)
    for name in further_file_columns(binary, options, needs):
        if name != column:
            table.columns[name] = list(map(bytes_in, table.columns[name]))
    if column is None:
        return table
    cells = table.columns.pop(column)
    own = [cell.get("path") if isinstance(cell, dict) else None for cell in cells]
    paths: list[str] = [
        path_of_bytes(bytes_in(cell) or b"", name)
        for cell, name in zip(cells, video_names(others, own, needs), strict=True)
    ]
    without_bytes = [at for at, cell in enumerate(cells) if bytes_in(cell) is None]
    table.columns[LOCATED] = with_named_files(paths, own, without_bytes, root, options)
    return table


def with_named_files(
    paths: list[str], own: list[Any], without_bytes: list[int], root: Root, options: ManifestOptions
) -> list[str]:
    """Point the rows that have no bytes at the file that their struct's `path`, in `own`, names."""
    rows = [at for at in without_bytes if isinstance(own[at], str) and own[at].strip()]
    paths = list(paths)
    located = locate_names([own[at] for at in rows], root, options.prefer)
    for at, path in zip(rows, located, strict=True):
        paths[at] = path
    return paths


def _holds_bytes(first: Any, cells: list[Any]) -> bool:
    """`first` is the first of a column's cells that is not None."""
    is_struct = isinstance(first, dict) and "bytes" in first
    return any(bytes_in(cell) is not None for cell in (cells if is_struct else [first]))


def bytes_in(cell: Any) -> bytes | bytearray | memoryview | None:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return data if isinstance(data, bytes | bytearray | memoryview) else None
