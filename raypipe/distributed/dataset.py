"""`read_dataset`: finished shards as a Ray Dataset."""

import pickle
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from raypipe.arrays import as_numpy, map_arrays
from raypipe.config import Augment, Job
from raypipe.distributed.cluster import connect_until_exit
from raypipe.sample import Sample
from raypipe.shards.reader import Outputs, Shard, find_shards, with_tensors

if TYPE_CHECKING:
    import ray.data

    from raypipe.transforms.stored import StoredAugment


def _read_shard(item: dict[str, Any], augment: "StoredAugment | None") -> Iterator[Sample]:
    shard: Shard = pickle.loads(item["shard"])
    for sample in shard.samples():
        if augment:
            epoch = int(item["draw"] * 2**53)
            sample = map_arrays(as_numpy, augment(with_tensors(sample), epoch, shard.clip_settings))
        yield sample


def read_dataset(
    out: Outputs,
    augment: Augment | Mapping[str, Any] | None = None,
    *,
    size: int | tuple[int, int] | None = None,
    seed: int = 0,
) -> "ray.data.Dataset":
    """Read the samples that `run` has stored as a Ray Dataset.

    If this process is not connected to Ray, it connects and stays so until it exits. The tasks that
    read the shards reserve no core. To train on shuffled samples, use `ShardDataset`.

    Args:
        out: A job's folder, a folder of shards or a single shard, or a list of those.
        augment: An `Augment` or its settings. It is applied to the stored frames and audio, with
            new draws in each pass. The frames must be stored as uint8 (T, 3, H, W).
        size: What the augment's random crop is scaled to: one side, or height and width. The
            default is the stored size.
        seed: Selects the augment's draws.

    Returns:
        A lazy Dataset with a row for each sample. Arrays are numpy arrays: by default `video` is
        uint8 (T, 3, H, W) and `audio` is float32 (bins, frames).

    Raises:
        ConfigError: `out` holds no shards or is a pack, or `size` does not suit the augment.
        JobError: A shard is missing, damaged or replaced. Reading a sample raises this too.

    Example:
        ```python
        from raypipe import read_dataset

        dataset = read_dataset("shards").select_columns(["video", "audio"])
        for batch in dataset.iter_torch_batches(batch_size=2):
            print(batch["video"].shape)
        ```
    """
    stored_augment = None
    if augment or size:
        from raypipe.transforms.stored import StoredAugment  # This loads torch.

        stored_augment = StoredAugment(augment or Augment(), size, seed)
    shards = find_shards(out)
    connect_until_exit(Job(manifest="the shards"))
    import pyarrow as pa
    import ray.data
    from ray.data.expressions import random

    readers = ray.data.TaskPoolStrategy(size=max(2, int(ray.cluster_resources().get("CPU", 0))))
    blocks = ray.data.from_blocks([pa.table({"shard": [pickle.dumps(each)]}) for each in shards])
    # No step reserves a core, so trainers that hold them all cannot starve it.
    if stored_augment:  # Ray draws this column anew in each pass. It has no public epoch number.
        blocks = blocks.with_column("draw", random(seed=seed), num_cpus=0, compute=readers)
    dataset: ray.data.Dataset = blocks.flat_map(
        _read_shard, fn_args=(stored_augment,), num_cpus=0, compute=readers
    )
    return dataset
