"""Which rows each rank gets at each step: a pure function, so no rank need ask another."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raypipe.clips.sampling import generator_for

PADDING = -1


class Position(NamedTuple):
    epoch: int
    clips: int
    """How many of the epoch's clips all ranks together have had. So any number can go on."""


class Ticket(NamedTuple):
    """One rank's batch."""

    rows: list[int]
    after: Position


@dataclass(frozen=True)
class Order:
    rows: int
    seed: int
    shuffle: bool
    drop_last: bool
    batch_size: int
    rank: int
    world_size: int

    @property
    def clips_per_step(self) -> int:
        return self.batch_size * self.world_size

    def starts(self, clips: int = 0) -> range:
        """Where each remaining step of an epoch begins."""
        stop = self.rows - (self.clips_per_step - 1) * self.drop_last
        return range(clips, stop, self.clips_per_step)

    def tickets(self, start: Position) -> Iterator[Ticket]:
        """This rank's, without end. An epoch's last is filled up with `PADDING`."""
        for epoch in itertools.count(start.epoch):
            order = np.arange(self.rows)
            if self.shuffle:
                generator_for(self.seed, epoch, "", "shuffle").shuffle(order)
            for first in self.starts(start.clips if epoch == start.epoch else 0):
                stop = min(first + self.clips_per_step, self.rows)
                rows = order[first + self.rank : stop : self.world_size].tolist()
                yield Ticket(
                    rows + [PADDING] * (self.batch_size - len(rows)), Position(epoch, stop)
                )
