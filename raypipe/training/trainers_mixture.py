"""A mixture's weights under the Hugging Face Trainer."""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from raypipe.errors import ConfigError
from raypipe.training import frameworks
from raypipe.training.order import EPOCHS_BETWEEN_REPEATS
from raypipe.training.weights import probabilities_by
from raypipe.transforms.seeding import generator_for


class _Pool(NamedTuple):
    """The rows that the Trainer's training set holds, and the running sum of their weights."""

    training_set: Any
    rows: NDArray[np.int64]
    sums: NDArray[np.float64]


class TrainersMixture:
    """Gives a mixture its weights under the Hugging Face Trainer, which takes no sampler.

    The Trainer asks for each index once an epoch. While it trains, an index stands for a row that
    is drawn by the weights. The methods take the mixture's `ClipDataset`.
    """

    def __init__(self) -> None:
        self._pool: _Pool | None = None
        self._training_set_when_copied = None

    def __getstate__(self) -> dict[str, Any]:
        # A forked worker still has the Trainer on its call stack, and a spawned one has not.
        shuffled = frameworks.dataset_that_the_trainer_shuffles()
        return vars(self) | {"_training_set_when_copied": shuffled}

    def pool(self, dataset: Any) -> _Pool | None:
        """Return what to draw from, or None unless the Trainer is shuffling the dataset.

        Raises:
            ConfigError: The Trainer has the dataset behind a wrapper other than a `Subset`.
        """
        training_set = self._training_set_when_copied
        if training_set is None:
            training_set = frameworks.dataset_that_the_trainer_shuffles()
        if training_set is None:
            return None
        if self._pool is None or self._pool.training_set is not training_set:
            rows = _rows_in(training_set, dataset)
            weights = probabilities_by(dataset.frozen_rows.to_manifest(), "weight")[rows]
            if not weights.any():
                raise ConfigError("weights: they are all 0")
            self._pool = _Pool(training_set, rows, weights.cumsum())
        return self._pool

    def redraw(self, dataset: Any, index: Any, epoch: int) -> tuple[Any, int]:
        """Return the row to load for an index, and an epoch that no other index gives that row."""
        pool = self.pool(dataset)
        if pool is None:
            return index, epoch
        number = operator.index(index) % len(dataset.frozen_rows)
        share = generator_for(dataset.spec.seed, epoch, str(number), "mixture").random()
        place = np.searchsorted(pool.sums, share * pool.sums[-1], side="right")
        return pool.rows.item(place), epoch + number * EPOCHS_BETWEEN_REPEATS


def _rows_in(outer: Any, dataset: Any) -> NDArray[np.int64]:
    """Return which rows of the dataset `outer` holds."""
    if outer is dataset:
        return np.arange(len(dataset.frozen_rows))
    if type(outer) is Subset:
        return _rows_in(outer.dataset, dataset).take(np.asarray(outer.indices))
    # A wrapper may look up more by its index, which would then belong to another row.
    raise ConfigError(
        f"the Trainer cannot draw by a mixture's weights behind a {type(outer).__name__}; give "
        "it one ClipDataset of raypipe.mix(...), with your own steps in the spec's `transform`"
    )
