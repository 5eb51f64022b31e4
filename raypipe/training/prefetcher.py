"""Keeps a trainer's next batches in work, for a stream's rank and for `DecodingLoader` alike.

    rows -> other processes load or plan them -> `Batcher.start` -> `Batcher.take` -> the loop

The first step is the caller's `Loading`. This module only decides how far ahead each step runs.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from raypipe.failures import BatchEntry

if TYPE_CHECKING:
    import torch

    from raypipe.training.batcher import Batcher
    from raypipe.training.batches import Batch


class Loading(Protocol):
    """One batch's rows, on which other processes are at work. A `Future` is one."""

    def result(self) -> list[BatchEntry]: ...
    def cancel(self) -> object: ...


_Loading = TypeVar("_Loading", bound=Loading)


@dataclass
class _Prefetched(Generic[_Loading]):
    loading: _Loading
    batch: Future[Any] | None = None
    """Set once the batcher has started on it."""


class Prefetcher(Generic[_Loading]):
    """Gives batches in order.

    Args:
        batcher: Makes a batch of loaded rows.
        loadings: An endless iterator. Taking an item starts the loading of one more batch.
    """

    def __init__(self, batcher: "Batcher", loadings: Iterator[_Loading]) -> None:
        self._batcher = batcher
        self._loadings = loadings
        self.queue: deque[_Prefetched[_Loading]] = deque()

    def next_batch(
        self, device: "torch.device", batch_size: int, batches_loading: int
    ) -> tuple["Batch", _Loading]:
        """Wait for the next batch, and return it with its `Loading`.

        Enough is prefetched to keep every process busy and no more, which bounds the memory.

        Args:
            device: Where the batch goes.
            batch_size: The clips in a batch.
            batches_loading: How many batches the other processes need to have in hand.
        """
        max_started = self._batcher.max_started(batch_size)
        while len(self.queue) < (max_started or 2) + batches_loading:
            self.queue.append(_Prefetched(next(self._loadings)))
        for each in itertools.islice(self.queue, max_started):
            if each.batch is None:
                each.batch = self._batcher.start(each.loading.result, device)
        started = self.queue[0].batch
        assert started is not None
        # If this raises, the batch stays first, and is not skipped by a loop that goes on.
        batch = self._batcher.take(started, device)
        return batch, self.queue.popleft().loading

    def cancel(self) -> None:
        for each in self.queue:
            if each.batch is not None:
                each.batch.cancel()
            each.loading.cancel()
        self.queue.clear()
