"""Rows, samples and their names, which the manifest readers, the loader and the shards share."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]
Sample = dict[str, Any]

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
"""In a stored sample, what a user's transform added or changed."""
COMPUTED_COLUMNS = (*ARRAY_COLUMNS, *VALUE_COLUMNS, EXTRAS_COLUMN)


@dataclass(frozen=True)
class Manifest:
    """Rows held by column, with None where a row has no value. `key` and `path` have none."""

    columns: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(self.columns["key"])

    def part(self, rows: slice) -> "Manifest":
        return Manifest({name: column[rows] for name, column in self.columns.items()})

    def row(self, number: int) -> Row:
        return self.part(slice(number, number + 1)).rows()[0]

    def rows(self) -> list[Row]:
        return [
            {name: cell for name, cell in zip(self.columns, cells, strict=True) if cell is not None}
            for cells in zip(*self.columns.values(), strict=True)
        ]


def displaced_name(name: str, taken: Container[str]) -> str:
    """The name that a manifest's column takes when raypipe needs its own."""
    name = f"manifest_{name}"
    return displaced_name(name, taken) if name in taken else name
