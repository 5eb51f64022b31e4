"""What a training loop holds: one rank's batches, epoch after epoch."""

import functools
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from raypipe.config import ClipSpec
from raypipe.decode.forwarder import Forwarder
from raypipe.errors import ConfigError, WarnOnce
from raypipe.failures import BatchEntry, FailureCounter, RowSource, batch_entries
from raypipe.manifest import Manifest
from raypipe.sample import PADDING, ClipRequest
from raypipe.training.order import BatchIndices, Order, Position, whole_number
from raypipe.training.prefetcher import Prefetcher
from raypipe.training.trainer_gpu import TrainerOptions, current_device, find_trainer_gpu
from raypipe.worker.messages import Answer

if TYPE_CHECKING:
    import torch

    from raypipe.training.batcher import Batcher
    from raypipe.training.batches import Batch

_ROWS_PER_CALL = 8  # A batch is spread over the actors, so that it comes soon.


class StreamConfig(NamedTuple):
    spec: ClipSpec
    max_failed: float
    identity: str
    """Names all that decides the order, so that another stream's state is refused."""
    trainer: TrainerOptions | None = None
    """Set if the rank is to decode on its own GPU."""
    identity_in_0_2: str = ""


class Pool(Protocol):
    """Where a rank's clips are loaded. `stream` gives each rank a `DecoderPool` of Ray actors."""

    @property
    def manifest(self) -> Manifest: ...
    def start(self, rows_per_call: int, forwarder: Forwarder | None) -> int: ...
    def submit(self, requests: list[ClipRequest]) -> Future[list[Answer]]: ...
    def trainer_device(self) -> str: ...
    def close(self) -> None: ...


class _Calls:
    """Sends one batch's rows to the actors."""

    def __init__(self, pool: Pool, warn_once: WarnOnce, indices: BatchIndices) -> None:
        self.indices = indices
        self._warn_once = warn_once
        self._requests = [
            pool.manifest.request(row, epoch) for row, epoch in indices.draws if row != PADDING
        ]
        starts = range(0, len(self._requests), _ROWS_PER_CALL)
        self._calls = [pool.submit(self._requests[at : at + _ROWS_PER_CALL]) for at in starts]

    def result(self) -> list[BatchEntry]:
        """Wait for the actors' answers. This can be called only once."""
        answers = [answer for call in list(self._calls) for answer in call.result()]
        self._calls.clear()  # Their arrays in the object store now go when the entries do.
        for answer in answers:
            self._warn_once(answer.warnings)
        numbers = [draw.row for draw in self.indices.draws]
        return batch_entries(numbers, self._requests, (answer.outcome for answer in answers))

    def cancel(self) -> None:
        for call in list(self._calls):
            call.cancel()


def _load_now(pool: Pool, requests: list[ClipRequest]) -> list[Any]:
    calls = [pool.submit([request]) for request in requests]
    return [call.result()[0].outcome for call in calls]


class RankBatches:
    """One rank's batches of a stream. Each pass over them is one epoch.

    You get this object from `ray.train.get_dataset_shard` or `ClipStream.iterator`, and do not
    construct it. The next epoch is already being loaded when a pass ends.

    Attributes:
        wait_seconds: How long the loop has waited for batches in this epoch, or the latest one.

    Example:
        ```python
        from raypipe import Job, stream

        batches = stream(Job(manifest="videos"), batch_size=2).iterator()
        for batch in batches.iter_torch_batches():
            state = batches.state_dict()  # Save this with the model.
        batches.close()
        ```
    """

    def __init__(self, config: StreamConfig, order: Order, pool: Pool) -> None:
        self._config = config
        self._order = order
        self._pool = pool
        self._position = Position(0)
        self._is_in_epoch = False
        self._prefetcher: Prefetcher[_Calls] | None = None
        self._batcher: Batcher | None = None
        self._forwarder: Forwarder | None = None
        self._warn_once = WarnOnce()
        self.wait_seconds = 0.0
        self._epoch_seconds = 0.0

    def __len__(self) -> int:
        """Return the number of batches in this whole epoch, which is the same on every rank."""
        return self._order.count_steps(Position(self.epoch))

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next."""
        return self._position.epoch

    @property
    def wait_share(self) -> float:
        """`wait_seconds` as a share of that epoch's time. Near 0, loading is not the bottleneck."""
        return self.wait_seconds / self._epoch_seconds if self._epoch_seconds else 0.0

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest batch, as JSON values. All ranks have the same."""
        return self._order.state_at(self._position, self._config.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begin the next pass at a saved position, even with other ranks or another batch size.

        Args:
            state: What `state_dict` returned, with either setting of `decode_in`.

        Raises:
            ConfigError: The state is malformed, or belongs to another manifest, seed or order.
        """
        config = self._config
        self._move_to(self._order.position_of(state, config.identity, config.identity_in_0_2))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If it would be that one anyway, nothing changes.

        Args:
            epoch: A number from 0. It decides the order, and the random frames and crops.

        Raises:
            ConfigError: The epoch is not a whole number from 0.
        """
        epoch = whole_number("the epoch", epoch)
        if epoch != self.epoch or self._is_in_epoch:
            self._move_to(Position(epoch))

    def __iter__(self) -> Iterator["Batch"]:
        """Do as `iter_torch_batches` does. With `decode_in="actors"`, batches stay on the CPU."""
        return self.iter_torch_batches(device="auto" if self._config.trainer else "cpu")

    def iter_torch_batches(
        self, *, batch_size: int | None = None, device: "str | torch.device" = "auto"
    ) -> Iterator["Batch"]:
        """Yield the rest of the epoch, or the whole next one after a pass that was left early.

        Args:
            batch_size: Replaces the stream's batch size, for this pass and the later ones.
            device: Where the tensors go. In Ray Train, "auto" is the worker's device. Elsewhere it
                is the CPU, or with `decode_in="trainer"` the current GPU if there is one.

        Yields:
            Batches as `collate` makes them, with `ok`, `error`, `row` and `epoch` added. By default
            `video` is uint8 (N, T, 3, H, W) and `audio` is float32 (N, bins, frames). Failed clips
            and padding are zeros, and are not `ok`.

        Raises:
            ConfigError: With `drop_last`, the clips do not fill one step.
            FailureBudgetError: More of this rank's rows have failed than `max_failed` allows.
            GpuError: The GPU failed, a decoder hangs in this process, or NVDEC is required and
                cannot be used.
            JobError: An actor cannot start, is lost for good, or cannot see the videos.
        """
        if self._is_in_epoch:
            self._move_to(Position(self.epoch + 1))
        if batch_size not in (None, self._order.batch_size):
            self._order = replace(self._order, batch_size=batch_size)
            self._move_to(self._position)
        if not len(self):
            raise ConfigError(f"with drop_last, {self._order.rows} clips fill no step")
        target = self._resolve(device)
        if self._batcher is None:
            self._batcher = self._new_batcher(target)
        self._is_in_epoch = True
        self.wait_seconds = 0.0
        began = time.perf_counter()
        for _ in range(self._order.count_steps(self._position)):
            asked = time.perf_counter()
            batch = self._next_batch(self._batcher, target)
            self.wait_seconds += time.perf_counter() - asked
            self._epoch_seconds = time.perf_counter() - began
            yield batch
            del batch  # The trainer may have let go of it, and the next is about to be made.
        self._epoch_seconds = time.perf_counter() - began
        self._position = Position(self.epoch + 1)
        self._is_in_epoch = False

    def _resolve(self, device: "str | torch.device") -> "torch.device":
        import torch

        if device != "auto":
            return torch.device(device)
        own = self._pool.trainer_device()
        if own == "cpu" and self._config.trainer:
            return torch.device(current_device())
        return torch.device(own)

    def _new_batcher(self, device: "torch.device") -> "Batcher":
        """Settle where this rank's clips are decoded."""
        from raypipe.training.batcher import Batcher
        from raypipe.training.batches import column_types_in_batches
        from raypipe.training.decoding_batcher import DecodingBatcher

        spec = self._config.spec
        manifest = self._pool.manifest
        # The batcher must not refer to this object, or dropping it would not end the actors.
        load = functools.partial(_load_now, self._pool)
        source = RowSource(len(manifest), manifest.request, load)
        row_states = np.zeros(len(manifest), np.uint8)
        failures = FailureCounter(self._config.max_failed, row_states, self._order.world_size)
        column_types = column_types_in_batches(manifest, spec)
        if self._config.trainer:
            gpu = find_trainer_gpu(spec, self._config.trainer, str(device), "actors")
            if gpu:
                self._forwarder = gpu.forwarder
                return DecodingBatcher(spec, source, failures, column_types, gpu)
        return Batcher(spec, source, failures, column_types)

    def _move_to(self, position: Position) -> None:
        if self._prefetcher is not None:
            self._prefetcher.cancel()
        self._prefetcher = None
        self._position = position
        self._is_in_epoch = False

    def _next_batch(self, batcher: "Batcher", device: "torch.device") -> "Batch":
        batch_size = self._order.batch_size
        calls_at_once = self._pool.start(min(batch_size, _ROWS_PER_CALL), self._forwarder)
        if self._prefetcher is None:
            send = functools.partial(_Calls, self._pool, self._warn_once)
            self._prefetcher = Prefetcher(batcher, map(send, self._order.batches(self._position)))
        # With 7 actors of 2 calls and 4 calls to a batch, 4 batches are with the actors.
        with_actors = math.ceil(calls_at_once / math.ceil(batch_size / _ROWS_PER_CALL))
        batch, calls = self._prefetcher.next_batch(device, batch_size, with_actors)
        self._position = calls.indices.after
        return batch | {"epoch": self._position.epoch}

    def close(self) -> None:
        """End the actors without waiting for this object to go. A later pass starts new ones."""
        self._move_to(self._position)
        self._pool.close()
