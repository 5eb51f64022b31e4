"""`read_dataset`: finished shards as a Ray Dataset."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raypipe.config import Job
from raypipe.distributed.cluster import connect_until_exit
from raypipe.sample import Sample
from raypipe.shards.reader import find_shards, read_records
from raypipe.shards.records import decode_record
from raypipe.storage.folder import Folder

if TYPE_CHECKING:
    import ray.data


def _read_shard(item: dict[str, Any], folder: Folder) -> Iterator[Sample]:
    return map(decode_record, read_records(folder, item["shard"]))


def read_dataset(out: str | os.PathLike[str]) -> "ray.data.Dataset":
    """Return a Dataset with a row for each sample of `read_shards(out, arrays="numpy")`.

    If this process is not connected to Ray, it connects and stays so until it exits.
    """
    folder, names = find_shards(out)
    connect_until_exit(Job(manifest=str(folder)))
    import pyarrow as pa
    import ray.data

    readers = max(2, int(ray.cluster_resources().get("CPU", 0)))
    shards = ray.data.from_blocks([pa.table({"shard": [name]}) for name in names])
    # Readers reserve no core, so trainers that hold them all cannot starve them.
    dataset: ray.data.Dataset = shards.flat_map(
        _read_shard,
        fn_args=(folder,),
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=readers),
    )
    return dataset
