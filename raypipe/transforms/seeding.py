"""The one source of randomness: a generator for each clip, epoch and purpose."""

import hashlib

import numpy as np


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
