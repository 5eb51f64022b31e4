"""Arrays that are numpy's until something needs torch.

Importing torch costs a process seconds and hundreds of megabytes, and a job on the CPU can
often do without it. Only NVDEC's frames start out as tensors.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "NDArray[Any] | torch.Tensor"


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def as_tensor(array: Array) -> "torch.Tensor":
    """Return a tensor that shares the array's memory."""
    import torch

    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def as_numpy(array: Array) -> NDArray[Any]:
    """Return a numpy array. It shares the memory of a tensor that is on the CPU."""
    if isinstance(array, np.ndarray):
        return array
    lacks_numpy_type = str(array.dtype) == "torch.bfloat16"
    return (array.float() if lacks_numpy_type else array).detach().cpu().numpy()


def as_lists(cell: Any) -> Any:
    """Return a manifest's cell with lists for its arrays, and any other cell as it is.

    pandas reads Parquet's lists as arrays, and nested lists as arrays of arrays.
    """
    if is_array(cell) and cell.dtype != object:
        return cell.tolist()
    first = cell
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return list(map(as_lists, cell)) if is_array(first) and np.ndim(first) else cell


def map_arrays(function: Callable[[Any], Any], sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return a sample or a batch with `function` applied to each of its arrays."""
    mapped = dict(sample)
    for name in filter(lambda name: is_array(sample[name]), sample):
        try:
            mapped[name] = function(sample[name])
        except (TypeError, RuntimeError) as error:  # as for a transform's sparse tensor
            error.add_note(f"in the field {name!r}")
            raise
    return mapped


def stack(arrays: Sequence[Array]) -> Array:
    """Stack arrays along a new first axis. A single array is not copied."""
    if len(arrays) == 1:
        return arrays[0][None]
    if isinstance(arrays[0], np.ndarray):
        return np.stack(arrays)
    import torch

    return torch.stack([as_tensor(each) for each in arrays])
