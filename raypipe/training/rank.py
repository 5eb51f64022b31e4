"""What a training loop holds: one rank's batches, epoch after epoch."""

import functools
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from raypipe.arrays import map_arrays
from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec
from raypipe.errors import ConfigError, DecodeError, FailureBudgetError, WarnOnce
from raypipe.manifest import Manifest
from raypipe.sample import ClipRequest, Sample
from raypipe.training.failures import FailureLog
from raypipe.training.order import PADDING, BatchIndices, Order, Position, whole_number
from raypipe.worker.messages import Answer

if TYPE_CHECKING:
    import torch

    from raypipe.training.batches import Batch

_ROWS_PER_CALL = 8  # A batch is spread over the actors, so that it comes soon.
_MIN_CLIPS_FOR_BUDGET = 200


class StreamConfig(NamedTuple):
    spec: ClipSpec
    max_failed: float
    identity: str
    """Names all that decides the order, so that another stream's state is refused."""


class Pool(Protocol):
    """Where a rank's clips are loaded. `stream` gives each rank a `DecoderPool` of Ray actors."""

    @property
    def manifest(self) -> Manifest: ...
    def start(self, rows_per_call: int) -> int: ...
    def submit(self, requests: list[ClipRequest]) -> Future[list[Answer]]: ...
    def trainer_device(self) -> str: ...
    def close(self) -> None: ...


class _Prefetched(NamedTuple):
    indices: BatchIndices
    calls: list[Future[list[Answer]]]
    batch: "Future[Batch]"


class RankBatches:
    """One rank's batches. Each pass is one epoch, and the next is decoding by the time it ends."""

    def __init__(self, config: StreamConfig, order: Order, pool: Pool) -> None:
        self._config, self._order, self._pool = config, order, pool
        self._position, self._is_in_epoch = Position(0), False
        self._upcoming: Iterator[BatchIndices] | None = None
        self._prefetched: deque[_Prefetched] = deque()
        self._seen, self._failures, self._warn_once = 0, FailureLog(), WarnOnce()
        self.wait_seconds = 0.0
        """How long the loop has waited for batches in this epoch, or the latest one."""
        self._epoch_seconds = 0.0

    def __len__(self) -> int:
        """The batches of this whole epoch, the same on every rank."""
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
        """Begin the next pass at a saved position, even with other ranks or another batch size."""
        self._move_to(self._order.position_of(state, self._config.identity))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If it would be that one anyway, nothing changes."""
        if (epoch := whole_number("the epoch", epoch)) != self.epoch or self._is_in_epoch:
            self._move_to(Position(epoch))

    def __iter__(self) -> Iterator["Batch"]:
        return self.iter_torch_batches(device="cpu")

    def iter_torch_batches(
        self, *, batch_size: int | None = None, device: "str | torch.device" = "auto"
    ) -> Iterator["Batch"]:
        """Yield the rest of the epoch, or the whole next one after a pass that was left early.

        The tensors are on `device`. "auto" is the worker's device in Ray Train, or else the CPU.
        """
        import torch

        if self._is_in_epoch:
            self._move_to(Position(self.epoch + 1))
        if batch_size not in (None, self._order.batch_size):
            self._order = replace(self._order, batch_size=batch_size)
            self._move_to(self._position)
        if not len(self):
            raise ConfigError(f"with drop_last, {self._order.rows} clips fill no step")
        target = torch.device(self._pool.trainer_device() if device == "auto" else device)
        self._is_in_epoch, self.wait_seconds = True, 0.0
        began = time.perf_counter()
        for _ in range(self._order.count_steps(self._position)):
            asked = time.perf_counter()
            batch = self._next_batch(pinned=target.type == "cuda")
            self.wait_seconds += time.perf_counter() - asked
            self._epoch_seconds = time.perf_counter() - began
            yield map_arrays(lambda tensor: tensor.to(target, non_blocking=True), batch)
        self._epoch_seconds = time.perf_counter() - began
        self._position, self._is_in_epoch = Position(self.epoch + 1), False

    def _move_to(self, position: Position) -> None:
        for prefetched in self._prefetched:
            prefetched.batch.cancel()
            for call in list(prefetched.calls):
                call.cancel()
        self._prefetched.clear()
        self._position, self._is_in_epoch, self._upcoming = position, False, None

    @functools.cached_property
    def _collator(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "raypipe-collate")

    def _next_batch(self, pinned: bool) -> "Batch":
        batch_size = self._order.batch_size
        calls_at_once = self._pool.start(min(batch_size, _ROWS_PER_CALL))
        self._upcoming = self._upcoming or self._order.batches(self._position)
        # Enough is prefetched to keep every actor busy and no more, which bounds the memory.
        depth = 2 + math.ceil(calls_at_once / math.ceil(batch_size / _ROWS_PER_CALL))
        while len(self._prefetched) < depth:
            self._prefetch(next(self._upcoming), pinned)
        batch = self._prefetched[0].batch.result()
        self._position = self._prefetched.popleft().indices.after
        self._count_failures(batch)
        return batch

    def _prefetch(self, indices: BatchIndices, pinned: bool) -> None:
        row_of, draws = self._pool.manifest.row, indices.draws
        requests = [ClipRequest(row_of(row), epoch) for row, epoch in draws if row != PADDING]
        starts = range(0, len(requests), _ROWS_PER_CALL)
        calls = [self._pool.submit(requests[at : at + _ROWS_PER_CALL]) for at in starts]
        batch = self._collator.submit(self._collate, indices, calls, pinned)
        self._prefetched.append(_Prefetched(indices, calls, batch))

    @functools.cached_property
    def _blank(self) -> Sample:
        from raypipe.training.batches import blank_candidates

        manifest = self._pool.manifest
        requests = (ClipRequest(manifest.row(at)) for at in blank_candidates(len(manifest)))
        real = (self._pool.submit([request]).result()[0].outcome for request in requests)
        return ClipLoader(self._config.spec, "cpu", arrays="numpy").blank(manifest.row(0), real)

    def _collate(
        self, indices: BatchIndices, calls: list[Future[list[Answer]]], pinned: bool
    ) -> "Batch":
        from raypipe.training.batches import collate, flag_failed, flag_loaded, flag_padding

        answers = [answer for call in list(calls) for answer in call.result()]
        for answer in answers:
            self._warn_once(answer.warnings)
        outcomes = (answer.outcome for answer in answers)
        calls.clear()  # This frees their arrays in the object store.
        samples = []
        for number, _ in indices.draws:
            if number == PADDING:
                samples.append(flag_padding(self._blank))
            elif isinstance(outcome := next(outcomes), DecodeError):
                row = self._pool.manifest.row(number)
                samples.append(flag_failed(outcome, number, row, self._blank))
            else:
                samples.append(flag_loaded(outcome, number))
        batch = collate(samples) | {"epoch": indices.after.epoch}
        return map_arrays(lambda tensor: tensor.pin_memory(), batch) if pinned else batch

    def _count_failures(self, batch: "Batch") -> None:
        self._seen += int((batch["row"] != PADDING).sum())
        for error in filter(None, batch["error"]):
            self._failures.add(error)
        failed, limit = self._failures.count, self._config.max_failed
        if self._seen >= _MIN_CLIPS_FOR_BUDGET and failed > limit * self._seen:
            cause = f"{failed:,} of {self._seen:,} clips failed"
            raise FailureBudgetError(f"{cause}, over max_failed, which is {100 * limit:g}%")

    def close(self) -> None:
        """End the actors without waiting for this object to go. A later pass starts new ones."""
        self._move_to(self._position)
        self._pool.close()
