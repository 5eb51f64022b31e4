"""Which epoch's random draws a dataset's clips get, in a DataLoader and in all its workers."""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from raypipe.training import frameworks
from raypipe.training.order import Draw, whole_number

_NUMBER, _IS_SET, _TRAINERS = range(3)
_UNKNOWN = -1
_of_this_batch: ContextVar[tuple[int, int] | None] = ContextVar("epoch", default=None)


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
        self._trainers_when_copied: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A forked worker still has the trainer on its call stack, and a spawned one has not.
        return vars(self) | {"_trainers_when_copied": frameworks.trainers_epoch()}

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
        return caller in ("user", "loader") or not self._is_set_by_user

    def set(self, epoch: int) -> None:
        epoch = whole_number("the epoch", epoch)
        caller = frameworks.who_sets_the_epoch()
        if self.takes_call_from(caller):
            self._is_set_by_user = caller == "user"
            self.move_to(epoch)
            self._state[_IS_SET] = True

    def move_to(self, epoch: int) -> None:
        """Go to the epoch of a saved state, which does not count as a call of `set_epoch`."""
        self._state[_NUMBER] = epoch

    def note_length_was_asked(self) -> None:
        """A sampler asks at the start of each pass, in the process where the trainer runs."""
        if not self.is_set and frameworks.is_start_of_a_pass():
            epoch = frameworks.trainers_epoch()
            self._state[_TRAINERS] = _UNKNOWN if epoch is None else epoch
            self._drawn_in.fill_(_UNKNOWN)

    def of_batch(self, indices: Sequence[Any], generator: torch.Generator | None = None) -> int:
        """Return the epoch for the row numbers in a DataLoader's batch."""
        rows = [operator.index(each) for each in indices if not isinstance(each, Draw)]
        if self.is_set or not rows:
            return self.number
        known = (
            int(self._state[_TRAINERS]),
            frameworks.trainers_epoch(),
            self._trainers_when_copied,
        )
        trainers = max(each for each in known if each is not None)
        # If a row comes again, this is a further pass, or a persistent worker has an old epoch.
        if trainers != _UNKNOWN and not (self._drawn_in[rows] == trainers).any():
            self._drawn_in[rows] = trainers
            return trainers
        # A resumed run may start from the first run's seed, in another epoch or with other batches.
        drawn = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
        return hash((drawn, trainers, *rows))

    def batch_loader(self, dataset: Any) -> Callable[[Sequence[Any]], list[Any]] | None:
        """Return what a dataset's `__getitems__` is, through which a DataLoader loads a batch.

        It is None for a wrapper that forwards attributes, whose own `__getitem__` would be skipped.
        """

        def load_batch(indices: Sequence[Any]) -> list[Any]:
            # `current` is then the batch's epoch, even behind a subclass's `__getitem__`.
            token = _of_this_batch.set((id(self), self.of_batch(indices)))
            try:
                return [dataset[index] for index in indices]
            finally:
                _of_this_batch.reset(token)

        return None if frameworks.is_forwarded_by_a_wrapper() else load_batch

    @property
    def current(self) -> int:
        """The epoch of `dataset[index]`."""
        owner, epoch = _of_this_batch.get() or (None, 0)
        return epoch if owner == id(self) else self.number
