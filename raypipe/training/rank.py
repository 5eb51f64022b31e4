"""What a training loop holds: one rank's batches, epoch after epoch."""

import functools
import logging
import pickle
import time
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from raypipe.config import Job
from raypipe.distributed.streaming.pool import RankCrew, Staffing
from raypipe.errors import ConfigError, DecodeError, FailureBudgetError
from raypipe.sample import Manifest, Sample
from raypipe.training.order import PADDING, Order, Position, Ticket
from raypipe.worker.child import Request
from raypipe.worker.shared_disk import LocalVideos

if TYPE_CHECKING:
    import torch

    from raypipe.training.batches import Batch

logger = logging.getLogger("raypipe")
_ROWS_PER_CALL = 8  # a batch is spread over the actors, so that it comes soon
_MIN_CLIPS_FOR_BUDGET = 200
_MAX_WARNINGS = 10


class Feed(NamedTuple):
    job: Job
    packed_manifest: list[Any]
    """A reference, in a list so that Ray passes it on unopened."""
    identity: str
    """What decides the order."""
    staffing: Staffing
    videos: LocalVideos | None


class _Planned(NamedTuple):
    ticket: Ticket
    calls: list[Future[list[Any]]]
    batch: "Future[Batch]"


class RankBatches:
    """Each pass over it is one epoch. The next is being decoded by the time this one ends."""

    def __init__(self, feed: Feed, order: Order, local_rank: int, local_ranks: int) -> None:
        self._feed, self._order, self._place = feed, order, (local_rank, local_ranks)
        self._position, self._is_in_epoch = Position(0, 0), False
        self._crew: RankCrew | None = None
        self._tickets: Iterator[Ticket] | None = None
        self._planned: deque[_Planned] = deque()
        self._seen = self._failed = 0
        self.wait_seconds = 0.0
        """How long the loop has waited for batches in this epoch, or the latest one."""
        self._epoch_seconds = 0.0

    def __len__(self) -> int:
        """The batches of a whole epoch, the same on every rank."""
        return len(self._order.starts())

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next."""
        return self._position.epoch

    @property
    def wait_share(self) -> float:
        """`wait_seconds` as a share of that epoch's time. Near 0, loading is not the bottleneck."""
        return self.wait_seconds / self._epoch_seconds if self._epoch_seconds else 0.0

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch, as JSON values. It is the same on every rank."""
        return {"version": 1, "stream": self._feed.identity, **self._position._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass begins there. The ranks and the batch size may have changed."""
        if state["stream"] != self._feed.identity:
            streams = f"saved from {state['stream']!r}, and this is {self._feed.identity!r}"
            raise ConfigError(f"the state is another manifest's, seed's or order's: {streams}")
        self._move_to(Position(state["epoch"], state["clips"]))

    def set_epoch(self, epoch: int) -> None:
        """The next pass is this epoch. If that is the one it would be anyway, nothing changes."""
        if epoch != self.epoch or self._is_in_epoch:
            self._move_to(Position(epoch, 0))

    def __iter__(self) -> Iterator["Batch"]:
        return self.iter_torch_batches(device="cpu")

    def iter_torch_batches(
        self, *, batch_size: int | None = None, device: "str | torch.device" = "auto"
    ) -> Iterator["Batch"]:
        """The rest of the epoch. After a pass that was left early, the whole of the next.

        "auto" is the worker's device in Ray Train, and otherwise the CPU.
        """
        import torch

        if self._is_in_epoch:
            self._move_to(Position(self.epoch + 1, 0))
        if batch_size not in (None, self._order.batch_size):
            self._order = replace(self._order, batch_size=batch_size)
            self._move_to(self._position)
        if not len(self):
            raise ConfigError(f"with drop_last, {self._order.rows} clips fill no step")
        target = _worker_device() if device == "auto" else torch.device(device)
        self._is_in_epoch, self.wait_seconds = True, 0.0
        began = time.perf_counter()
        for _ in self._order.starts(self._position.clips):
            asked = time.perf_counter()
            batch = self._next_batch(pinned=target.type == "cuda")
            self.wait_seconds += time.perf_counter() - asked
            self._epoch_seconds = time.perf_counter() - began
            yield {
                name: each.to(target, non_blocking=True) if torch.is_tensor(each) else each
                for name, each in batch.items()
            }
        self._epoch_seconds = time.perf_counter() - began
        self._position, self._is_in_epoch = Position(self.epoch + 1, 0), False

    def _move_to(self, position: Position) -> None:
        for planned in self._planned:
            planned.batch.cancel()
            for call in list(planned.calls):
                call.cancel()
        self._planned.clear()
        self._position, self._is_in_epoch, self._tickets = position, False, None

    @functools.cached_property
    def _manifest(self) -> Manifest:
        manifest: Manifest = pickle.loads(zlib.decompress(ray.get(self._feed.packed_manifest[0])))
        return manifest

    @functools.cached_property
    def _collator(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "raypipe-collate")

    def _start_crew(self) -> RankCrew:
        feed = self._feed
        return RankCrew(feed.job, feed.staffing, feed.videos, *self._place)

    def _next_batch(self, pinned: bool) -> "Batch":
        crew = self._crew = self._crew or self._start_crew()
        tickets = self._tickets = self._tickets or self._order.tickets(self._position)
        calls_per_batch = -(-self._order.batch_size // _ROWS_PER_CALL)
        # Enough to keep every actor busy and no more, which is what bounds the memory.
        while len(self._planned) < 2 + -(-crew.calls_at_once // calls_per_batch):
            ticket = next(tickets)
            rows = [self._manifest.row(row) for row in ticket.rows if row != PADDING]
            calls = [
                crew.submit(Request("sample", rows[at : at + _ROWS_PER_CALL], ticket.after.epoch))
                for at in range(0, len(rows), _ROWS_PER_CALL)
            ]
            batch = self._collator.submit(self._collate, ticket, calls, pinned)
            self._planned.append(_Planned(ticket, calls, batch))
        ready = self._planned[0].batch.result()
        self._position = self._planned.popleft().ticket.after
        self._keep_account(ready)
        return ready

    @functools.cached_property
    def _blank(self) -> Sample:
        assert self._crew
        (blank,) = self._crew.submit(Request("blank", [self._manifest.row(0)])).result()
        return blank if isinstance(blank, dict) else {}

    def _collate(self, ticket: Ticket, calls: list[Future[list[Any]]], pinned: bool) -> "Batch":
        import torch

        from raypipe.training.batches import collate, flagged

        outcomes = iter([outcome for call in list(calls) for outcome in call.result()])
        calls.clear()  # which frees their arrays in the object store
        samples = []
        for number in ticket.rows:
            if number == PADDING:
                sample = flagged(self._blank, number, {}, {}) | {"key": "", "path": "", "ok": False}
            elif isinstance(outcome := next(outcomes), DecodeError):
                sample = flagged(outcome, number, self._manifest.row(number), self._blank)
            else:
                sample = flagged(outcome, number, {}, {})
            samples.append(sample)
        batch = collate(samples) | {"epoch": ticket.after.epoch}
        return {
            name: each.pin_memory() if pinned and torch.is_tensor(each) else each
            for name, each in batch.items()
        }

    def _keep_account(self, batch: "Batch") -> None:
        self._seen += int((batch["row"] != PADDING).sum())
        for error in filter(None, batch["error"]):
            self._failed += 1
            if self._failed <= _MAX_WARNINGS:
                logger.warning("raypipe: a clip is flagged as not `ok`: %s", error)
        limit = self._feed.job.max_failed
        if self._seen >= _MIN_CLIPS_FOR_BUDGET and self._failed > limit * self._seen:
            cause = f"{self._failed:,} of {self._seen:,} clips failed"
            raise FailureBudgetError(f"{cause}, over max_failed, which is {100 * limit:g}%")

    def close(self) -> None:
        """End the actors now, instead of with this process. A later pass starts new ones."""
        self._move_to(self._position)
        if self._crew:
            self._crew.close()
            self._crew = None


def _worker_device() -> "torch.device":
    import torch

    if not (torch.cuda.is_available() and ray.get_gpu_ids()):
        return torch.device("cpu")
    from ray.train.torch import get_device

    return torch.device(get_device())
