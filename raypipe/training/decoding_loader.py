"""`DecodingLoader`: a DataLoader whose workers only plan, while the training process decodes."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

from raypipe.arrays import map_arrays
from raypipe.clips.loader import ClipLoader
from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import check_decoder_name
from raypipe.decode.forwarder import Forwarder
from raypipe.errors import ConfigError
from raypipe.failures import BatchEntry, RowSource, batch_entries
from raypipe.sample import PADDING, ClipRequest
from raypipe.training.batches import Batch, collate
from raypipe.training.dataset import ClipDataset
from raypipe.training.decoding_batcher import DecodingBatcher
from raypipe.training.order import Draw, whole_number
from raypipe.training.prefetcher import Prefetcher
from raypipe.training.trainer_gpu import TrainerOptions, current_device, find_trainer_gpu


class _EndOfPassError(Exception):
    """Carries a DataLoader's `StopIteration` through futures and context managers."""


def _next_entries(plans: Iterator[list[BatchEntry]]) -> list[BatchEntry]:
    entries = next(plans, None)
    if entries is None:
        raise _EndOfPassError
    return entries


class _Plans(Dataset[BatchEntry]):
    """A `ClipDataset`'s clips, as far as a process without CUDA can take them."""

    def __init__(self, dataset: ClipDataset, forwarder: Forwarder) -> None:
        self._dataset = dataset
        self._forwarder = forwarder
        self._loader = ClipLoader(dataset.spec, "cpu", arrays="numpy")
        self._loader.store_health = dataset.store_health
        self.generator: torch.Generator | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Sequence[int | Draw]) -> list[BatchEntry]:
        epoch = self._dataset.epoch_of_draws.of_batch(indices, self.generator)
        draws = [self._dataset.draw_for(index, epoch) for index in indices]
        requests = [self._dataset.request(row, epoch) for row, epoch in draws if row != PADDING]
        return batch_entries([draw.row for draw in draws], requests, self.plan(requests))

    def plan(self, requests: list[ClipRequest]) -> list[Any]:
        outcomes = []
        for _, outcome in self._loader.plan_each(requests, self._forwarder):
            if self._dataset.local_videos:
                self._dataset.local_videos.check_outcome(outcome)
            outcomes.append(outcome)
        return outcomes


class DecodingLoader:
    """A replacement for a DataLoader that decodes on NVDEC in the training process.

    The workers read the files and compute audio. They never use CUDA, so they may be forked. The
    batches are those that `collate` would give, with every tensor on `device`. By default `video`
    is uint8 (N, T, 3, H, W). With no NVDEC, this warns once, and the workers load the dataset as
    usual.

    Args:
        dataset: The clips. Its own `decoder` and `device` apply only where there is no NVDEC.
            Its `errors` and `max_failed` always apply.
        batch_size: The number of clips in a batch. Leave it out if you give a `batch_sampler`.
        device: The GPU to decode on. "auto" is the current one, or the CPU if torch has no CUDA.
        decoder: "auto" uses NVDEC where it works, "nvdec" requires it, and "cpu" never uses it.
        engines_per_gpu: How many NVDEC engines to feed, with two threads each. The default is all.
        timeout_seconds: How long NVDEC may go without progress.
        **options: Arguments for the DataLoader, such as `num_workers`, `shuffle` or
            `batch_sampler`, but not `collate_fn`.

    Attributes:
        dataset: The dataset that was given.
        device: The device of the batches.
        loader: The DataLoader within. Do not iterate over it yourself.

    Raises:
        ConfigError: An argument is invalid, or the dataset's class overrides `__getitem__`.
        GpuError: `decoder` is "nvdec" and there is no NVDEC. Iterating raises it too, if the GPU
            fails or a decoder hangs.

    Example:
        ```python
        from raypipe import ClipDataset, DecodingLoader

        loader = DecodingLoader(ClipDataset("videos"), 2, shuffle=True, num_workers=1)
        for batch in loader:
            video = batch["video"][batch["ok"]]
        ```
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
        for method in ("__getitem__", "__getitems__"):
            if getattr(type(dataset), method, None) is not getattr(ClipDataset, method, None):
                cause = f"a DecodingLoader would skip {type(dataset).__name__}.{method}"
                raise ConfigError(f"{cause}; move that code into the spec's `transform`")
        if "collate_fn" in options:
            raise ConfigError("a DecodingLoader takes no collate_fn; use the spec's `transform`")
        if engines_per_gpu is not None:
            whole_number("engines_per_gpu", engines_per_gpu, at_least=1, at_most=64)
        if not timeout_seconds > 0:
            raise ConfigError(f"timeout_seconds should be above 0, not {timeout_seconds!r}")
        options["batch_size"] = whole_number("batch_size", batch_size, at_least=1)
        self.dataset = dataset
        self.device = torch.device(current_device() if device == "auto" else device)
        # Packets come through a pipe, which takes too long for the trainer's own thread.
        self._reader = ThreadPoolExecutor(1, "raypipe-read")
        self._batcher: DecodingBatcher | None = None
        self.loader: DataLoader[Any]
        settings = TrainerOptions(decoder, engines_per_gpu, timeout_seconds)
        if gpu := find_trainer_gpu(dataset.spec, settings, str(self.device), "workers"):
            plans = _Plans(dataset, gpu.forwarder)
            source = RowSource(len(dataset), dataset.request, plans.plan)
            failures = None if dataset.raises else dataset.failure_counter
            self._batcher = DecodingBatcher(
                dataset.spec, source, failures, dataset.column_types, gpu
            )
            self.loader = DataLoader(plans, collate_fn=list, **options)
        else:
            self.loader = DataLoader(dataset, collate_fn=collate, **options)

    @property
    def sampler(self) -> Any:
        """The DataLoader's `sampler`, such as a `DistributedSampler` that needs `set_epoch`."""
        return self.loader.sampler

    @property
    def batch_sampler(self) -> Any:
        """The DataLoader's `batch_sampler`."""
        return self.loader.batch_sampler

    def __len__(self) -> int:
        """Return the number of batches in a pass."""
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        """Yield one pass of batches, each ready for the CUDA stream that is current by then."""
        if self._batcher:
            return self._decoded_batches(self._batcher)
        is_upload = self.device.type == "cuda"
        return (
            map_arrays(lambda tensor: tensor.to(self.device, non_blocking=is_upload), batch)
            for batch in self.loader
        )

    def _decoded_batches(self, batcher: DecodingBatcher) -> Iterator[Batch]:
        # A pass that was left early may still be reading from workers that this one will use.
        self._reader.submit(lambda: None).result()
        self.dataset.update_world_size()  # The process group may be newer than this loader.
        if not self.loader.num_workers and not self.dataset.epoch_of_draws.is_set:
            # Drawing from the global generator on another thread would race with the model's draws.
            seed = int(torch.randint(1 << 62, (), device="cpu"))
            cast(_Plans, self.loader.dataset).generator = torch.Generator().manual_seed(seed)
        plans = iter(self.loader)
        loadings = (self._reader.submit(_next_entries, plans) for _ in itertools.count())
        prefetcher = Prefetcher(batcher, loadings)
        batch_size = sys.maxsize  # A batch sampler shows it only with its first batch.
        while True:
            try:
                # The DataLoader keeps its own workers busy.
                batch = prefetcher.next_batch(self.device, batch_size, batches_loading=0)[0]
            except _EndOfPassError:
                return
            batch_size = len(batch["error"])
            yield batch
            del batch  # The trainer may have let go of it, and the next is about to be made.
