"""The blocks that `read_clips` feeds its pool: the columns to pass on, and each row to load."""

import pickle
from typing import Any

import pyarrow as pa

from raypipe.clips.columns import reader_for
from raypipe.clips.row_files import file_columns
from raypipe.config import Job
from raypipe.errors import ConfigError
from raypipe.errors.redaction import cell_without_secrets
from raypipe.failures import FLAG_COLUMNS, spread_rows
from raypipe.job.preflight import check_settings
from raypipe.manifest import Manifest
from raypipe.manifest.arrow import field_for, to_array
from raypipe.sample import COMPUTED_COLUMNS, FilePath, rename_reserved

ROW_COLUMN = "_raypipe_row"
"""Holds each row, pickled, as its path may carry the place of its video."""
_CANDIDATES = 128
_BLOCK_ROWS = 2048


def of_manifest(manifest: Manifest, shared: Any) -> list[pa.Table]:
    """Return a manifest's blocks. They all have the types that its shards would have."""
    columns = rename_reserved(manifest.columns, FLAG_COLUMNS)
    _offer_candidates(Manifest(columns), shared)
    schema = pa.schema(field_for(name, cells) for name, cells in columns.items())
    blocks = []
    for start in range(0, len(manifest), _BLOCK_ROWS):
        rows = Manifest(columns).take(range(len(manifest))[start : start + _BLOCK_ROWS])
        arrays = [to_array(field, rows.columns[field.name]) for field in schema]
        blocks.append(_with_rows(pa.table(arrays, schema=schema), rows))
    return blocks


def add_requests(block: pa.Table, job: Job, shared: Any) -> pa.Table:
    """Read a Dataset's block as a manifest. Its columns stay as they are, but for videos' bytes."""
    if not len(block):
        return block
    given = rename_reserved(dict(zip(block.schema.names, block.columns, strict=True)), FLAG_COLUMNS)
    # With no bytes in any row, a block would not show which column holds the videos.
    filled = {
        name: column.fill_null(b"") if _is_binary(column.type) else column
        for name, column in given.items()
    }
    rows = reader_for(job.clip, job.root, job.read).read(pa.table(filled))
    if len(rows) != len(block):
        raise ConfigError(
            "a Dataset's row is one clip; give each span a row, with `start` and `end`"
        )
    check_settings(job.clip, rows, "the Dataset")
    _offer_candidates(rows, shared)

    columns = {
        name: column
        for name, column in given.items()
        if name in rows.columns.keys() - {"path"} or not _is_video(name, column.type, rows)
    }
    columns = rename_reserved(columns, COMPUTED_COLUMNS)
    for name in ("key", "path"):
        columns.setdefault(name, pa.array(map(str, rows.columns[name]), pa.string()))
    for name in rows.columns.keys() & file_columns(job.clip):
        if name not in given or not pa.types.is_string(given[name].type):  # such as their bytes
            columns[name] = pa.array(
                [each and str(each) for each in rows.columns[name]], pa.string()
            )
    if job.read.classes is not None or job.read.label_from_folder:
        for name in rows.columns.keys() & {"label", "label_name"}:
            columns[name] = pa.array(rows.columns[name])
    return _with_rows(pa.table(columns), rows)


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _is_video(name: str, kind: pa.DataType, rows: Manifest) -> bool:
    """Whether the manifest's reader has taken this column's bytes for the videos."""
    holds_bytes = _is_binary(kind) or (pa.types.is_struct(kind) and "bytes" in kind.names)
    return holds_bytes and f"manifest_{name}" not in rows.columns


def _with_rows(block: pa.Table, rows: Manifest) -> pa.Table:
    pickled = pa.array([pickle.dumps(rows.row(at)) for at in range(len(rows))], pa.large_binary())
    public = []
    for name, column in zip(block.schema.names, block.columns, strict=True):
        # A further file's link is as private as the row's own.
        links = zip(rows.columns.get(name, rows.columns["path"]), rows.columns["path"], strict=True)
        fetched = [cell if isinstance(cell, FilePath) else path for cell, path in links]
        public.append(_without_secrets(column, fetched))
    return pa.table(public, schema=block.schema).append_column(ROW_COLUMN, pickled)


def _without_secrets(column: pa.ChunkedArray, paths: list[str]) -> pa.ChunkedArray | pa.Array:
    if "string" not in str(column.type):
        return column
    cells = column.to_pylist()
    public = list(map(cell_without_secrets, cells, paths))
    return column if public == cells else pa.array(public, column.type)


def _offer_candidates(rows: Manifest, shared: Any) -> None:
    """Send some rows ahead, of which a good one can show what a blank sample looks like."""
    shared.offer_candidates.remote(rows.take(spread_rows(len(rows), _CANDIDATES)))
