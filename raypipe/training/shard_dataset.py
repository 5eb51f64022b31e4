"""`ShardDataset`: a map-style torch Dataset over finished shards."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from raypipe.config import Augment
from raypipe.manifest.column_types import TypedSample, joined
from raypipe.sample import Sample
from raypipe.shards.output import PARALLEL_READS
from raypipe.shards.reader import Outputs, Shard, find_shards, with_tensors
from raypipe.training.accelerate_epochs import FollowsAccelerator
from raypipe.training.epochs import Epochs
from raypipe.transforms.stored import StoredAugment


class ShardDataset(FollowsAccelerator, Dataset[Sample]):
    """The samples that `run` has stored, by index, for a DataLoader. Batch them with `collate`.

    `dataset[index]` gives a sample as `read_shards` does, with tensors on the CPU: by default
    `video` is uint8 (T, 3, H, W) and `audio` is float32 (bins, frames). It reads only that sample's
    own row group or tar members. Build the dataset again after a job has changed the folder.

    Args:
        out: A job's folder, a folder of shards or a single shard, or a list of those.
        augment: An `Augment` or its settings. It is applied to the stored frames and audio, with
            new draws in each epoch, or in each pass of a DataLoader until `set_epoch` is called.
            The frames must be stored as uint8 (T, 3, H, W).
        size: What the augment's random crop is scaled to: one side, or height and width. The
            default is the stored size.
        seed: Selects the augment's draws, together with the epoch and the sample's key.

    Raises:
        ConfigError: `out` holds no shards or is a pack, or `size` does not suit the augment.
            Reading a sample raises it if the augment cannot be applied to what is stored.
        JobError: A shard is missing, damaged or replaced. Reading a sample raises this too.

    Example:
        ```python
        from torch.utils.data import DataLoader
        from raypipe import ShardDataset, collate

        dataset = ShardDataset("shards", {"random_resized_crop": True}, size=160)
        loader = DataLoader(dataset, batch_size=2, shuffle=True, collate_fn=collate)
        for epoch in range(2):
            dataset.set_epoch(epoch)
            for batch in loader:
                print(batch["video"].shape)
        ```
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
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            located = list(threads.map(Shard.locate, find_shards(out)))
        self._shards = [shard for shard, _ in located]
        # One array holds them all, as forked workers would copy every Python object they touch.
        self._places = np.array(
            [(at, *place) for at, (_, places) in enumerate(located) for place in places], np.int64
        )
        self._epochs = Epochs(len(self._places))
        # Shards of earlier releases, or away from their folder, do not say what their rows have.
        recorded = [shard.column_types or {} for shard in self._shards]
        self._column_types = joined(recorded) if all(recorded) else {}

    def __len__(self) -> int:
        self._epochs.note_length_was_asked()
        return len(self._places)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` has chosen."""
        return self._epochs.number

    def set_epoch(self, epoch: int) -> None:
        """Choose the augment's random draws, in a DataLoader's persistent workers too.

        Args:
            epoch: A whole number from 0. Set it before you iterate over the loader.

        Raises:
            ConfigError: The epoch is not such a number.
        """
        self._epochs.set(epoch)

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Sample]] | None:
        """The function by which a DataLoader loads a batch, with that pass's draws."""
        return self._epochs.batch_loader(self)

    def __getitem__(self, index: int) -> Sample:
        row = range(len(self._places))[operator.index(index)]
        number, *place = self._places[row].tolist()
        shard = self._shards[number]
        sample = with_tensors(shard.read_one(tuple(place)))
        augmented = self._augment(sample, self._epochs.of_row(row), shard.clip_settings)
        return TypedSample.of(augmented, self._column_types)
