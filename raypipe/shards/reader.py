"""`read_shards`: the samples of an output folder, in either format."""

import os
from collections.abc import Iterator
from typing import Any, Literal

from numpy.typing import NDArray

from raypipe.arrays import as_tensor, map_arrays
from raypipe.errors import ConfigError, JobError, warn
from raypipe.sample import Sample
from raypipe.shards.formats import BY_EXTENSION
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import SHARD_NAME, Output
from raypipe.shards.records import Record, decode_record
from raypipe.storage import locations
from raypipe.storage.folder import Folder, open_folder


def read_records(folder: Folder, name: str) -> Iterator[Record]:
    with folder.open(name) as file:
        yield from BY_EXTENSION[name.rpartition(".")[2]].read(file)


def read_shards(
    out: str | os.PathLike[str], arrays: Literal["torch", "numpy"] = "torch"
) -> Iterator[Sample]:
    """Yield the samples as `ClipLoader` gave them, on the CPU, in the manifest's order.

    An unfinished job gives what it has, with a warning.

    Args:
        out: A job's folder, a folder of shards copied from one, or a single shard.
        arrays: Whether arrays come as torch tensors or as numpy arrays.

    Raises:
        JobError: A shard is damaged or missing.
    """
    if arrays not in ("torch", "numpy"):
        raise ConfigError(f"arrays should be 'torch' or 'numpy', not {arrays!r}")
    folder, names = find_shards(out)
    samples = (decode_record(record) for name in names for record in read_records(folder, name))
    if arrays == "torch":
        return (map_arrays(_as_tensor_if_numeric, sample) for sample in samples)
    return samples


def find_shards(out: str | os.PathLike[str]) -> tuple[Folder, list[str]]:
    location = locations.absolute(os.fspath(out))
    if SHARD_NAME.fullmatch(name := locations.split_options(location)[0].rpartition("/")[2]):
        return open_folder(locations.parent(location)), [name]
    folder = open_folder(location)
    if (layout := ShardLayout.read(folder)) is None:
        found = filter(None, map(SHARD_NAME.fullmatch, folder.list()))
        if not (names := [each[0] for each in sorted(found, key=lambda each: int(each[1]))]):
            raise ConfigError(f"{folder} holds no shards")
        return folder, names
    if layout.is_pack:
        remedy = "give it as the manifest to `ClipDataset`, `stream` or `run`"
        raise ConfigError(f"{folder} is a pack, which holds videos and not samples; {remedy}")
    output = Output(folder, layout)
    report = output.report()
    for name, cause in report.damaged.items():
        raise JobError(f"{folder}/{name}: {cause}; run the job again to rebuild it")
    if report.pending:
        warn(f"{folder} lacks {report.pending} of its {report.rows} rows")
    return folder, [layout.shard_name(shard) for shard in sorted(output.finished)]


def _as_tensor_if_numeric(array: NDArray[Any]) -> Any:
    return as_tensor(array) if array.dtype.kind in "biufc" else array
