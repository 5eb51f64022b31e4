"""Which rows each rank gets at each step: a pure function, so no rank need ask another."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe.errors import ConfigError
from raypipe.sample import PADDING
from raypipe.transforms.seeding import generator_for

_STATE_VERSION = 1
_STATE_KEYS = {"version", "stream", "epoch", "clips"}
EPOCHS_BETWEEN_REPEATS = 1 << 32
Numbers = NDArray[np.int64]


class Position(NamedTuple):
    epoch: int
    clips: tuple[int, ...] = ()
    """How many of each bucket's clips all ranks together have had in this epoch. Empty is none.

    Counting clips, not steps, lets a run resume with other ranks or another batch size.
    """


class Draw(NamedTuple):
    """One place in a batch."""

    row: int
    """The row's number, or `PADDING`."""
    epoch: int
    """Selects the random frames and crops. It differs each time that an epoch repeats a row."""


class BatchIndices(NamedTuple):
    """One rank's batch, and the position after it."""

    draws: list[Draw]
    after: Position


@dataclass(frozen=True, eq=False)
class Order:
    """The order in which one rank gets the rows. At each step, all ranks have the same bucket."""

    rows: int
    seed: int
    _: KW_ONLY
    shuffle: bool
    drop_last: bool
    batch_size: int
    rank: int = 0
    world_size: int = 1
    buckets: Numbers | None = None
    """Each row's bucket, from 0. None puts all the rows into one."""
    weights: NDArray[np.float64] | None = None
    """Each row's probability. An epoch then draws as many clips as there are rows, with repeats."""

    def __post_init__(self) -> None:
        if self.weights is not None and not self.shuffle:
            raise ConfigError("weights draw the rows at random, so they need shuffle=True")

    @property
    def clips_per_step(self) -> int:
        return self.batch_size * self.world_size

    def identity(self, keys: list[str]) -> str:
        """Name all that decides the order, so that the state of another one can be refused."""
        text = "\0".join(keys).encode(errors="surrogateescape")
        parts = [_digest(text), f"seed={self.seed}", f"shuffle={self.shuffle}"]
        for name, values in (("buckets", self.buckets), ("weights", self.weights)):
            parts += [] if values is None else [f"{name}={_digest(values.tobytes())}"]
        return " ".join(parts)

    def count_steps(self, start: Position) -> int:
        """Return how many steps are left of the epoch."""
        return len(self._steps(self._places(self._rows_of(start.epoch)), start))

    def places_up_to_last_clip(self, start: Position) -> int:
        """Count the places in this rank's remaining batches, without the last batch's padding."""
        places = self._places(self._rows_of(start.epoch))
        steps = self._steps(places, start)
        if not steps:
            return 0
        bucket = steps[-1]
        done = start.clips[bucket] if start.clips else 0
        done += (steps.count(bucket) - 1) * self.clips_per_step
        last_step = places[bucket][done : done + self.clips_per_step]
        return (len(steps) - 1) * self.batch_size + len(last_step[self.rank :: self.world_size])

    def batches(self, start: Position) -> Iterator[BatchIndices]:
        """Yield this rank's batches, epoch after epoch."""
        yield from self.rest_of_epoch(start)
        for epoch in itertools.count(start.epoch + 1):
            yield from self.rest_of_epoch(Position(epoch))

    def rest_of_epoch(self, start: Position) -> Iterator[BatchIndices]:
        """Yield this rank's batches until the epoch ends. `PADDING` fills each bucket's last."""
        rows = self._rows_of(start.epoch)
        places = self._places(rows)
        repeats = np.zeros_like(rows) if self.weights is None else _earlier_occurrences(rows)
        done = list(start.clips or [0] * len(places))
        for bucket in self._steps(places, start):
            step = places[bucket][done[bucket] : done[bucket] + self.clips_per_step]
            done[bucket] += len(step)
            draws = [
                Draw(rows.item(at), start.epoch + repeats.item(at) * EPOCHS_BETWEEN_REPEATS)
                for at in step[self.rank :: self.world_size]
            ]
            padding = [Draw(PADDING, start.epoch)] * (self.batch_size - len(draws))
            yield BatchIndices(draws + padding, Position(start.epoch, tuple(done)))

    def _rows_of(self, epoch: int) -> Numbers:
        generator = generator_for(self.seed, epoch, "", "shuffle")
        if self.weights is not None:
            return generator.choice(self.rows, self.rows, p=self.weights)
        rows = np.arange(self.rows)
        if self.shuffle:
            generator.shuffle(rows)
        return rows

    @property
    def _bucket_count(self) -> int:
        return 1 if self.buckets is None else int(self.buckets.max()) + 1

    def _places(self, rows: Numbers) -> list[Numbers]:
        """Return, for each bucket, where in an epoch's rows its own come."""
        if self.buckets is None:
            return [np.arange(len(rows))]
        buckets = self.buckets[rows]
        return [np.flatnonzero(buckets == bucket) for bucket in range(self._bucket_count)]

    def _steps(self, places: list[Numbers], start: Position) -> list[int]:
        """Return the bucket of each remaining step. A step comes where its first clip would."""
        size = self.clips_per_step
        steps = []
        for bucket, own in enumerate(places):
            left = own[start.clips[bucket] :] if start.clips else own
            stop = len(left) - len(left) % size if self.drop_last else len(left)
            steps += [(first, bucket) for first in left[:stop:size].tolist()]
        return [bucket for _, bucket in sorted(steps)]

    def state_at(self, position: Position, identity: str) -> dict[str, Any]:
        """Return a position as JSON values."""
        state: dict[str, Any] = {"version": _STATE_VERSION, "stream": identity}
        state |= {"epoch": position.epoch, "clips": sum(position.clips)}
        if self.buckets is not None:
            state["clips_by_bucket"] = list(position.clips or [0] * self._bucket_count)
        return state

    def position_of(
        self, state: Mapping[str, Any], identity: str, identity_in_0_2: str = ""
    ) -> Position:
        """Undo `state_at`, or raise `ConfigError`. Release 0.2.0 gave links other keys."""
        if not isinstance(state, Mapping) or not state.keys() >= _STATE_KEYS:
            raise ConfigError(f"this is not what a stream's `state_dict` gives: {state!r:.100}")
        if state["version"] != _STATE_VERSION:
            raise ConfigError(
                f"the state has version {state['version']!r}; upgrade raypipe to read it"
            )
        if state["stream"] not in (identity, identity_in_0_2 or identity):
            streams = f"saved from {state['stream']!r}, and this is {identity!r}"
            raise ConfigError(f"the state is another manifest's, seed's or order's: {streams}")
        counts = [state["clips"]] if self.buckets is None else state.get("clips_by_bucket")
        if not isinstance(counts, list | tuple) or len(counts) != self._bucket_count:
            raise ConfigError(f"the state's clips_by_bucket cannot be {counts!r:.100}")
        clips = (whole_number("the state's clips", each, at_most=self.rows) for each in counts)
        return Position(whole_number("the state's epoch", state["epoch"]), tuple(clips))


def whole_number(name: str, value: Any, at_least: int = 0, at_most: float = float("inf")) -> int:
    if not hasattr(value, "__index__") or not at_least <= value <= at_most:
        raise ConfigError(f"{name} cannot be {value!r}")
    return int(value)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _earlier_occurrences(rows: Numbers) -> Numbers:
    """Return, for each entry, how many equal ones come before it."""
    order = np.argsort(rows, kind="stable")
    counts = np.empty_like(rows)
    counts[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return counts
