"""The keys of rows and samples, which the manifest readers, the loader and the shards share."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from raypipe.errors import ConfigError
from raypipe.errors.redaction import cell_without_secrets, may_hold_secrets, public_path

_Value = TypeVar("_Value")

Row = dict[str, Any]
"""One clip of a manifest: `key`, `path`, perhaps `start` and `end`, and the user's own columns."""
Sample = dict[str, Any]
"""One loaded clip: a plain dict of its arrays, some facts about it, and its row's columns.

T is the number of frames. Arrays are torch tensors, or numpy arrays with `arrays="numpy"`. Frames,
audio and motion are on the loader's device, and the other arrays are on the CPU. With several
`windows` or `crops`, every array gains a first axis. With `views`, each view has its own arrays,
such as `video_slow`. With `frames=0`, there are no arrays but the audio's.

Attributes:
    key: The row's name, which also decides its random draws.
    path: Where the video is, without any password, query or fragment of a link.
    video: RGB frames as uint8 (T, 3, H, W). The spec's `bit_depth`, `normalize` and `layout` change
        this.
    timestamps: The time at which each frame appears, in seconds, as float64 (T,). A view's offset
        is taken off, so that all the views have one clock.
    frame_indices: Each frame's number in the video, as int64 (T,).
    frame_valid: False for a frame that is padding, as bool (T,).
    audio: Features as float32 (bins, frames), or (samples,) for a waveform. Stereo and some
        presets add an axis in front. It is absent with `audio=None`.
    has_audio: Whether the file has an audio track. If not, `audio` holds the features of silence.
    truncated: Whether the file stops early. This can be true only with `keep_truncated`.
    frames_counted: False if `frame_indices` were worked out from the frame rate, and not counted.
    decoder: Which decoder made the frames, "nvdec" or "cpu".
    fallback_reason: Why NVDEC left the file to the CPU, or "".
    crop_box: With a random crop or flip, the region's top, left, height and width in the upright
        source's pixels, as float32 (4,).
    flipped: With a random crop or flip, whether the frames are mirrored, as a bool with no axes.
    boxes: If asked for, x1, y1, x2 and y2 in the frames' own pixels, as float32 (N, 4).
        `boxes_valid` is bool (N,), and false for a box that is cropped away.
    frame_size: The frames' height and width as int64 (2,), where the spec lets them vary.
    motion_vectors: If asked for, float32 (T, 2, h, w), with `motion_valid` as bool (T, h, w).
    flow: If asked for, float32 (T - 1, 2, H, W), with `flow_confidence` as float32 (T - 1, H, W).
        Both have T entries with `flow_to="next_frame"`.
    source_fps: With `metadata`, the whole video's frame rate. `source_frames`, `source_duration`,
        `source_height` and `source_width` come with it.
    audio_valid_length: With `metadata`, how many of the audio's frames come before its track
        ends, as an int64 with no axes.

Example:
    ```python
    from raypipe import ClipLoader

    sample = ClipLoader()({"path": "match.mp4", "label": "football"})
    assert sample["video"].shape == (16, 3, 224, 224)
    assert sample["audio"].shape == (128, 1024)
    assert (sample["key"], sample["label"]) == ("match", "football")
    ```
"""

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
PADDING = -1
"""The row number of what fills up a batch for which too few clips are left."""


class ClipRequest(NamedTuple):
    """Names one sample. Together with a spec, this decides everything in it."""

    row: Row
    epoch: int = 0
    safe_key: str = ""
    """The key that a job would give the row. It is needed only if the row holds another."""

    @property
    def seed_key(self) -> str:
        """The key from which the sample's random draws are seeded."""
        return self.safe_key or self.row["key"]


def view_key(array: str, view: str) -> str:
    """Return the key of one of a view's arrays, such as `video_slow`."""
    return f"{array}_{view}" if view else array


def check_no_column_is_replaced(
    arrays: Iterable[str], columns: Container[str], box_columns: Container[str]
) -> None:
    """Raise `ConfigError` if a column has the name of an array that only some specs give.

    A column of boxes may, as the array holds the same boxes.
    """
    for name in arrays:
        if name in columns and name not in ARRAY_COLUMNS and name not in box_columns:
            cause = f"the column {name!r} has the name of one of the sample's arrays"
            raise ConfigError(f"{cause}; rename the column, or the view")


def is_empty_cell(cell: Any) -> bool:
    """Whether a cell has no value: None, blank text, or the NaN or NA that pandas puts there."""
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ == "NAType"


class FilePath(str):
    """Marks a cell as one of its row's files, which a sample shows as it shows `path`."""

    __slots__ = ()


class UnreadPath(str):
    """Marks a cell that is only text, though its column would make it one of its row's files."""

    __slots__ = ()


def as_file_path(cell: Any) -> Any:
    """Mark a cell that names a file, if it is a link that may have to be made public."""
    return FilePath(cell) if type(cell) is str and may_hold_secrets(cell) else cell


def plain_row(row: Row) -> Row:
    """Return a row as samples have it: its paths are only text, and no link holds a secret."""
    path = str(row["path"])
    plain = {}
    for name, cell in row.items():
        if isinstance(cell, FilePath):
            plain[name] = public_path(str(cell))
        else:
            plain[name] = cell_without_secrets(cell, fetched=path)
    return plain | {"path": public_path(path)}


def rename_reserved(columns: Mapping[str, _Value], reserved: Container[str]) -> dict[str, _Value]:
    """Prefix the user's columns whose names raypipe needs, so `video` becomes `manifest_video`."""
    renamed = {}
    for name, value in columns.items():
        if name in reserved:
            while name in columns:
                name = f"manifest_{name}"
        renamed[name] = value
    return renamed
