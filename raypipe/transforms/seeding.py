"""The one source of randomness: a generator for each clip, epoch and purpose."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

_globals_lock = threading.RLock()


def generator_for(
    seed: int, epoch: int, key: str, purpose: str = "", view: str = ""
) -> np.random.Generator:
    """Return a generator that depends on these arguments alone, not on the worker or the order.

    Each purpose and each view has its own, so that turning one kind of draw on changes no other.
    """
    prefix = f"view {view}: " if view else ""
    text = f"{prefix}{purpose}{seed}/{epoch}/{key}"
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).digest()
    return np.random.default_rng(int.from_bytes(digest))


@contextmanager
def seeded_globals(generator: np.random.Generator, device: "torch.device") -> Iterator[None]:
    """Seed torch, numpy and `random` for a user's transform, and put their states back after it."""
    import torch  # A process that only samples frames never loads it.

    seed = int(generator.integers(1 << 32))
    gpus = [device] if device.type == "cuda" else []
    with _globals_lock, torch.random.fork_rng(gpus), torch.no_grad():
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
