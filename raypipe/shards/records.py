"""A sample as it is stored: arrays as `.npy` bytes, or the video as a list of JPEG files."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raypipe.columns import ARRAY_COLUMNS, Sample

Record = dict[str, Any]


def encode_sample(sample: Sample, settings: Mapping[str, Any]) -> Record:
    """`settings` are a plan's. The sample's tensors must be on the CPU."""
    record = dict(sample)
    for name in filter(sample.__contains__, ARRAY_COLUMNS):
        array = np.asarray(sample[name])
        if name == "audio" and settings["audio_dtype"] == "float16":
            if np.abs(array).max() > np.finfo(np.float16).max:
                raise OverflowError("these audio features exceed float16; set audio_dtype=float32")
            array = array.astype(np.float16)
        if name == "video" and settings["frame_format"] == "jpeg":
            frames = array.reshape(-1, *array.shape[-3:])
            record[name] = [_to_jpeg(frame, settings["jpeg_quality"]) for frame in frames]
        else:
            file = io.BytesIO()
            np.save(file, np.ascontiguousarray(array), allow_pickle=False)
            record[name] = file.getvalue()
    return record


def decode_record(record: Record) -> Sample:
    """The sample, with numpy arrays of the shapes and types that `ClipLoader` gives."""
    sample = dict(record)
    for name in ARRAY_COLUMNS:
        if isinstance(record.get(name), bytes):
            sample[name] = np.load(io.BytesIO(record[name]), allow_pickle=False)
    if isinstance(record.get("video"), list):
        frames = np.stack([_from_jpeg(data) for data in record["video"]])
        sample["video"] = frames.reshape(*sample["frame_indices"].shape, *frames.shape[1:])
    if "audio" in sample:
        sample["audio"] = sample["audio"].astype(np.float32, copy=False)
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
