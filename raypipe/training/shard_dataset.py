"""`ShardDataset`: a map-style torch Dataset over finished shards."""

import operator
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from raypipe.config import Augment
from raypipe.sample import Sample
from raypipe.shards.output import PARALLEL_READS
from raypipe.shards.reader import Outputs, Shard, find_shards, with_tensors
from raypipe.shards.records import decode_record
from raypipe.training.order import whole_number
from raypipe.transforms.stored import StoredAugment


class ShardDataset(Dataset[Sample]):
    """The samples of `read_shards` by index, for a DataLoader. Batch them with `collate`.

    Arrays are tensors on the CPU. Reading a sample reads only its own row group or tar members.

    Args:
        out: A job's folder, a folder of shards or a single shard, or a list of those.
        augment: Applied to the stored frames and audio, with new draws in each epoch.
        size: What the augment's random crop is scaled to. The default is the stored size.
        seed: Selects the augment's draws, together with the epoch and the sample's key.

    Raises:
        JobError: A shard is damaged or missing.
    """

    def __init__(
        self,
        out: Outputs,
        augment: Augment | Mapping[str, Any] | None = None,
        *,
        size: int | tuple[int, int] | None = None,
        seed: int = 0,
    ) -> None:
        self._augment = StoredAugment(augment or Augment(), size, seed)
        self._shards = find_shards(out)
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            located = list(threads.map(_locate, self._shards))
        # One array holds them all, as forked workers would copy every Python object they touch.
        self._places = np.array(
            [(shard, *place) for shard, places in enumerate(located) for place in places], np.int64
        )
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()  # A plain copy has a tensor of its own.

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` has chosen."""
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's random draws. Call it before iterating; it reaches running workers."""
        self._epoch.fill_(whole_number("the epoch", epoch))

    def __getitem__(self, index: int) -> Sample:
        number, *place = self._places[range(len(self))[operator.index(index)]].tolist()
        shard = self._shards[number]
        with shard.folder.open_ranges(shard.name) as file:
            sample = with_tensors(decode_record(shard.format.read_one(file, *place)))
        return self._augment(sample, self.epoch, shard.clip_settings)


def _locate(shard: Shard) -> list[tuple[int, int]]:
    with shard.folder.open_ranges(shard.name) as file:
        return shard.format.locate(file)
