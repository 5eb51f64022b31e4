"""`DecodingLoader`: a DataLoader whose workers only plan, while the training process decodes."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from raypipe.arrays import map_arrays
from raypipe.clips.loader import ClipLoader
from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import check_decoder_name
from raypipe.decode.forwarder import Forwarder
from raypipe.errors import ConfigError
from raypipe.sample import ClipRequest
from raypipe.training.batcher import RowSource
from raypipe.training.batches import Batch, Slot, collate
from raypipe.training.dataset import ClipDataset
from raypipe.training.decoding_batcher import DecodingBatcher
from raypipe.training.failures import FailureLog
from raypipe.training.order import PADDING, Draw, whole_number
from raypipe.training.trainer_gpu import TrainerOptions, current_device, find_trainer_gpu


class _EndOfPassError(Exception):
    """Carries a DataLoader's `StopIteration` through futures and context managers."""


def _next_slots(plans: Iterator[list[Slot]]) -> list[Slot]:
    if (slots := next(plans, None)) is None:
        raise _EndOfPassError
    return slots


class _Plans(Dataset[Slot]):
    """A `ClipDataset`'s clips, as far as a process without CUDA can take them."""

    def __init__(self, dataset: ClipDataset, forwarder: Forwarder) -> None:
        self._dataset, self._forwarder = dataset, forwarder
        self._loader = ClipLoader(dataset.spec, "cpu", arrays="numpy")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Sequence[int | Draw]) -> list[Slot]:
        draws, row_of = list(map(self._dataset.draw_for, indices)), self._dataset.row
        requests = [ClipRequest(row_of(row), epoch) for row, epoch in draws if row != PADDING]
        planned = zip(requests, self.plan(requests), strict=True)
        return [Slot() if row == PADDING else Slot(row, *next(planned)) for row, _ in draws]

    def plan(self, requests: list[ClipRequest]) -> list[Any]:
        return [outcome for _, outcome in self._loader.plan_each(requests, self._forwarder)]


class DecodingLoader:
    """Takes a DataLoader's place, and decodes on NVDEC in this process. See docs/training.md.

    The workers read the files and compute audio, and never use CUDA, so they may be forked. The
    batches are those that `collate` would give, with every tensor on `device`. With no NVDEC, this
    says so once, and the workers load the dataset as usual.

    Args:
        dataset: The clips. Its own `decoder` and `device` apply only where there is no NVDEC.
        batch_size: As a DataLoader takes it.
        device: The GPU to decode on. "auto" is the current one, or the CPU if torch has no CUDA.
        decoder: With "nvdec", no NVDEC raises `GpuError`.
        engines_per_gpu: The decoding threads. The default is the driver's count of engines.
        timeout_seconds: A decoder that makes no progress for this long raises `GpuError`.
        **options: For the DataLoader, such as `num_workers`, `shuffle` or `batch_sampler`.
    """

    def __init__(
        self,
        dataset: ClipDataset,
        batch_size: int = 1,
        *,
        device: str | torch.device = "auto",
        decoder: DecoderChoice = "auto",
        engines_per_gpu: int | None = None,
        timeout_seconds: float = 60,
        **options: Any,
    ) -> None:
        check_decoder_name(decoder)
        if not isinstance(dataset, ClipDataset):
            raise ConfigError(
                f"a DecodingLoader takes a ClipDataset, not a {type(dataset).__name__}"
            )
        if "collate_fn" in options:
            raise ConfigError("a DecodingLoader takes no collate_fn; use the spec's `transform`")
        if engines_per_gpu is not None:
            whole_number("engines_per_gpu", engines_per_gpu, at_least=1, at_most=64)
        if not timeout_seconds > 0:
            raise ConfigError(f"timeout_seconds should be above 0, not {timeout_seconds!r}")
        options["batch_size"] = whole_number("batch_size", batch_size, at_least=1)
        self.dataset = dataset
        self.device = torch.device(current_device() if device == "auto" else device)
        self._failures = FailureLog()
        self._reader = ThreadPoolExecutor(1)
        self._batcher: DecodingBatcher | None = None
        self.loader: DataLoader[Any]
        """The DataLoader within, for its `sampler` or `batch_sampler`."""
        settings = TrainerOptions(decoder, engines_per_gpu, timeout_seconds)
        if gpu := find_trainer_gpu(dataset.spec, settings, str(self.device), "workers"):
            plans = _Plans(dataset, gpu.forwarder)
            source = RowSource(len(dataset), dataset.row, plans.plan, dataset.raises)
            self._batcher = DecodingBatcher(dataset.spec, source, gpu)
            self.loader = DataLoader(plans, collate_fn=list, **options)
        else:
            self.loader = DataLoader(dataset, collate_fn=collate, **options)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        if self._batcher:
            return self._decoded_batches(self._batcher)
        is_upload = self.device.type == "cuda"
        return (
            map_arrays(lambda tensor: tensor.to(self.device, non_blocking=is_upload), batch)
            for batch in self.loader
        )

    def _decoded_batches(self, batcher: DecodingBatcher) -> Iterator[Batch]:
        # A pass that was left early may still be reading from workers that this one will use.
        self._reader.shutdown(cancel_futures=True)
        # Packets come through a pipe, which takes too long for the trainer's own thread.
        reader = self._reader = ThreadPoolExecutor(1, "raypipe-read")
        plans, started = iter(self.loader), deque[Future[Any]]()
        batch_size = sys.maxsize  # A batch sampler shows it only with its first batch.
        while True:
            while len(started) < batcher.max_started(batch_size):
                started.append(batcher.start(reader.submit(_next_slots, plans).result, self.device))
            try:
                batch = batcher.take(started.popleft(), self.device)
            except _EndOfPassError:
                return
            batch_size = len(batch["error"])
            for error in filter(None, batch["error"]):
                self._failures.add(error)
            yield batch
            del batch
