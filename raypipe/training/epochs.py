"""Which epoch's random draws a dataset's clips get, in a DataLoader and in all its workers."""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from raypipe.errors import ConfigError
from raypipe.training import accelerate_epochs, frameworks
from raypipe.training.order import Draw, whole_number

_NUMBER, _IS_SET, _TRAINERS = range(3)
_UNKNOWN = -1
_of_this_sample: ContextVar[tuple[int, int] | None] = ContextVar("epoch", default=None)
_Redraw = Callable[[Any, Any, int], tuple[Any, int]]


class _Trainer(NamedTuple):
    """What the call stack shows of the framework that runs a loader."""

    epoch: int
    has_persistent_workers: bool
    """Their call stack stays that of their first epoch."""
    may_have_lost_count: bool


def _trainer_at_work() -> _Trainer:
    epoch = frameworks.trainers_epoch()
    return _Trainer(
        _UNKNOWN if epoch is None else epoch,
        frameworks.has_persistent_workers(),
        accelerate_epochs.may_have_lost_count(),
    )


class Epochs:
    """A dataset's epoch. docs/training.md#epochs states the rules.

    Args:
        rows: The dataset's length.
    """

    def __init__(self, rows: int) -> None:
        # These two are in shared memory, so a DataLoader's workers all have the same.
        self._state = torch.tensor([0, False, _UNKNOWN]).share_memory_()
        self._drawn_in = torch.full((rows,), _UNKNOWN, dtype=torch.int32).share_memory_()
        self._is_set_by_user = False
        self._has_been_told = False
        """Whether the epoch has ever come from anyone but a framework's own count."""
        self._trainer_when_copied: _Trainer | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A forked worker still has the trainer on its call stack, and a spawned one has not.
        trainer = _trainer_at_work()
        is_known = trainer.epoch != _UNKNOWN
        return vars(self) | {"_trainer_when_copied": trainer if is_known else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A plain copy has tensors of its own, which its own workers have to share.
        self._state.share_memory_()
        self._drawn_in.share_memory_()

    @property
    def number(self) -> int:
        return int(self._state[_NUMBER])

    @property
    def is_set(self) -> bool:
        """Whether anyone has called `set_epoch`."""
        return bool(self._state[_IS_SET])

    def takes_call_from(self, caller: str) -> bool:
        """A user's `set_epoch(0)` keeps a validation set's draws, whatever a framework counts."""
        if caller == "accelerate" and frameworks.is_under_transformers():
            # The Trainer names its epochs itself. This may be its evaluation of the training set,
            # whose loader counts from 0.
            return False
        return caller in ("user", "loader") or not self._is_set_by_user

    def set(self, epoch: int) -> None:
        epoch = whole_number("the epoch", epoch)
        caller = frameworks.who_sets_the_epoch()
        self._has_been_told |= caller in ("user", "loader")
        if not self._has_been_told and accelerate_epochs.resumes_an_unknown_epoch():
            raise ConfigError(
                "accelerate resumes in the middle of an epoch without knowing which; write "
                "loader.set_epoch(epoch) once before resuming"
            )
        if self.takes_call_from(caller):
            self._is_set_by_user = caller == "user"
            self.move_to(epoch)
            self._state[_IS_SET] = True
        if caller == "accelerate":
            accelerate_epochs.note_start_of_a_pass()

    def move_to(self, epoch: int) -> None:
        """Go to the epoch of a saved state, which does not count as a call of `set_epoch`."""
        self._state[_NUMBER] = epoch

    def note_length_was_asked(self) -> None:
        """A sampler asks at the start of each pass, in the process where the trainer runs."""
        if not frameworks.is_start_of_a_pass():
            return
        # With a seedable sampler, accelerate may not call the dataset's `set_epoch`.
        accelerate_epochs.note_start_of_a_pass()
        if not self.is_set:
            self._state[_TRAINERS] = _trainer_at_work().epoch
            self._drawn_in.fill_(_UNKNOWN)
            return
        loader = frameworks.accelerates_loader()
        if loader is not None and self.takes_call_from("accelerate"):
            self.move_to(loader.iteration)

    def of_batch(self, indices: Sequence[Any], generator: torch.Generator | None = None) -> int:
        """Return the epoch for the row numbers that a DataLoader is fetching."""
        rows = [operator.index(each) for each in indices if not isinstance(each, Draw)]
        if self.is_set or not rows:
            return self.number
        notes = frameworks.notes_on_this_fetch()
        if notes is None:
            return self.number
        # Datasets that a wrapper pairs get one epoch, so that equal keys have equal crops.
        if "epoch" not in notes:
            notes["epoch"] = self._new_epoch_for(rows, generator)
        return int(notes["epoch"])

    def _new_epoch_for(self, rows: list[int], generator: torch.Generator | None) -> int:
        trainer = self._trainer_when_copied or _trainer_at_work()
        told = int(self._state[_TRAINERS])
        epoch = max(told, trainer.epoch)
        is_stale = trainer.has_persistent_workers and told == _UNKNOWN
        is_right = epoch != _UNKNOWN and not is_stale and not trainer.may_have_lost_count
        # If a row comes again, this is a further pass, or the sampler draws with replacement.
        if is_right and not (self._drawn_in[rows] == epoch).any():
            self._drawn_in[rows] = epoch
            return epoch
        # A resumed run may start from the first run's seed, in another epoch or with other batches.
        drawn = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
        return hash((drawn, epoch, *rows))

    def batch_loader(
        self, dataset: Any, redraw: _Redraw | None = None
    ) -> Callable[[Sequence[Any]], list[Any]] | None:
        """Return what a dataset's `__getitems__` is, through which a DataLoader loads a batch.

        It is None for a wrapper that forwards attributes, whose own `__getitem__` would be skipped.

        Args:
            dataset: The dataset that has these epochs.
            redraw: Takes the dataset, an index and its epoch, and returns the last two anew.
        """

        def load(index: Any, epoch: int) -> Any:
            if redraw:
                index, epoch = redraw(dataset, index, epoch)
            # `of_row` then gives this epoch, even behind a subclass's `__getitem__`.
            token = _of_this_sample.set((id(self), epoch))
            try:
                return dataset[index]
            finally:
                _of_this_sample.reset(token)

        def load_batch(indices: Sequence[Any]) -> list[Any]:
            epoch = self.of_batch(indices)
            return [load(index, epoch) for index in indices]

        return None if frameworks.is_forwarded_by_a_wrapper() else load_batch

    def of_row(self, row: int) -> int:
        """Return the epoch of `dataset[row]`, which a wrapper may be reading for a DataLoader."""
        chosen = _of_this_sample.get()
        if chosen is None:
            return self.of_batch([row])
        owner, epoch = chosen
        if owner != id(self) and self.is_set:  # Another dataset is reading this one.
            return self.number
        return epoch
