"""decord's contexts and its array type."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Context:
    """Where a reader decodes. `cpu` and `gpu` make one.

    Attributes:
        kind: "cpu" or "gpu".
        device_id: The device's number.

    Example:
        ```python
        from raypipe.compat import decord

        assert (decord.gpu(1).kind, decord.gpu(1).device_id) == ("gpu", 1)
        ```
    """

    kind: str
    device_id: int

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


def cpu(dev_id: int = 0) -> Context:
    """Return the context that decodes on the CPU.

    Args:
        dev_id: Accepted as in decord. It has no effect.

    Returns:
        A `Context`, to give a reader as `ctx`.

    Example:
        ```python
        from raypipe.compat import decord

        reader = decord.VideoReader("match.mp4", ctx=decord.cpu(0))
        ```
    """
    return Context("cpu", dev_id)


def gpu(dev_id: int = 0) -> Context:
    """Return the context that decodes on a GPU's NVDEC, and leaves the frames on that GPU.

    A reader raises `GpuError` if it is given this context on a machine without NVDEC.

    Args:
        dev_id: The GPU's number, as torch counts them.

    Returns:
        A `Context`, to give a reader as `ctx`.

    Example:
        ```python
        import torch
        from raypipe.compat import decord

        context = decord.gpu(0) if torch.cuda.is_available() else decord.cpu(0)
        reader = decord.VideoReader("match.mp4", ctx=context)
        ```
    """
    return Context("gpu", dev_id)


class NDArray:
    """The array that the readers return, unless the bridge is "torch".

    Args:
        tensor: The torch tensor to wrap. It is not copied.

    Attributes:
        shape: The shape, as a tuple.
        dtype: The dtype's name: "uint8" for frames, and "float32" for audio.
        ctx: The `Context` of the device that holds the data.
        context: The same as `ctx`.

    Example:
        ```python
        from raypipe.compat import decord

        frame = decord.VideoReader("match.mp4")[0]
        assert frame.asnumpy().shape == frame.shape
        ```
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self.ctx = self.context = gpu(tensor.device.index) if tensor.is_cuda else cpu()

    def asnumpy(self) -> np.ndarray[Any, Any]:
        """Return a copy on the CPU, as a numpy array of the same shape and dtype."""
        return self._tensor.to("cpu", copy=True).numpy()

    def to_dlpack(self) -> Any:
        """Return a DLPack capsule, through which another library can share the data."""
        return self._tensor.__dlpack__()

    def __repr__(self) -> str:
        return f"<decord.NDArray shape={self.shape}, {self.ctx}>\n{self.asnumpy()!r}"
