"""Which array type the readers return."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raypipe.compat.decord.ndarray import NDArray
from raypipe.errors import ConfigError

_state = {"bridge": "native"}


def set_bridge(new_bridge: str) -> None:
    """For the whole process."""
    if new_bridge not in ("native", "torch"):
        raise ConfigError(f"the bridge should be 'native' or 'torch', not {new_bridge!r}")
    _state["bridge"] = new_bridge


def reset_bridge() -> None:
    set_bridge("native")


@contextmanager
def use_torch() -> Iterator[None]:
    before = _state["bridge"]
    set_bridge("torch")
    try:
        yield
    finally:
        set_bridge(before)


def bridge_out(tensor: torch.Tensor) -> Any:
    return tensor if _state["bridge"] == "torch" else NDArray(tensor)
