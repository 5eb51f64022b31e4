"""Turns loaded clips into batches on the trainer's device, with a thread working ahead."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from raypipe.arrays import map_arrays
from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec
from raypipe.decode.nvdec.streams import hand_over
from raypipe.errors import DecodeError, cuda_errors_as_gpu_errors
from raypipe.failures import BatchEntry, FailureCounter, RowSource, is_failure
from raypipe.manifest.column_types import ColumnTypes, TypedSample
from raypipe.sample import ClipRequest, Sample, view_key
from raypipe.training.batches import Batch, collate
from raypipe.transforms.values import batch_to_model_input


class Collated(NamedTuple):
    """A batch that waits for the trainer."""

    batch: Batch
    row_numbers: list[int]
    """The batch's `row`, which can be read here without waiting for a GPU."""
    raw_shapes: dict[str, list[Sequence[int] | None]]
    """For each view that still lacks `normalize` and `layout`, the shapes of the clips' videos."""
    ready: "torch.cuda.Event | None" = None
    """If the tensors were made on another CUDA stream, this fires when they are complete."""


class Batcher:
    """Collates samples that were finished in other processes, and have raw frames.

    `start` does the work that needs no trainer, and `take` does the rest on the trainer's thread.

    Args:
        spec: What a sample holds.
        source: Loads rows out of turn. Its outcomes are those that a `BatchEntry` holds.
        failures: Counts the clips that are flagged. With None, they raise their `DecodeError`.
        column_types: Those of the manifest.
        threads: How many batches are worked on at once.
    """

    def __init__(
        self,
        spec: ClipSpec,
        source: RowSource,
        failures: FailureCounter | None,
        column_types: ColumnTypes,
        threads: int = 1,
    ) -> None:
        self._spec = spec
        self._source = source
        self._failures = failures
        self._column_types = column_types
        self._threads = ThreadPoolExecutor(threads, "raypipe-collate")

    def max_started(self, batch_size: int) -> int | None:
        """Return how many batches may be started and not yet taken, if there is a limit."""
        return None

    def start(self, entries: Callable[[], list[BatchEntry]], device: torch.device) -> Future[Any]:
        """Begin on a batch for `device`. `entries` is called on another thread, and may wait."""
        return self._threads.submit(lambda: self._prepare(entries(), device))

    @cuda_errors_as_gpu_errors()
    def take(self, started: Future[Any], device: torch.device) -> Batch:
        """Wait for a batch, and return it ready for the calling thread's current CUDA stream."""
        collated = self._complete(started.result(), device)
        if self._failures is not None:
            for number, error in zip(collated.row_numbers, collated.batch["error"], strict=True):
                self._failures.add(number, error, self._source)

        def deliver(tensor: torch.Tensor) -> torch.Tensor:
            # A download that does not block would return before its values had arrived.
            return hand_over(tensor, collated.ready).to(device, non_blocking=device.type == "cuda")

        return self._to_model_input(collated._replace(batch=map_arrays(deliver, collated.batch)))

    def _prepare(self, entries: list[BatchEntry], device: torch.device) -> Any:
        """Do the first part of a batch's work, on one of this batcher's threads."""
        collated = self._collate(entries, device)
        if device.type == "cpu":  # Normalising takes a while there, so the trainer is spared it.
            return collated._replace(batch=self._to_model_input(collated), raw_shapes={})
        return collated

    def _complete(self, prepared: Any, device: torch.device) -> Collated:
        """Do what `_prepare` has left for the trainer's thread."""
        assert isinstance(prepared, Collated)
        return prepared

    def _collate(self, entries: list[BatchEntry], device: torch.device) -> Collated:
        """Flag the failures, and join the samples."""
        for entry in entries:
            if self._failures is None and is_failure(entry.outcome):
                raise entry.outcome
        samples = [entry.flagged(lambda: self._blank) for entry in entries]
        raw_shapes = {}
        if self._spec.transform is None:  # Otherwise the frames were finished for it to see.
            for name in self._spec.all_views:
                key = view_key("video", name)
                raw_shapes[name] = [each[key].shape if each["ok"] else None for each in samples]
        samples = [TypedSample.of(each, self._column_types) for each in samples]
        batch = collate(samples, pin_memory=device.type == "cuda")
        return Collated(batch, [entry.number for entry in entries], raw_shapes)

    def _to_model_input(self, collated: Collated) -> Batch:
        batch = dict(collated.batch)
        for name, shapes in collated.raw_shapes.items():
            view = self._spec.all_views[name]
            key = view_key("video", name)
            batch[key] = batch_to_model_input(view.augment, batch[key], shapes, view.clips > 1)
        return batch

    @functools.cached_property
    def _blank(self) -> Sample:
        loader = ClipLoader(self._spec, "cpu", arrays="numpy", raw_frames=True)
        samples = self._source._replace(load=self._load_samples).outcomes()
        return loader.blank(self._source.request(0).row, samples)

    def _load_samples(self, requests: list[ClipRequest]) -> list[Sample | DecodeError]:
        return self._source.load(requests)
