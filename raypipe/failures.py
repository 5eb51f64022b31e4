"""What becomes of a clip that fails, in every entry point: the budget, the flags and the blank.

docs/failures.md states these rules for users.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from raypipe.arrays import Array, as_numpy, is_array
from raypipe.errors import DecodeError, DroppedError, FailureBudgetError, warn
from raypipe.sample import PADDING, ClipRequest, Sample, plain_row, rename_reserved

FLAG_COLUMNS = ("ok", "error")
BATCH_COLUMNS = ("row", *FLAG_COLUMNS, "epoch", "audio_lengths")

_MIN_ROWS_FOR_BUDGET = 200
_FAILURES_BEFORE_SEARCH = 50
_SEARCHED_ROWS = 2000
_MAX_WARNINGS = 10
_UNSEEN, _LOADED, _FAILED = range(3)


def is_failure(outcome: object) -> TypeGuard[DecodeError]:
    """Whether a clip has failed. One that the user's transform has dropped has not."""
    return isinstance(outcome, DecodeError) and not isinstance(outcome, DroppedError)


def spread_rows(row_count: int, at_most: int = _SEARCHED_ROWS) -> Sequence[int]:
    """Return the numbers of rows from all through a manifest, beginning with its first."""
    if row_count <= at_most:
        return range(row_count)
    # The draw is random, as a fixed step could fall in with a period of the bad rows.
    return [0, *random.Random(0).sample(range(1, row_count), at_most - 1)]


class RowSource(NamedTuple):
    """How to load a manifest's rows out of turn."""

    row_count: int
    request: Callable[[int], ClipRequest]
    """Gives the request for the row with a number."""
    load: Callable[[list[ClipRequest]], list[Any]]
    """Gives each request's outcome, which for a clip that fails is its `DecodeError`."""

    def outcomes(self, numbers: Iterable[int] | None = None) -> Iterator[Any]:
        """Load rows one at a time, as they are asked for. By default they are `spread_rows`."""
        if numbers is None:
            numbers = spread_rows(self.row_count)
        for number in numbers:
            yield from self.load([self.request(number)])


# The budget


def is_over_budget(failed: int, rows: int, max_failed: float) -> bool:
    return failed / rows > max_failed


def check_budget(failed: int, rows: int, max_failed: float, example: str) -> None:
    """Raise `FailureBudgetError` if too many clips have failed in a loop that is under way.

    In a small dataset a few failures are already a large share, and they should not end a training
    run. So fewer than 200 rows count as 200. A job does without that allowance, as it finishes a
    small manifest before it reports.

    Args:
        failed: The distinct rows that have failed.
        rows: The rows that they are a share of.
        max_failed: The largest share that may fail.
        example: The `error` of one of them.
    """
    if is_over_budget(failed, max(rows, _MIN_ROWS_FOR_BUDGET), max_failed):
        raise _budget_error(f"{failed:,} of {rows:,} clips failed", max_failed, example)


def check_some_row_loads(failed: int, tried: int, max_failed: float, example: str) -> None:
    """Raise `FailureBudgetError` if every row that was tried has failed, however few they are."""
    if failed >= tried and max_failed < 1:
        raise _budget_error(f"all {failed:,} clips that were tried failed", max_failed, example)


def _budget_error(cause: str, max_failed: float, example: str) -> FailureBudgetError:
    limit = f"max_failed, which is {100 * max_failed:g}%"
    return FailureBudgetError(f"{cause}, over {limit}; one was {example}")


class FailureCounter:
    """Counts the distinct rows that fail in one rank of a training run, against its budget.

    Args:
        max_failed: The share of the rank's rows that may fail.
        row_states: Zeros as uint8 (rows,). If they are in shared memory, all the processes that
            have a copy of this counter count together.
        world_size: The number of ranks among which the rows are divided.
    """

    def __init__(self, max_failed: float, row_states: Array, world_size: int = 1) -> None:
        self._max_failed = max_failed
        self._row_states = row_states
        self.world_size = world_size
        self._warnings_left = _MAX_WARNINGS

    def add(self, number: int, error: str, rows: RowSource) -> None:
        """Count a sample by its flags `row` and `error`, or raise `FailureBudgetError`."""
        if number == PADDING:
            return
        # Each row has a byte of its own, so processes need no lock to write theirs.
        states = as_numpy(self._row_states)
        if not error or error.startswith("dropped:"):
            states[number] = _LOADED
            return
        states[number] = _FAILED
        if self._warnings_left:  # A training loop might never look at `ok`.
            self._warnings_left -= 1
            warn(f"a clip is flagged as not `ok`: {error}")
        if self._max_failed < 1:
            self._check(rows, error)

    def _check(self, rows: RowSource, example: str) -> None:
        states = as_numpy(self._row_states)
        failed = int(np.count_nonzero(states == _FAILED))
        seen = int(np.count_nonzero(states))
        share = math.ceil(len(states) / self.world_size)
        # With shuffling, a rank meets new rows in each epoch, and in the end nearly all the
        # dataset's failures. They are then a share of all that it has seen.
        own_rows = max(share, seen)
        check_budget(failed, own_rows, self._max_failed, example)

        is_suspect = failed >= _FAILURES_BEFORE_SEARCH or 2 * failed > share
        if failed == seen and is_suspect:
            self._search_for_good_row(rows, example)
        # Many ranks cut a large dataset into small shares, each of which has the allowance of a
        # small dataset. Too few rows cannot tell bad luck from a bad dataset, so more are tried.
        needs_allowance = is_over_budget(failed, own_rows, self._max_failed)
        could_break_budget = is_over_budget(len(states), _MIN_ROWS_FOR_BUDGET, self._max_failed)
        if self.world_size > 1 and needs_allowance and could_break_budget:
            self._count_more_rows(rows, example)

    def _count_more_rows(self, rows: RowSource, example: str) -> None:
        """Load rows from all over the dataset, until enough are known to apply the budget."""
        states = as_numpy(self._row_states)
        for number in spread_rows(len(states), _MIN_ROWS_FOR_BUDGET):
            if states[number] == _UNSEEN:  # The other workers may be doing this too.
                (outcome,) = rows.outcomes([number])
                states[number] = _FAILED if is_failure(outcome) else _LOADED
        failed = int(np.count_nonzero(states == _FAILED))
        check_budget(failed, int(np.count_nonzero(states)), self._max_failed, example)

    def _search_for_good_row(self, rows: RowSource, example: str) -> None:
        """Tell a dataset in which nothing loads from a rank that has begun in a gap.

        The failures that this meets are not counted, as they may be other ranks' rows.
        """
        states = as_numpy(self._row_states)
        untried = [number for number in spread_rows(len(states)) if states[number] != _FAILED]
        for number, outcome in zip(untried, rows.outcomes(untried), strict=True):
            if not is_failure(outcome):
                states[number] = _LOADED
                return
        # Another worker may have loaded a row meanwhile.
        failed = len(untried) + int(np.count_nonzero(states == _FAILED))
        loaded = int(np.count_nonzero(states == _LOADED))
        check_some_row_loads(failed, failed + loaded, self._max_failed, example)


# The flags


def error_flag(outcome: object) -> str:
    """Return a sample's `error`, which is empty if the clip has loaded."""
    if isinstance(outcome, DecodeError):
        return f"{outcome.kind}: {outcome}"
    return ""


class BatchEntry(NamedTuple):
    """One place in a batch, and what has been made of its row so far. The default is padding."""

    number: int = PADDING
    request: ClipRequest | None = None
    outcome: Any = None
    """A sample, a `Clip` that a trainer has yet to finish, or a `DecodeError`."""

    def flagged(self, blank: Callable[[], Sample]) -> Sample:
        """Return the sample with `row`, `ok` and `error`. `blank` is called only if it has none."""
        is_ok = False
        if self.request is None:
            sample = blank()
        elif isinstance(self.outcome, DecodeError):
            sample = _with_own_columns(blank(), self.request)
        else:
            sample = self.outcome
            is_ok = True
        flags = {"row": self.number, "ok": is_ok, "error": error_flag(self.outcome)}
        return rename_reserved(sample, BATCH_COLUMNS) | flags


def batch_entries(
    numbers: Iterable[int], requests: Iterable[ClipRequest], outcomes: Iterable[Any]
) -> list[BatchEntry]:
    """Pair a batch's row numbers with the requests and outcomes of those that are not `PADDING`."""
    loaded = zip(requests, outcomes, strict=True)
    entries = []
    for number in numbers:
        if number == PADDING:
            entries.append(BatchEntry())
        else:
            request, outcome = next(loaded)
            entries.append(BatchEntry(number, request, outcome))
    return entries


def _with_own_columns(blank: Sample, request: ClipRequest) -> Sample:
    """Return what stands in for a failed clip: its row's columns, and the blank's zeros."""
    sample = dict(blank)
    for name, value in plain_row(request.row).items():
        # Where a user's transform changes a column's type, the blank shows what it becomes.
        is_changed = blank.get(name) is not None and not isinstance(value, type(blank[name]))
        if name == "key" or not is_changed:
            sample[name] = value
    return sample


# The blank sample


def first_sample(outcomes: Iterable[Sample | DecodeError]) -> Sample | None:
    """Return the first clip that has loaded, which shows the keys and shapes of a blank."""
    for outcome in outcomes:
        if not isinstance(outcome, DecodeError):
            return outcome
    return None


def blank_like(sample: Sample) -> Sample:
    """Return a new sample with the same keys, shapes and types, and none of the values.

    Nothing in `sample` is written to, as a transform may have put its own tables there.
    """
    blank = {name: _zero(value) for name, value in sample.items()}
    for edge in blank.keys() & {"start", "end"}:
        blank[edge] = None
    blank["frames_counted"] = True
    return blank


def _zero(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if is_array(value):
        return value.new_zeros(value.shape)
    if isinstance(value, Mapping):
        return {name: _zero(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_zero(each) for each in value if not isinstance(each, str))
    if isinstance(value, int | float | str | bytes | np.generic):
        return type(value)()
    return None
