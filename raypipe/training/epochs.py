"""Which epoch's random draws a dataset's clips get, in a DataLoader and in all its workers."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
        self._is_drawn = torch.zeros(rows, dtype=torch.bool).share_memory_()
        self._is_set_by_user = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A plain copy has tensors of its own, which its own workers have to share.
        self._state.share_memory_()
        self._is_drawn.share_memory_()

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
            self._is_drawn.zero_()

    def of_batch(self, indices: Sequence[Any], generator: torch.Generator | None = None) -> int:
        """Return the epoch for the row numbers in a DataLoader's batch."""
        rows = [operator.index(each) for each in indices if not isinstance(each, Draw)]
        if self.is_set or not rows:
            return self.number
        trainers = int(self._state[_TRAINERS])
        # A row that comes again belongs to a pass whose start was not seen, as behind a `Subset`.
        if trainers != _UNKNOWN and not self._is_drawn[rows].any():
            self._is_drawn[rows] = True
            return trainers
        # A resumed run may start from the first run's seed, but its sampler then has other batches.
        return hash((int(torch.randint(1 << 62, (), generator=generator, device="cpu")), *rows))

    @contextmanager
    def loading_batch(self, indices: Sequence[Any]) -> Iterator[None]:
        """Within this, `current` is the batch's epoch, even behind a subclass's `__getitem__`."""
        token = _of_this_batch.set((id(self), self.of_batch(indices)))
        try:
            yield
        finally:
            _of_this_batch.reset(token)

    @property
    def current(self) -> int:
        """The epoch of `dataset[index]`."""
        owner, epoch = _of_this_batch.get() or (None, 0)
        return epoch if owner == id(self) else self.number
