"""The hidden file with which Hugging Face's `datasets.load_dataset` opens an output folder.

Left to itself, that takes `_job.json` for data, fails on a shard with no sample, and on `_extras`,
as it can read no map. The file lists the shards that hold samples, and the other columns' types.
"""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from raypipe.sample import EXTRAS_COLUMN
from raypipe.shards.formats import parquet, webdataset
from raypipe.shards.output import CARD_FILE, Output

Feature = dict[str, Any]
_DTYPES = {"halffloat": "float16", "float": "float32", "double": "float64", "date32[day]": "date32"}


def write_card(output: Output) -> None:
    shards = [shard for shard, receipt in sorted(output.finished.items()) if receipt.ok]
    if output.layout.is_pack or not shards:
        return
    names = [output.layout.shard_name(shard) for shard in shards]
    config = {"config_name": "default", "data_files": [{"split": "train", "path": names}]}
    if output.layout.settings["format"] == "parquet":
        # An append may add columns, so the last shard has them all.
        schema = parquet.stored_schema(output.folder, names[-1])
        if EXTRAS_COLUMN in schema.names:
            # Only naming the other columns leaves this one out, and every shard must have those.
            schema = parquet.stored_schema(output.folder, names[0])
            config["columns"] = [name for name in schema.names if name != EXTRAS_COLUMN]
        features = _features_of(field for field in schema if field.name != EXTRAS_COLUMN)
    else:
        features = _tar_features(output, names[0])
    card = {"configs": [config], "dataset_info": {"features": features}}
    output.folder.write(CARD_FILE, yaml.safe_dump(card, sort_keys=False).encode())


def _features_of(fields: Iterable[pa.Field]) -> list[Feature]:
    return [{"name": field.name, **_feature(field.type)} for field in fields]


def _feature(kind: pa.DataType) -> Feature:
    if pa.types.is_list(kind):
        return {"list": _feature(kind.value_type)}
    if pa.types.is_struct(kind):
        return {"struct": _features_of(kind)}
    return {"dtype": _DTYPES.get(str(kind), str(kind))}


def _tar_features(output: Output, name: str) -> list[Feature]:
    """Describe the first sample's members. JSON stays JSON, as rows differ in what they hold."""
    with output.folder.open(name) as file:
        record = next(webdataset.read(file, webdataset.seal_of(file)))
    features = [{"name": each, "dtype": "string"} for each in ("__key__", "__url__")]
    for suffix, data in webdataset.members_of(record):
        feature: Feature = {"dtype": "image" if suffix.endswith(".jpg") else "json"}
        if suffix.endswith(".npy"):
            array = np.load(io.BytesIO(data))
            feature = {"dtype": "string" if array.dtype.kind == "U" else array.dtype.name}
            for _ in range(array.ndim):
                feature = {"list": feature}
        features.append({"name": suffix, **feature})
    return features
