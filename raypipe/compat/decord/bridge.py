"""Which array type the readers return."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raypipe.compat.decord.ndarray import NDArray
from raypipe.errors import ConfigError

_state = {"bridge": "native"}


def set_bridge(new_bridge: str) -> None:
    """Choose the array type that all readers return. Unlike in decord, this holds for all threads.

    Args:
        new_bridge: "native" for `NDArray`, which is the default, or "torch" for tensors.

    Raises:
        ConfigError: The bridge is another one, such as decord's "mxnet" or "tensorflow".

    Example:
        ```python
        from raypipe.compat import decord

        decord.bridge.set_bridge("torch")
        frame = decord.VideoReader("match.mp4")[0].permute(2, 0, 1)
        decord.bridge.reset_bridge()
        ```
    """
    if new_bridge not in ("native", "torch"):
        raise ConfigError(f"the bridge should be 'native' or 'torch', not {new_bridge!r}")
    _state["bridge"] = new_bridge


def reset_bridge() -> None:
    """Make the readers return `NDArray` again.

    Example:
        ```python
        from raypipe.compat import decord

        decord.bridge.reset_bridge()
        frame = decord.VideoReader("match.mp4")[0].asnumpy()
        ```
    """
    set_bridge("native")


@contextmanager
def use_torch() -> Iterator[None]:
    """Make the readers return torch tensors for the length of a `with` block, in all threads.

    Example:
        ```python
        from raypipe.compat import decord

        with decord.bridge.use_torch():
            frame = decord.VideoReader("match.mp4")[0].permute(2, 0, 1)
        ```
    """
    before = _state["bridge"]
    set_bridge("torch")
    try:
        yield
    finally:
        set_bridge(before)


def bridge_out(tensor: torch.Tensor) -> Any:
    """Return a tensor as the array type that the current bridge names."""
    return tensor if _state["bridge"] == "torch" else NDArray(tensor)
