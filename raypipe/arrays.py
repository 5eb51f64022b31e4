"""Arrays that are numpy's until something needs torch.

Importing torch costs a process seconds and hundreds of megabytes, and a job on the CPU can
often do without it. Only NVDEC's pictures start out as tensors.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "NDArray[Any] | torch.Tensor"


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def as_tensor(array: Array) -> "torch.Tensor":
    """Shares its memory."""
    import torch

    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def as_numpy(array: Array) -> NDArray[Any]:
    """Shares its memory, if that is the host's."""
    if isinstance(array, np.ndarray):
        return array
    lacks_numpy_type = str(array.dtype) == "torch.bfloat16"
    return (array.float() if lacks_numpy_type else array).detach().cpu().numpy()


def with_numpy(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_numpy(each) if is_array(each) else each for name, each in sample.items()}


def stack(arrays: Sequence[Array]) -> Array:
    """A view, if there is only one."""
    if len(arrays) == 1:
        return arrays[0][None]
    if isinstance(arrays[0], np.ndarray):
        return np.stack(arrays)
    import torch

    return torch.stack([as_tensor(each) for each in arrays])
