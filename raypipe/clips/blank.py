"""The sample of zeros that stands in for a failed clip. `ClipLoader.blank` finds its shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raypipe.arrays import is_array
from raypipe.sample import Sample


def zeros_like(sample: Sample) -> Sample:
    """Return a new sample with the same keys, shapes and types, and none of the values.

    Nothing in `sample` is written to, as a transform may have put its own tables there.
    """
    zeros = {name: _zero(value) for name, value in sample.items()}
    return zeros | dict.fromkeys(zeros.keys() & {"start", "end"}) | {"frames_counted": True}


def _zero(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if is_array(value):
        return value.new_zeros(value.shape)
    if isinstance(value, Mapping):
        return {name: _zero(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_zero(each) for each in value if not isinstance(each, str))
    return type(value)() if isinstance(value, (int, float, str, bytes, np.generic)) else None
