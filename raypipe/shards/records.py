"""A sample as it is stored: arrays as `.npy` bytes, or the video as a list of JPEG files."""

import io
import json
import re
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from raypipe.arrays import as_numpy, is_array, map_arrays
from raypipe.config import Job
from raypipe.errors import JobError
from raypipe.sample import EXTRAS_COLUMN, Row, Sample, plain_row

Record = dict[str, Any]
ARRAY_NAMES = "_array_names"
"""In a record, this lists the values that are arrays. It is not stored as a column."""


class RecordFormat(NamedTuple):
    """The settings that decide how a sample is stored."""

    array_names: list[str]
    value_types: dict[str, type]
    has_transform: bool
    jpeg_quality: int | None
    """None stores raw frames."""
    audio_dtype: str

    @classmethod
    def of(cls, job: Job) -> Self:
        quality = job.jpeg_quality if job.frame_format == "jpeg" else None
        clip, has_transform = job.clip, job.clip.transform is not None
        return cls(clip.array_names, clip.value_types, has_transform, quality, job.audio_dtype)

    def is_jpeg(self, name: str) -> bool:
        return bool(self.jpeg_quality) and name.partition("_")[0] == "video"


def _indices_name(video_name: str) -> str:
    """Return `frame_indices_slow` for `video_slow`."""
    return "frame_indices" + video_name.removeprefix("video")


def to_npy(array: NDArray[Any]) -> bytes:
    array, header = np.asarray(array, order="C"), io.BytesIO()
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects cannot be stored")
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return b"".join([header.getvalue(), array.reshape(-1).view(np.uint8).data])  # one copy


def encode_sample(sample: Sample, row: Row, stored_as: RecordFormat) -> Record:
    """Turn the sample of a row into the values that a shard stores."""
    record = map_arrays(as_numpy, sample)
    if stored_as.has_transform:
        _set_extras_aside(record, row, stored_as)
    record[ARRAY_NAMES] = [name for name in stored_as.array_names if name in record]
    for name in record[ARRAY_NAMES]:
        array = record[name]
        if name == "audio" and stored_as.audio_dtype == "float16":
            if np.abs(array).max() > np.finfo(np.float16).max:
                raise OverflowError("these audio features exceed float16; set audio_dtype=float32")
            array = array.astype(np.float16)
        if stored_as.jpeg_quality and stored_as.is_jpeg(name):
            leading = np.shape(record.get(_indices_name(name), 0))
            if array.dtype != np.uint8 or array.shape[:-2] != (*leading, 3):
                raise JobError("JPEG needs a uint8 (3, H, W) frame for each of `frame_indices`")
            frames = array.reshape(-1, *array.shape[-3:])
            record[name] = [_to_jpeg(frame, stored_as.jpeg_quality) for frame in frames]
        else:
            record[name] = to_npy(array)
    return record


def _set_extras_aside(record: Record, row: Row, stored_as: RecordFormat) -> None:
    """Columns are fixed before any sample exists, so all that a transform adds shares one."""
    extras, plain = {}, plain_row(row)
    for name, value in list(record.items()):
        if name in stored_as.array_names and is_array(value):
            continue
        is_own = isinstance(value, stored_as.value_types.get(name, ()))
        if is_own or (name in row and value is row[name]):
            continue
        if isinstance(value, str) and value == plain.get(name):
            continue
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
            raise JobError(f"a transform's key must be letters, digits, _ and -, not {name!r}")
        try:
            if is_array(value) or isinstance(value, np.generic):
                extras[f"{name}.npy"] = to_npy(value)
            else:
                extras[f"{name}.json"] = json.dumps(value).encode()
        except (TypeError, ValueError) as error:
            field = f"the field {name!r} that the transform gave for clip {row['key']}"
            raise JobError(
                f"{field} cannot be stored: {error}; give an array or JSON values"
            ) from None
        del record[name]
    record[EXTRAS_COLUMN] = sorted(extras.items())


def decode_record(record: Record) -> Sample:
    """Return the sample, with numpy arrays of the shapes and types that `ClipLoader` gives."""
    sample = dict(record)
    names = sample.pop(ARRAY_NAMES)
    for name in names:
        if isinstance(record.get(name), bytes):
            sample[name] = np.load(io.BytesIO(record[name]), allow_pickle=False)
    for name in names:
        if isinstance(record.get(name), list) and isinstance(next(iter(record[name]), 0), bytes):
            frames = np.stack([_from_jpeg(data) for data in record[name]])
            sample[name] = frames.reshape(*sample[_indices_name(name)].shape, *frames.shape[1:])
    if getattr(sample.get("audio"), "dtype", None) == np.float16:
        sample["audio"] = sample["audio"].astype(np.float32)
    for file_name, data in sample.pop(EXTRAS_COLUMN, ()):
        name, _, kind = file_name.partition(".")
        sample[name] = json.loads(data) if kind == "json" else np.load(io.BytesIO(data))
    return sample


def _to_jpeg(frame: NDArray[np.uint8], quality: int) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    picture = Image.merge("RGB", [Image.fromarray(plane) for plane in frame])
    # The chroma stays at full size: halving it again costs small frames more than it saves.
    picture.save(file, "JPEG", quality=quality, subsampling="4:4:4")
    return file.getvalue()


def _from_jpeg(data: bytes) -> NDArray[np.uint8]:
    from PIL import Image

    with Image.open(io.BytesIO(data), formats=["JPEG"]) as picture:
        return np.stack([np.asarray(plane) for plane in picture.split()])
