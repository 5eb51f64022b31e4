"""Keeps accelerate's count of a loader's epochs right when a run resumes.

accelerate leaves that count out of its checkpoints. It also resumes an epoch on a copy of the
loader, from `skip_first_batches`, so that the original does not count that epoch.
"""

from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from raypipe.training import frameworks

_FILE_NAME = "raypipe_epochs.bin"
_accelerators: WeakSet[Any] = WeakSet()
_restored_epochs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""By loader, the epoch that `load_state` has given it."""
_copies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""By loader, the copy that made the latest pass in its place."""


def follow_accelerator() -> None:
    """If an Accelerator is preparing a loader, have its checkpoints hold its loaders' epochs."""
    accelerator = frameworks.preparing_accelerator()
    if accelerator is None or accelerator in _accelerators:
        return
    _accelerators.add(accelerator)
    accelerator.register_save_state_pre_hook(partial(_save, accelerator))
    accelerator.register_load_state_pre_hook(partial(_load, accelerator))


class FollowsAccelerator:
    """A base for datasets, whose loaders then resume in the right epoch under accelerate."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this, and `accelerator.prepare` asks nothing else of a dataset.
        follow_accelerator()
        return type(self)


def _save(accelerator: Any, models: Any, weights: Any, folder: str) -> None:
    epochs = []
    for original in accelerator._dataloaders:
        loader = _copies.get(original, original)
        # accelerate counts an epoch only once the loop has asked for a batch beyond its last.
        is_in_a_pass = loader in accelerator.gradient_state.dataloader_references
        is_at_the_last_batch = is_in_a_pass and loader.end_of_dataloader
        epochs.append(int(loader.iteration) + is_at_the_last_batch)
    accelerator.save(epochs, Path(folder, _FILE_NAME))


def _load(accelerator: Any, models: Any, folder: str) -> None:
    path = Path(folder, _FILE_NAME)
    if not path.exists():
        return
    # accelerate too matches its loaders to a checkpoint by their order, whatever their number.
    for loader, epoch in zip(accelerator._dataloaders, torch.load(path), strict=False):
        loader.iteration = epoch
        _restored_epochs[loader] = epoch
        _copies.pop(loader, None)


def _original_of(loader: Any) -> Any:
    """Return the loader that a followed Accelerator prepared: this one, its original, or None."""
    batch_sampler = frameworks.own_batch_sampler(loader)
    for accelerator in _accelerators:
        for each in reversed(accelerator._dataloaders):
            if (
                each.dataset is loader.dataset
                and frameworks.own_batch_sampler(each) is batch_sampler
            ):
                return each
    return None


def note_start_of_a_pass() -> None:
    """If a copy is making this pass, move its original on to the next epoch."""
    loader = frameworks.accelerates_loader()
    original = None if loader is None else _original_of(loader)
    if original is None or _copies.get(original) is loader:
        return
    if loader is original:
        _copies.pop(original, None)
        return
    _copies[original] = loader
    # After a checkpoint at an epoch's last batch, a loop may skip that whole epoch. The restored
    # epoch is already the next one then.
    skipping = loader.batch_sampler
    skips_all = frameworks.skipped_batches(loader) >= getattr(skipping, "total_length", 1)
    if not (skips_all and _restored_epochs.get(original) == loader.iteration):
        original.iteration = loader.iteration + 1


def may_have_lost_count() -> bool:
    """Whether accelerate's loader is at work, and would count from 0 again after a restart."""
    loader = frameworks.accelerates_loader()
    if loader is None or frameworks.is_under_transformers():
        return False
    return _original_of(loader) is None


def resumes_an_unknown_epoch() -> bool:
    """Whether accelerate's loader begins in the middle of an epoch that no checkpoint has named."""
    loader = frameworks.accelerates_loader()
    if loader is None or loader.iteration or _original_of(loader) in list(_restored_epochs):
        return False
    return bool(frameworks.skipped_batches(loader) or getattr(loader, "next_iter_state", None))
