"""A row's boxes: how they are read, and how they follow a crop, a flip and a change of size."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raypipe.arrays import as_lists
from raypipe.decode.geometry import Region, Shape
from raypipe.sample import is_empty_cell

Boxes = NDArray[np.float64]
"""(N, 4), as x1, y1, x2 and y2."""

# Annotations often reach a little past the picture. Values beyond this have to be pixels.
_MAX_OVERHANG = 0.5


def parse_boxes(cell: Any, column: str) -> Boxes:
    """Return a cell's boxes, or raise `ValueError`. It holds one box or a list, perhaps as JSON."""
    needs = f"the column {column!r} needs boxes as [x1, y1, x2, y2] from 0 to 1"
    cell = as_lists(cell)
    if is_empty_cell(cell):
        return np.zeros((0, 4))
    try:
        boxes = np.asarray(json.loads(cell) if isinstance(cell, str) else cell, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{needs}, not {cell!r:.100}") from None
    if not boxes.size:
        return np.zeros((0, 4))
    if boxes.ndim not in (1, 2) or boxes.shape[-1] != 4:
        raise ValueError(f"{needs}, not {cell!r:.100}")
    boxes = boxes.reshape(-1, 4)
    if (boxes < -_MAX_OVERHANG).any() or (boxes > 1 + _MAX_OVERHANG).any():
        raise ValueError(f"{needs}, and {cell!r:.100} looks like pixels")
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError(f"{needs}, and in {cell!r:.100} a box ends before it begins")
    return boxes


def move_boxes(
    boxes: Boxes, shown: Region, flipped: bool, output: Shape
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the boxes in the output's pixels and cut to its edges, and which are still in sight.

    Args:
        boxes: As shares of the whole picture.
        shown: The part of that picture which fills the output.
        flipped: Whether that part is mirrored.
        output: The output's size.
    """
    corner = np.array([shown.left, shown.top] * 2)
    extent = np.array([shown.right - shown.left, shown.bottom - shown.top] * 2)
    left, top, right, bottom = ((boxes - corner) / extent).clip(0, 1).T
    if flipped:
        left, right = 1 - right, 1 - left
    is_valid = (left < right) & (top < bottom)  # This is false for NaN too.
    pixels = np.stack([left, top, right, bottom], axis=1) * ([output.width, output.height] * 2)
    pixels[~is_valid] = 0
    return pixels.astype(np.float32), is_valid
