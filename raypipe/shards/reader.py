"""`read_shards`: the samples of an output folder, in either format."""

import logging
import os
from collections.abc import Iterator
from typing import Literal

import numpy as np

from raypipe.errors import ConfigError, JobError
from raypipe.sample import Sample
from raypipe.shards.formats import parquet, webdataset
from raypipe.shards.layout import Plan
from raypipe.shards.output import SHARD_NAME, Output
from raypipe.shards.records import Record, decode_record
from raypipe.storage import locations
from raypipe.storage.folder import Folder, open_folder

logger = logging.getLogger("raypipe")


def read_records(folder: Folder, name: str) -> Iterator[Record]:
    with folder.open(name) as file:
        yield from parquet.read(file) if name.endswith(".parquet") else webdataset.read(file)


def read_shards(
    out: str | os.PathLike[str], arrays: Literal["torch", "numpy"] = "torch"
) -> Iterator[Sample]:
    """The samples as `ClipLoader` gave them, on the CPU, in the manifest's order.

    `out` is a job's folder, a folder of shards copied from one, or a single shard. A damaged or
    missing shard raises `JobError`. An unfinished job gives what it has, with a warning.
    """
    if arrays not in ("torch", "numpy"):
        raise ConfigError(f"arrays should be 'torch' or 'numpy', not {arrays!r}")
    folder, names = find_shards(out)
    samples = (decode_record(record) for name in names for record in read_records(folder, name))
    return map(_with_tensors, samples) if arrays == "torch" else samples


def find_shards(out: str | os.PathLike[str]) -> tuple[Folder, list[str]]:
    location = locations.absolute(os.fspath(out))
    if SHARD_NAME.fullmatch(name := locations.split_options(location)[0].rpartition("/")[2]):
        return open_folder(locations.parent(location)), [name]
    folder = open_folder(location)
    if (plan := Plan.read(folder)) is None:
        found = filter(None, map(SHARD_NAME.fullmatch, folder.list()))
        if not (names := [each[0] for each in sorted(found, key=lambda each: int(each[1]))]):
            raise ConfigError(f"{folder} holds no shards")
        return folder, names
    output = Output(folder, plan)
    report = output.report()
    for name, cause in report.damaged.items():
        raise JobError(f"{folder}/{name}: {cause}; run the job again to rebuild it")
    if report.pending:
        logger.warning("raypipe: %s lacks %d of its %d rows", folder, report.pending, report.rows)
    return folder, [plan.shard_name(shard) for shard in sorted(output.finished)]


def _with_tensors(sample: Sample) -> Sample:
    import torch

    return sample | {
        name: torch.from_numpy(value)
        for name, value in sample.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    }
