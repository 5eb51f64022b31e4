"""Which rows each rank gets at each step: a pure function, so no rank need ask another."""

import itertools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from raypipe.transforms.seeding import generator_for

PADDING = -1


class Position(NamedTuple):
    epoch: int
    clips: int
    """How many of the epoch's clips all ranks together have had.

    Counting clips, not steps, lets a run resume with other ranks or another batch size.
    """


class BatchIndices(NamedTuple):
    """The row numbers of one rank's batch, and the stream's position after it."""

    rows: list[int]
    after: Position


@dataclass(frozen=True)
class Order:
    """The order in which one rank gets the rows."""

    rows: int
    seed: int
    _: KW_ONLY
    shuffle: bool
    drop_last: bool
    batch_size: int
    rank: int = 0
    world_size: int = 1

    @property
    def clips_per_step(self) -> int:
        return self.batch_size * self.world_size

    def starts(self, clips: int = 0) -> range:
        """Return where each remaining step of an epoch begins."""
        stop = self.rows - self.clips_per_step + 1 if self.drop_last else self.rows
        return range(clips, stop, self.clips_per_step)

    def batches(self, start: Position) -> Iterator[BatchIndices]:
        """Yield this rank's batches, epoch after epoch. `PADDING` fills an epoch's last one."""
        for epoch in itertools.count(start.epoch):
            order = np.arange(self.rows)
            if self.shuffle:
                generator_for(self.seed, epoch, "", "shuffle").shuffle(order)
            for first in self.starts(start.clips if epoch == start.epoch else 0):
                stop = min(first + self.clips_per_step, self.rows)
                rows = order[first + self.rank : stop : self.world_size].tolist()
                padding = [PADDING] * (self.batch_size - len(rows))
                yield BatchIndices(rows + padding, Position(epoch, stop))
