"""Refuses a start and an end that may or may not be seconds within the row's file.

These checks never choose a reading. Naming the columns in `read.columns` settles each of them.
"""

import posixpath
import re
from collections.abc import Collection
from typing import Any

from raypipe.errors.redaction import public_path
from raypipe.manifest.spans import as_yaml
from raypipe.manifest.table import (
    END_NAMES,
    START_NAMES,
    YOUTUBE_ID_NAMES,
    ManifestProblem,
    Needs,
    Table,
    find_column,
    folded,
    is_upload_page,
)

_PROBED_ROWS = 50
_RATE_NAMES = ("fps", "framerate", "videofps")
_NAMES_WITHOUT_UNIT = ("start", "end", "begin", "stop", "finish")
_TIMES_IN_NAME = re.compile(r"[_-](?:(\d+(?:\.\d+)?)[_-]\d+(?:\.\d+)?|(\d{6}))$")


def refuse_unclear_span(
    table: Table, roles: dict[str, str], rows: dict[str, list[Any]], needs: Needs
) -> None:
    """`rows` has the `path`, `start` and `end` that the roles have given."""
    edges = {role: roles[role] for role in ("start", "end") if role in roles}
    if not edges or table.is_read_already:
        return
    names = " and ".join(map(repr, edges.values()))
    confirmed = ", ".join(f"{role}: {as_yaml(name)}" for role, name in edges.items())
    if _may_be_cut_already(table, roles, rows):
        by_name = "" if table.dataset else "read.dataset, or "
        raise ManifestProblem(
            f"{names} may be times in the upload from which each file was cut. If so, set "
            f"{by_name}read.columns: {{start: null, end: null}}. If they are times in the "
            f"file, set read.columns: {{{confirmed}}}"
        )
    if not needs.spans_in_frames and _may_be_frames(table, list(edges.values())):
        raise ManifestProblem(
            f"{names} are whole numbers beside a frame rate, so they may be frames or seconds. "
            f"Set read.columns: {{{confirmed}}}, and for frames also clip.span_unit: frames"
        )


def refuse_whole_uploads(
    table: Table, roles: dict[str, str], paths: list[str], named_by: Collection[str | None]
) -> None:
    """Refuse a list of YouTube ids whose unused times give one file several starts.

    Such a file cannot be the clip of each of its rows. `named_by` has the columns of which the
    files' names are made.
    """
    start = find_column(table.columns, START_NAMES)
    if start is None or "start" in roles or start in named_by:
        return
    if find_column(table.columns, YOUTUBE_ID_NAMES) is None:
        return
    first_starts: dict[str, Any] = {}
    for path, cell in zip(paths, table.columns[start], strict=True):
        if first_starts.setdefault(path, cell) == cell:
            continue
        end = find_column(table.columns, END_NAMES)
        confirmed = f"start: {as_yaml(start)}"
        if end:
            confirmed += f", end: {as_yaml(end)}"
        raise ManifestProblem(
            f"rows with different {start!r} share the file {public_path(path)}, so it is not cut "
            f"for each. For whole uploads, set read.columns: {{{confirmed}}}. To give each row "
            "its whole file, set read.columns: {start: null}"
        )


def _may_be_cut_already(table: Table, roles: dict[str, str], rows: dict[str, list[Any]]) -> bool:
    starts = rows.get("start", [])
    if not any(starts):
        return False
    others = (cells for name, cells in table.columns.items() if name != roles.get("path"))
    has_links = any(is_upload_page(cell) for cells in others for cell in cells[:_PROBED_ROWS])
    has_ids = find_column(table.columns, YOUTUBE_ID_NAMES) is not None
    probed = zip(rows["path"][:_PROBED_ROWS], starts, strict=False)
    in_names = [_start_in_name(path) == start for path, start in probed if start]
    if not (has_links or has_ids or (in_names and all(in_names))):
        return False
    # A file that has been cut is one clip, so it cannot have several starts.
    return len(set(zip(rows["path"], starts, strict=True))) == len(set(rows["path"]))


def _start_in_name(path: str) -> float | None:
    """Return the 30 of `abc_30_40.mp4` or of `abc_000030.mp4`."""
    found = _TIMES_IN_NAME.search(posixpath.splitext(path)[0])
    return float(found[1] or found[2]) if found else None


def _may_be_frames(table: Table, edges: list[str]) -> bool:
    if find_column(table.columns, _RATE_NAMES) is None:
        return False
    if not all(folded(name) in _NAMES_WITHOUT_UNIT and "(" not in name for name in edges):
        return False
    cells = [cell for name in edges for cell in table.columns[name] if cell not in (None, "")]
    return bool(cells) and all(str(cell).isdecimal() for cell in cells)
