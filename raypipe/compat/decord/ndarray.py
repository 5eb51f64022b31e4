"""decord's contexts and its array type."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Context:
    kind: str
    device_id: int

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


def cpu(dev_id: int = 0) -> Context:
    return Context("cpu", dev_id)


def gpu(dev_id: int = 0) -> Context:
    return Context("gpu", dev_id)


class NDArray:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self.ctx = self.context = gpu(tensor.device.index) if tensor.is_cuda else cpu()

    def asnumpy(self) -> np.ndarray[Any, Any]:
        """A copy, on the host."""
        return self._tensor.to("cpu", copy=True).numpy()

    def to_dlpack(self) -> Any:
        return self._tensor.__dlpack__()

    def __repr__(self) -> str:
        return f"<decord.NDArray shape={self.shape}, {self.ctx}>\n{self.asnumpy()!r}"
