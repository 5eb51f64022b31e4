"""The names in a sample, which the loader, the manifest readers and the shards share."""

from collections.abc import Container
from typing import Any

Row = dict[str, Any]
Sample = dict[str, Any]

ARRAY_COLUMNS = ("video", "timestamps", "frame_indices", "frame_valid", "audio")
VALUE_COLUMNS = {"has_audio": bool, "truncated": bool, "decoder": str, "fallback_reason": str}
COMPUTED_COLUMNS = (*ARRAY_COLUMNS, *VALUE_COLUMNS)


def displaced_name(name: str, taken: Container[str]) -> str:
    """The name that a manifest's column takes when raypipe needs its own."""
    name = f"manifest_{name}"
    return displaced_name(name, taken) if name in taken else name
