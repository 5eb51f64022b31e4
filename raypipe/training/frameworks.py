"""What the training frameworks and torch are doing with a loader, read from the call stack.

Those frameworks tell a dataset or a batch sampler neither the epoch at which they resume, nor that
they will shard its batches. They are not imported here.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import RandomSampler, Sampler

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def _frames() -> Iterator[tuple[str, FrameType]]:
    """Yield the callers outside raypipe, nearest first, each with the name of its package."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "raypipe":
            yield package, frame
        frame = frame.f_back


def _objects_at_work(*packages: str) -> Iterator[Any]:
    """Yield the objects of these packages whose methods have led to this call."""
    for package, frame in _frames():
        if package in packages and (found := frame.f_locals.get("self")) is not None:
            yield found


def is_start_of_a_pass() -> bool:
    """Whether one of torch's samplers is asking for the dataset's length, to draw a pass."""
    return any(
        frame.f_code.co_name == "__iter__" and isinstance(frame.f_locals.get("self"), Sampler)
        for package, frame in _frames()
        if package in ("torch", "torchdata")
    )


def trainers_epoch() -> int | None:
    """Return the epoch of the Lightning loop or the accelerate loader that is at work, if any."""
    for each in _objects_at_work("accelerate", *_LIGHTNING):
        known = getattr(each, "__dict__", {})
        if "iteration" in known:
            return int(known["iteration"])
        if "trainer" in known:
            return _epoch_of_lightning(known["trainer"].fit_loop)
    return None


def _epoch_of_lightning(fit_loop: Any) -> int:
    """On resuming, Lightning begins a pass before its counters have left the saved epoch."""
    epochs = fit_loop.epoch_progress.current
    is_at_the_end = fit_loop.restarting and fit_loop.epoch_loop.batch_progress.is_last_batch
    return int(epochs.started if is_at_the_end else epochs.processed)


def is_under_lightning() -> bool:
    return any(package in _LIGHTNING for package, _ in _frames())


def is_under_transformers() -> bool:
    return any(package == "transformers" for package, _ in _frames())


def is_called_by_torchdata() -> bool:
    return next(_frames())[0] == "torchdata"


def is_called_by_lightning() -> bool:
    return next(_frames())[0] in _LIGHTNING


def is_forwarded_by_a_wrapper() -> bool:
    """Whether an attribute is being fetched by another object's `__getattr__`."""
    _, frame = next(_frames())
    return frame.f_code.co_name == "__getattr__"


def is_pulled_by_a_plain_loader() -> bool:
    """Whether a DataLoader that keeps no state is taking batches from a sampler."""
    for each in _objects_at_work("torch", "torchdata"):
        if hasattr(each, "_sampler_iter"):
            return not hasattr(each, "state_dict")
    return False


def has_persistent_workers() -> bool:
    """Whether the DataLoader that is at work, or has forked this process, keeps its workers."""
    iterators = _objects_at_work("torch", "torchdata")
    return any(getattr(each, "_persistent_workers", False) for each in iterators)


def notes_on_this_fetch() -> dict[str, Any] | None:
    """Return a dict that lasts while a DataLoader fetches one item of a wrapper, or else one batch.

    It is None if no DataLoader is fetching.
    """
    wrapper = None
    for package, frame in _frames():
        if frame.f_code.co_name == "__getitem__":
            wrapper = frame
        if package == "torch" and frame.f_code.co_name == "fetch":
            # A frame keeps extra names among its locals, and they end with it.
            notes: dict[str, Any] = (wrapper or frame).f_locals.setdefault("_raypipe_notes", {})
            return notes
    return None


def who_sets_the_epoch() -> str:
    """Say where a call of `set_epoch` comes from.

    Returns:
        "user"; "loader" for a call of `set_epoch` on accelerate's loader; or "accelerate" or
        "lightning" for the call that each makes by itself before a pass.
    """
    callers = _frames()
    package, _ = next(callers)
    if package in _LIGHTNING:
        return "lightning"
    if package == "accelerate":
        return "accelerate" if next(callers)[0] == "accelerate" else "loader"
    return "user"


def preparing_accelerator() -> Any:
    """Return the Accelerator that is preparing a loader for the user's own loop, or None."""
    if is_under_transformers():
        return None
    for package, frame in _frames():
        if (
            package == "accelerate"
            and frame.f_code.co_qualname == "Accelerator.prepare_data_loader"
        ):
            return frame.f_locals["self"]
    return None


def accelerates_loader() -> Any:
    """Return the loader from `accelerator.prepare` that is at work, or None."""
    for each in _objects_at_work("accelerate"):
        if "iteration" in getattr(each, "__dict__", {}):
            return each
    return None


def own_batch_sampler(loader: Any) -> Any:
    """Return the batch sampler inside those that accelerate adds to shard and to skip batches."""
    found = loader.batch_sampler
    while hasattr(found, "batch_sampler"):
        found = found.batch_sampler
    return found


def skipped_batches(loader: Any) -> int:
    """Return how many batches accelerate's `skip_first_batches` has made a loader leave out."""
    return int(getattr(loader.batch_sampler, "skip_batches", 0))


def dataset_that_the_trainer_shuffles() -> Any:
    """Return the Hugging Face Trainer's training set if it is drawing from that evenly, or None."""
    is_training = any(
        package == "transformers" and frame.f_code.co_name == "get_batch_samples"
        for package, frame in _frames()
    )
    loader = accelerates_loader() if is_training else None
    if loader is None:
        return None
    sampler = getattr(own_batch_sampler(loader), "sampler", None)
    return loader.dataset if isinstance(sampler, RandomSampler) else None


class Sharding(NamedTuple):
    """How accelerate deals out a batch sampler's batches."""

    processes: int
    splits_batches: bool
    """Whether it cuts each batch into parts, instead of giving each process whole batches."""

    @property
    def batches_per_step(self) -> int:
        """How many of the batch sampler's batches all processes together take at a time."""
        return 1 if self.splits_batches else self.processes


def sharding_of(loader: Any) -> Sharding | None:
    """Return how a loader from `accelerator.prepare` shards its batch sampler, if it does."""
    found = loader.batch_sampler
    while hasattr(found, "batch_sampler"):
        if hasattr(found, "split_batches"):
            return Sharding(found.num_processes, found.split_batches)
        found = found.batch_sampler
    return None


def sharding_by_accelerate() -> Sharding | None:
    for each in _objects_at_work("accelerate"):
        known = getattr(each, "__dict__", {})
        if "split_batches" in known and "num_processes" in known:  # a `BatchSamplerShard`
            return Sharding(known["num_processes"], known["split_batches"])
        if "split_batches" in known and "state" in known:  # a `DataLoaderDispatcher`
            return Sharding(known["state"].num_processes, known["split_batches"])
    return None
