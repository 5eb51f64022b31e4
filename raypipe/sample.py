"""The keys of rows and samples, which the manifest readers, the loader and the shards share."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeVar

_Value = TypeVar("_Value")

Row = dict[str, Any]
"""One clip of a manifest: `key`, `path`, perhaps `start` and `end`, and the user's own columns."""
Sample = dict[str, Any]
"""A row's columns, and the arrays and values below. docs/output.md gives their shapes."""

ARRAY_COLUMNS = (
    *("video", "timestamps", "frame_indices", "frame_valid", "audio", "crop_box", "flipped"),
    *("motion_vectors", "motion_valid", "flow", "flow_confidence"),
)
VALUE_COLUMNS = {
    "has_audio": bool,
    "truncated": bool,
    "frames_counted": bool,
    "decoder": str,
    "fallback_reason": str,
}
EXTRAS_COLUMN = "_extras"
"""In a stored sample, this holds what a user's transform added or changed."""
COMPUTED_COLUMNS = (*ARRAY_COLUMNS, *VALUE_COLUMNS, EXTRAS_COLUMN)


class ClipRequest(NamedTuple):
    """Names one sample. Together with a spec, these two decide everything in it."""

    row: Row
    epoch: int = 0


def plain_row(row: Row) -> Row:
    """Return a row whose `path` is only text, as samples have it, with no place attached."""
    return row | {"path": str(row["path"])}


def rename_reserved(columns: Mapping[str, _Value], reserved: Container[str]) -> dict[str, _Value]:
    """Prefix the user's columns whose names raypipe needs, so `video` becomes `manifest_video`."""
    renamed = {}
    for name, value in columns.items():
        if name in reserved:
            while name in columns:
                name = f"manifest_{name}"
        renamed[name] = value
    return renamed
