"""Seeds the global random generators, from which a user's transforms draw."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_lock = threading.RLock()


@contextmanager
def seeded_globals(generator: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seed torch, numpy and `random` within the block, and put their states back after it."""
    seed = int(generator.integers(1 << 32))
    gpus = [device] if device.type == "cuda" else []
    with _lock, torch.random.fork_rng(gpus), torch.no_grad():
        states = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
