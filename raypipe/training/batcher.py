"""Turns loaded clips into batches on the trainer's device, with a thread working ahead."""

import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from raypipe.arrays import map_arrays
from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec
from raypipe.decode.nvdec.streams import hand_over
from raypipe.errors import DecodeError, DroppedError, cuda_errors_as_gpu_errors
from raypipe.sample import ClipRequest, Row, Sample, view_key
from raypipe.training.batches import Batch, Slot, blank_candidates, collate
from raypipe.transforms.values import batch_to_model_input


class RowSource(NamedTuple):
    """How a batcher loads a clip out of turn."""

    row_count: int
    row: Callable[[int], Row]
    load: Callable[[list[ClipRequest]], list[Any]]
    """Gives each request's outcome, as a `Slot` holds it."""
    raises: bool = False
    """Whether a failed clip raises its `DecodeError` instead of being flagged."""


class Collated(NamedTuple):
    """A batch that waits for the trainer."""

    batch: Batch
    raw_shapes: dict[str, list[Sequence[int] | None]]
    """For each view that still lacks `normalize` and `layout`, the shapes of the clips' videos."""
    ready: "torch.cuda.Event | None" = None
    """If the tensors were made on another CUDA stream, this fires when they are complete."""


class Batcher:
    """Collates samples that were finished in other processes, and have raw frames.

    `start` does the work that needs no trainer, and `take` does the rest on the trainer's thread.
    """

    def __init__(self, spec: ClipSpec, source: RowSource, threads: int = 1) -> None:
        self._spec, self._source = spec, source
        self._threads = ThreadPoolExecutor(threads, "raypipe-collate")

    def max_started(self, batch_size: int) -> int | None:
        """Return how many batches may be started and not yet taken, if there is a limit."""
        return None

    def start(self, slots: Callable[[], list[Slot]], device: torch.device) -> Future[Any]:
        """Begin on a batch for `device`. `slots` is called on another thread, and may wait."""
        return self._threads.submit(lambda: self._prepare(slots(), device))

    @cuda_errors_as_gpu_errors()
    def take(self, started: Future[Any], device: torch.device) -> Batch:
        """Wait for a batch, and return it ready for the calling thread's current CUDA stream."""
        collated = self._complete(started.result(), device)

        def deliver(tensor: torch.Tensor) -> torch.Tensor:
            # A download that does not block would return before its values had arrived.
            return hand_over(tensor, collated.ready).to(device, non_blocking=device.type == "cuda")

        return self._to_model_input(collated._replace(batch=map_arrays(deliver, collated.batch)))

    def _prepare(self, slots: list[Slot], device: torch.device) -> Any:
        """Do the first part of a batch's work, on one of this batcher's threads."""
        collated = self._collate(slots, device)
        if device.type == "cpu":  # Normalising takes a while there, so the trainer is spared it.
            return Collated(self._to_model_input(collated), {})
        return collated

    def _complete(self, prepared: Any, device: torch.device) -> Collated:
        """Do what `_prepare` has left for the trainer's thread."""
        assert isinstance(prepared, Collated)
        return prepared

    def _collate(
        self, slots: list[Slot], device: torch.device, left_out: Collection[str] = ()
    ) -> Collated:
        """Flag the failures, and join all the keys but those that are `left_out`."""
        for error in (slot.outcome for slot in slots if self._source.raises):
            if isinstance(error, DecodeError) and not isinstance(error, DroppedError):
                raise error
        samples = [slot.flagged(lambda: self._blank) for slot in slots]
        raw_shapes = {
            name: [each[view_key("video", name)].shape if each["ok"] else None for each in samples]
            for name in (self._spec.all_views if self._spec.transform is None else ())
        }
        kept = [{key: each[key] for key in each if key not in left_out} for each in samples]
        return Collated(collate(kept, pin_memory=device.type == "cuda"), raw_shapes)

    def _to_model_input(self, collated: Collated) -> Batch:
        batch = dict(collated.batch)
        for name, shapes in collated.raw_shapes.items():
            view, key = self._spec.all_views[name], view_key("video", name)
            batch[key] = batch_to_model_input(view.augment, batch[key], shapes, view.clips > 1)
        return batch

    @functools.cached_property
    def _blank(self) -> Sample:
        rows = map(self._source.row, blank_candidates(self._source.row_count))
        loader = ClipLoader(self._spec, "cpu", arrays="numpy", raw_frames=True)
        return loader.blank(self._source.row(0), map(self._load_sample, rows))

    def _load_sample(self, row: Row) -> Sample | DecodeError:
        outcome: Sample | DecodeError = self._source.load([ClipRequest(row)])[0]
        return outcome
