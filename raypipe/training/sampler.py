"""`ClipSampler`: the order of `stream`, for a DataLoader."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch.utils.data import DistributedSampler, Sampler

from raypipe.errors import ConfigError
from raypipe.job.survey import survey_files
from raypipe.training import accelerate_epochs, frameworks
from raypipe.training.buckets import paths_to_survey, row_buckets
from raypipe.training.dataset import ClipDataset, distributed_rank
from raypipe.training.order import Draw, Order, Position, whole_number
from raypipe.training.weights import row_probabilities
from raypipe.worker.worker import WorkerSetup

_SURVEY_TIMEOUT_SECONDS = 60


class _BatchSize(int):
    """A batch size that leads back to its sampler.

    To shard a batch sampler, Lightning makes a new one from only a sampler, `batch_size` and
    `drop_last`. The weights, the seed and the buckets would be lost on that way.
    """

    of: "ClipSampler"


class ClipSampler(Sampler[list[Draw]]):
    """A DataLoader's `batch_sampler`, with buckets, weights, equal steps and exact resuming.

    Every rank gets the same number of batches, all of `batch_size`. Padding is not `ok`. If the
    dataset's spec has `buckets`, each batch has one size. It works as it is under Lightning and
    accelerate, and in a `StatefulDataLoader`. Until `set_epoch` is called, each pass is the next
    epoch.

    Args:
        dataset: The dataset that the DataLoader is given too.
        batch_size: The clips in each rank's batch.
        shuffle: Whether each epoch has an order of its own.
        drop_last: Whether to drop each bucket's last, incomplete step instead of padding it.
        weights: A column's name, or "balanced" to draw each label equally often.
        rank: The default is this process's in `torch.distributed` when a pass begins, or else 0.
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
        if isinstance(batch_size, _BatchSize) and isinstance(dataset, Sampler):
            self._copy_for_lightning(batch_size.of, dataset, drop_last)
            return
        if not isinstance(dataset, ClipDataset):
            raise ConfigError(
                f"a ClipSampler takes a ClipDataset, not a {type(dataset).__name__}; for some of "
                "its rows, write ClipDataset([dataset.row(i) for i in indices], dataset.spec)"
            )
        batch_size = whole_number("batch_size", batch_size, at_least=1, at_most=1_000_000)
        self._rank = rank
        self._world_size = world_size
        self._dataset = dataset
        self._rank_and_world_size()  # This refuses invalid ones.
        has_buckets = any(view.buckets for view in dataset.spec.all_views.values())
        manifest = dataset.frozen_rows.to_manifest(with_paths=has_buckets)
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
            weights=probabilities,
            buckets=row_buckets(dataset.spec, manifest, survey),
        )
        self._identity = self._order.identity(manifest.listed_keys or manifest.columns["key"])
        earlier = manifest.as_in_0_2()
        self._identity_in_0_2 = self._order.identity(earlier.listed_keys or earlier.columns["key"])
        self._loaded: Position | None = None
        """Where the next pass begins, if a state has been loaded and not yet used."""
        self._is_loaded_by_loader = False
        self._latest: _Pass | None = None

    def _copy_for_lightning(self, other: Self, injected: Sampler[Any], drop_last: bool) -> None:
        vars(self).update(vars(other))
        self._order = replace(self._order, drop_last=drop_last)
        if isinstance(injected, DistributedSampler) and self._world_size is None:
            self._rank = injected.rank
            self._world_size = injected.num_replicas

    @property
    def batch_size(self) -> int:
        """The clips in each batch."""
        if not frameworks.is_called_by_lightning():
            return self._order.batch_size
        size = _BatchSize(self._order.batch_size)
        size.of = self
        return size

    @property
    def drop_last(self) -> bool:
        """Whether an incomplete step is dropped."""
        return self._order.drop_last

    @property
    def sampler(self) -> Self:
        """For Lightning and accelerate, which look here for the object that has `set_epoch`."""
        accelerate_epochs.follow_accelerator()  # The loader's dataset may be a wrapper.
        return self

    def _rank_and_world_size(self) -> tuple[int, int]:
        """A framework may start the process group only after it has been given the loader."""
        rank, world_size = distributed_rank()
        if self._world_size is not None:
            world_size = whole_number("world_size", self._world_size, at_least=1)
        if self._rank is not None:
            rank = self._rank
        self._dataset.update_world_size(world_size)
        return whole_number("rank", rank, at_most=world_size - 1), world_size

    def _order_here(self) -> tuple[Order, int]:
        """Return the order for whoever is asking, and into how many batches each step is cut."""
        return self._order_for(frameworks.sharding_by_accelerate())

    def _order_for(self, sharding: frameworks.Sharding | None) -> tuple[Order, int]:
        if sharding is None or self._world_size == 1:
            rank, world_size = self._rank_and_world_size()
            return replace(self._order, rank=rank, world_size=world_size), 1
        # accelerate deals out the batches itself, so it gets those of all ranks. The padding is
        # then at the end of the step, which is where its `gather_for_metrics` cuts.
        self._dataset.update_world_size(sharding.processes)
        parts = sharding.batches_per_step
        return replace(self._order, batch_size=parts * self._order.batch_size), parts

    def _next_start(self) -> Position:
        epochs = self._dataset.epoch_of_draws
        if epochs.is_set or self._loaded:
            is_resumed = self._loaded and self._loaded.epoch == epochs.number
            return self._loaded if self._loaded and is_resumed else Position(epochs.number)
        # Lightning begins a resumed run's first pass before it calls `set_epoch`.
        epoch = frameworks.trainers_epoch()
        if epoch is None:
            epoch = self._latest.start.epoch + 1 if self._latest else epochs.number
        return Position(epoch)

    def __len__(self) -> int:
        """Return the number of batches in the next pass, which is the same on every rank.

        Under Lightning, it also counts those before a loaded position.
        """
        order, parts = self._order_here()
        start = self._next_start()
        if frameworks.is_under_lightning():  # It keeps this length for all the later epochs.
            start = Position(start.epoch)
        return parts * order.count_steps(start)

    def __iter__(self) -> Iterator[list[Draw]]:
        """Yield this rank's batches for the epoch, each a list of indices for the dataset."""
        # A DataLoader also makes iterators that it never reads, so a pass begins with its first
        # batch. But after a `StatefulDataLoader` has loaded a state, the very next one is the pass.
        return self._batches(self._begin_pass() if self._is_loaded_by_loader else None)

    def _begin_pass(self) -> "_Pass":
        start = self._next_start()
        self._latest = _Pass(*self._order_here(), start, start)
        self._loaded = None
        self._is_loaded_by_loader = False
        accelerate_epochs.note_start_of_a_pass()  # A wrapper does not pass on `set_epoch`.
        self._tell_accelerate_where_to_cut(start)
        return self._latest

    def _tell_accelerate_where_to_cut(self, start: Position) -> None:
        """`gather_for_metrics` cuts the last step to the loader's `remainder`, unless that is 0.

        accelerate works it out from the dataset's length, as if all the other steps were full.
        """
        loader = frameworks.accelerates_loader()
        if loader is None or frameworks.own_batch_sampler(loader) is not self:
            return
        sharding = frameworks.sharding_of(loader)
        order, _ = self._order_for(sharding)
        gathered = self._order.batch_size
        if sharding:
            gathered *= sharding.batches_per_step
        loader.remainder = order.places_up_to_last_clip(start) % gathered

    def _batches(self, begun: "_Pass | None") -> Iterator[list[Draw]]:
        own = begun or self._begin_pass()
        own.is_prefetched = frameworks.is_pulled_by_a_plain_loader()
        size = own.order.batch_size // own.parts
        for step in own.order.rest_of_epoch(own.start):
            own.reached = step.after
            for at in range(0, len(step.draws), size):
                yield step.draws[at : at + size]

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or a loaded state has chosen, or else the last pass's."""
        epochs = self._dataset.epoch_of_draws
        if epochs.is_set or self._loaded or not self._latest:
            return epochs.number
        return self._latest.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the random draws. The epoch of a loaded state keeps its position.

        Args:
            epoch: A number from 0. It is set on the dataset too.

        Raises:
            ConfigError: The epoch is not a whole number from 0, or accelerate is about to discard a
                loaded state or to resume an epoch that it does not know.
        """
        caller = frameworks.who_sets_the_epoch()
        is_taken = caller == "accelerate" and self._dataset.epoch_of_draws.takes_call_from(caller)
        if is_taken and self._loaded and self._loaded.epoch != epoch:
            raise ConfigError(
                f"the loaded state is in epoch {self._loaded.epoch}, and accelerate's loader is in "
                f"epoch {epoch}; after loading, write loader.set_epoch(sampler.epoch)"
            )
        self._dataset.set_epoch(epoch)
        if caller == "accelerate":
            # A stateful loader's workers begin its first pass before accelerate's loader does.
            self._tell_accelerate_where_to_cut(self._next_start())

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """Return the position after so many batches of this pass, as JSON values.

        Args:
            batches: How many batches the loop has had in this pass. The loop has to count them,
                because a DataLoader takes batches from its sampler ahead of time. Only a
                `StatefulDataLoader` leaves it out, as it keeps the state of each batch.

        Returns:
            The state for `load_state_dict`. It is the same on all ranks.

        Raises:
            ConfigError: The pass does not have that many batches, or `batches` is left out under a
                plain DataLoader.
        """
        own = self._latest
        if self._loaded or own is None or own.start.epoch != self.epoch:
            start = self._next_start()
            own = _Pass(*self._order_here(), start, start)
        if batches is None:
            if own.is_prefetched:
                raise ConfigError(
                    "a DataLoader takes batches ahead of your loop, which a state would skip; "
                    "write sampler.state_dict(batches_done), or use a StatefulDataLoader"
                )
            return own.order.state_at(own.reached, self._identity)
        position = own.start
        count = whole_number("batches", batches, at_most=own.order.count_steps(position))
        for batch in itertools.islice(own.order.rest_of_epoch(position), count):
            position = batch.after
        return own.order.state_at(position, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begin the next pass at a saved position, even with other ranks or another batch size.

        Args:
            state: What `state_dict` returned.

        Raises:
            ConfigError: The state is malformed, or belongs to another manifest, seed or order.
        """
        position = self._order.position_of(state, self._identity, self._identity_in_0_2)
        self._is_loaded_by_loader = frameworks.is_called_by_torchdata()
        if self._is_loaded_by_loader:
            position = self._start_for_stateful_loader(position)
        self._loaded = position
        self._dataset.epoch_of_draws.move_to(position.epoch)

    def _start_for_stateful_loader(self, saved: Position) -> Position:
        """That loader loads its state only as a pass begins, after the loop has set its epoch."""
        is_at_the_end = not self._order_here()[0].count_steps(saved)
        if frameworks.is_under_lightning():
            return Position(saved.epoch + 1) if is_at_the_end else saved
        if not self._dataset.epoch_of_draws.is_set or self.epoch == saved.epoch:
            return saved
        if is_at_the_end and self.epoch > saved.epoch:
            return Position(self.epoch)
        raise ConfigError(
            f"the loader's state is in epoch {saved.epoch}, and the loop is in epoch {self.epoch}; "
            f"save the epoch with the state, and resume with set_epoch({saved.epoch})"
        )


@dataclass
class _Pass:
    order: Order
    parts: int
    """Into how many batches each step is cut."""
    start: Position
    reached: Position
    """The position after the latest batch that has been taken from the sampler."""
    is_prefetched: bool = False
    """Whether whoever takes the batches does so ahead of time, and keeps no state for each."""
