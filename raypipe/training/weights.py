"""How likely each row is to be drawn."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raypipe.config.base import suggestion
from raypipe.errors import ConfigError, warn
from raypipe.manifest import Manifest
from raypipe.manifest.classes import names_in
from raypipe.manifest.keys import safe_key

UNUSED_WEIGHTS = (
    "the weights of this mixture are not used; to draw by them, give a ClipSampler or a stream "
    'weights="weight"'
)


def is_weighted_mixture(manifest: Manifest) -> bool:
    """Whether the rows come from `mix`, and some are to be drawn more often than others."""
    columns = manifest.columns
    if "dataset" not in columns or "weight" not in columns:
        return False
    # Any table may have such columns, but `mix` also puts the dataset's name in front of each key.
    named = zip(columns["key"], columns["dataset"], strict=True)
    if not any(key.startswith(safe_key(f"{name}_")) for key, name in named):
        return False
    # Weights that are meant to be equal differ in their last bits.
    weights = columns["weight"]
    rounded = {np.float32(each) if isinstance(each, float) else str(each) for each in weights}
    return len(rounded) > 1


def row_probabilities(manifest: Manifest, weights: str | None) -> NDArray[np.float64] | None:
    """Return probabilities that sum to 1, from a column's name or "balanced". None gives None."""
    if weights is None:
        if is_weighted_mixture(manifest):
            warn(UNUSED_WEIGHTS)
        return None
    return probabilities_by(manifest, weights)


def probabilities_by(manifest: Manifest, weights: str) -> NDArray[np.float64]:
    column = "label" if weights == "balanced" else weights
    if not isinstance(column, str):
        raise ConfigError(f"weights should be a column's name or 'balanced', not {weights!r:.100}")
    if column not in manifest.columns:
        hint = suggestion(column, [*manifest.columns, "balanced"])
        raise ConfigError(f"weights: the manifest has no column {column!r}; {hint}")
    keys, cells = manifest.columns["key"], manifest.columns[column]
    for key, cell in zip(keys, cells, strict=True):
        if cell is None:
            raise ConfigError(f"weights: row {key} has no {column}")
    values = np.array(
        _balanced(cells) if weights == "balanced" else list(map(_weight, keys, cells))
    )
    if not values.any():
        raise ConfigError("weights: they are all 0")
    values /= values.max()  # Their sum could overflow.
    probabilities: NDArray[np.float64] = values / values.sum()
    return probabilities


def _balanced(labels: list[Any]) -> list[float]:
    """Give each class the same total. A row with several labels has the sum of their weights."""
    lists = list(map(names_in, labels))
    counts = Counter(name for names in lists for name in names)
    return [math.fsum(1 / counts[name] for name in names) for names in lists]


def _weight(key: str, cell: Any) -> float:
    try:
        weight = float(cell)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ConfigError(f"weights: row {key} has {cell!r:.100}, which is not a number from 0 up")
    return weight
