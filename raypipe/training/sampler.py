"""`ClipSampler`: the order of `stream`, for a DataLoader."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Sampler

from raypipe.job.survey import survey_files
from raypipe.training.buckets import paths_to_survey, row_buckets
from raypipe.training.dataset import ClipDataset, distributed_rank
from raypipe.training.order import Draw, Order, Position, whole_number
from raypipe.training.weights import row_probabilities
from raypipe.worker.worker import WorkerSetup

_SURVEY_TIMEOUT_SECONDS = 60


class ClipSampler(Sampler[list[Draw]]):
    """A DataLoader's `batch_sampler`, with buckets, weights, equal steps and exact resuming.

    Every rank gets the same number of batches, all of `batch_size`. Padding is not `ok`. If the
    dataset's spec has `buckets`, each batch has one size.

    Args:
        dataset: The dataset that the DataLoader is given too.
        batch_size: The clips in each rank's batch.
        shuffle: Whether each epoch has an order of its own.
        drop_last: Whether to drop each bucket's last, incomplete step instead of padding it.
        weights: A column's name, or "balanced" to draw each label equally often.
        rank: The default is this process's in `torch.distributed`, or else 0.
        world_size: The default is that of `torch.distributed`, or else 1.

    Raises:
        ConfigError: An argument or a row's weight is invalid, or `weights` comes without `shuffle`.

    Example:
        ```python
        from torch.utils.data import DataLoader
        from raypipe import ClipDataset, ClipSampler, collate

        dataset = ClipDataset("videos/list.csv")
        sampler = ClipSampler(dataset, batch_size=2, weights="balanced")
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
        for done, batch in enumerate(loader, 1):
            state = sampler.state_dict(done)
        ```
    """

    def __init__(
        self,
        dataset: ClipDataset,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        weights: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        own_rank, group_size = distributed_rank()
        if world_size is None:
            world_size = group_size
        if rank is None:
            rank = own_rank
        world_size = whole_number("world_size", world_size, at_least=1)
        batch_size = whole_number("batch_size", batch_size, at_least=1, at_most=1_000_000)
        rank = whole_number("rank", rank, at_most=world_size - 1)
        manifest = dataset.frozen_rows.to_manifest()
        probabilities = row_probabilities(manifest, weights)
        survey = survey_files(
            manifest,
            dataset.spec,
            WorkerSetup(_SURVEY_TIMEOUT_SECONDS, dataset.store_health),
            contents_of=paths_to_survey(dataset.spec, manifest),
        )
        self._order = Order(
            len(manifest),
            dataset.spec.seed,
            shuffle=shuffle,
            drop_last=drop_last,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            weights=probabilities,
            buckets=row_buckets(dataset.spec, manifest, survey),
        )
        self._identity = self._order.identity(manifest.listed_keys or manifest.columns["key"])
        earlier = manifest.as_in_0_2()
        self._identity_in_0_2 = self._order.identity(earlier.listed_keys or earlier.columns["key"])
        dataset.update_world_size(world_size)
        self._dataset = dataset
        self._loaded: Position | None = None
        """Where the next pass begins, if a state has been loaded and not yet used."""
        self._latest_start: Position | None = None

    def _in_this_epoch(self, position: Position | None) -> Position:
        if position and position.epoch == self.epoch:
            return position
        return Position(self.epoch)

    def __len__(self) -> int:
        """Return the number of batches in the next pass, which is the same on every rank."""
        return self._order.count_steps(self._in_this_epoch(self._loaded))

    def __iter__(self) -> Iterator[list[Draw]]:
        """Yield this rank's batches for the epoch, each a list of indices for the dataset."""
        # This is a generator, as a DataLoader also makes an iterator that it never reads.
        self._latest_start = self._in_this_epoch(self._loaded)
        self._loaded = None
        for batch in self._order.rest_of_epoch(self._latest_start):
            yield batch.draws

    @property
    def epoch(self) -> int:
        """The epoch that a pass gives, which is the dataset's."""
        return self._dataset.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the random draws. The epoch of a loaded state keeps its position.

        Args:
            epoch: A number from 0. It is set on the dataset too.

        Raises:
            ConfigError: The epoch is not a whole number from 0.
        """
        self._dataset.set_epoch(whole_number("the epoch", epoch))

    def state_dict(self, batches: int) -> dict[str, Any]:
        """Return the position after so many batches of this pass, as JSON values.

        Args:
            batches: How many batches the loop has had in this pass. The loop has to count them,
                because a DataLoader takes batches from its sampler ahead of time.

        Returns:
            The state for `load_state_dict`. It is the same on all ranks.

        Raises:
            ConfigError: The pass does not have that many batches.
        """
        position = self._in_this_epoch(self._loaded or self._latest_start)
        count = whole_number("batches", batches, at_most=self._order.count_steps(position))
        for batch in itertools.islice(self._order.rest_of_epoch(position), count):
            position = batch.after
        return self._order.state_at(position, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begin the next pass at a saved position, even with other ranks or another batch size.

        Args:
            state: What `state_dict` returned.

        Raises:
            ConfigError: The state is malformed, or belongs to another manifest, seed or order.
        """
        self._loaded = self._order.position_of(state, self._identity, self._identity_in_0_2)
        self.set_epoch(self._loaded.epoch)
