"""The keys of rows and samples, which the manifest readers, the loader and the shards share."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from raypipe.errors import ConfigError
from raypipe.errors.redaction import cell_without_secrets

_Value = TypeVar("_Value")

Row = dict[str, Any]
"""One clip of a manifest: `key`, `path`, perhaps `start` and `end`, and the user's own columns."""
Sample = dict[str, Any]
"""A row's columns, and the arrays and values below. docs/output.md gives their shapes."""

ARRAY_COLUMNS = (
    *("video", "timestamps", "frame_indices", "frame_valid", "audio", "crop_box", "flipped"),
    *("motion_vectors", "motion_valid", "flow", "flow_confidence"),
)
VALUE_COLUMNS: dict[str, type] = {
    "has_audio": bool,
    "truncated": bool,
    "frames_counted": bool,
    "decoder": str,
    "fallback_reason": str,
}
METADATA_COLUMNS: dict[str, type] = {
    "source_fps": float,
    "source_frames": int,
    "source_duration": float,
    "source_height": int,
    "source_width": int,
}
EXTRAS_COLUMN = "_extras"
"""In a stored sample, this holds what a user's transform added or changed."""
COMPUTED_COLUMNS = (*ARRAY_COLUMNS, *VALUE_COLUMNS, EXTRAS_COLUMN)


class ClipRequest(NamedTuple):
    """Names one sample. Together with a spec, these two decide everything in it."""

    row: Row
    epoch: int = 0


def view_key(array: str, view: str) -> str:
    """Return the key of one of a view's arrays, such as `video_slow`."""
    return f"{array}_{view}" if view else array


def check_no_column_is_replaced(arrays: Iterable[str], columns: Container[str]) -> None:
    """Raise `ConfigError` if a column has the name of an array that only some specs give."""
    for name in arrays:
        if name in columns and name not in ARRAY_COLUMNS:
            cause = f"the column {name!r} has the name of one of the sample's arrays"
            raise ConfigError(f"{cause}; rename the column, or the view")


def plain_row(row: Row) -> Row:
    """Return a row as samples have it: its `path` is only text, and no link holds a secret."""
    plain = row | {"path": str(row["path"])}
    return {name: cell_without_secrets(cell) for name, cell in plain.items()}


def rename_reserved(columns: Mapping[str, _Value], reserved: Container[str]) -> dict[str, _Value]:
    """Prefix the user's columns whose names raypipe needs, so `video` becomes `manifest_video`."""
    renamed = {}
    for name, value in columns.items():
        if name in reserved:
            while name in columns:
                name = f"manifest_{name}"
        renamed[name] = value
    return renamed
