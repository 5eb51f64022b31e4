"""The actors of `read_clips`. Each takes a block of rows, and gives one block of samples."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from raypipe.clips.blank import zeros_like
from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec
from raypipe.distributed.actor import WorkerConfig
from raypipe.distributed.batch.request_blocks import FLAG_COLUMNS, ROW_COLUMN
from raypipe.distributed.capacity import on_node, own_node_id
from raypipe.distributed.streaming.pool import ClipActor
from raypipe.errors import DecodeError, DroppedError, FailureBudgetError, JobError, WarnOnce
from raypipe.manifest import Manifest
from raypipe.manifest.arrow import ARROW_TYPES
from raypipe.sample import ClipRequest, Row, Sample, plain_row, rename_reserved

_MIN_CLIPS_FOR_BUDGET = 200


class SharedState:
    """An actor that holds what all of a pool's actors need to know together.

    Args:
        max_failed: The share of the clips that may fail.
        rows: The manifest's length, or 0 for a Dataset, whose length is not known.
    """

    def __init__(self, max_failed: float, rows: int) -> None:
        self._max_failed, self._rows = max_failed, rows
        self._seen = self._failed = 0
        self._failed_keys: set[str] = set()
        self._candidates: Manifest | None = None

    def count(self, seen: int, failed_keys: list[str]) -> str | None:
        """Add a task's clips. Return the complaint, if the failures are over their budget."""
        if self._rows:
            # A manifest's keys are unique, so a row that fails in every pass is counted once.
            self._failed_keys.update(failed_keys)
            self._seen, self._failed = self._rows, len(self._failed_keys)
        else:
            self._seen += seen
            self._failed += len(failed_keys)
        if self._failed <= self._max_failed * max(self._seen, _MIN_CLIPS_FOR_BUDGET):
            return None
        cause = f"{self._failed:,} of {self._seen:,} clips failed"
        return f"{cause}, over max_failed, which is {100 * self._max_failed:g}%"

    def offer_candidates(self, rows: Manifest) -> None:
        self._candidates = self._candidates or rows

    def candidates(self) -> list[Row]:
        """Return some rows, of which a good one can show what a sample looks like."""
        return self._candidates.rows() if self._candidates else []


def start_shared_state(max_failed: float, rows: int) -> Any:
    """Start it beside the driver, where no lost worker node can take it along."""
    options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
    options["scheduling_strategy"] = on_node(own_node_id())
    return ray.remote(SharedState).options(**options).remote(max_failed, rows)


class Options(NamedTuple):
    plain_spec: ClipSpec
    """The spec without the user's code, which only an actor's child loads."""
    errors: str
    epoch: int
    shared: Any


class ClipOperator:
    def __init__(self, config: WorkerConfig, options: Options) -> None:
        self._actor, self._options = ClipActor(config, None), options
        self._blank: Sample | None = None
        self._warn_once = WarnOnce()

    def __call__(self, block: pa.Table) -> pa.Table:
        rows = [pickle.loads(each) for each in block[ROW_COLUMN].to_pylist()]
        outcomes = self._load(rows)
        rows = list(map(plain_row, rows))
        self._check_failures(rows, outcomes)
        good = [at for at, each in enumerate(outcomes) if not isinstance(each, DecodeError)]
        kept = list(range(len(rows))) if self._options.errors == "flag" else good

        computed = {at: _computed(outcomes[at], rows[at]) for at in good}
        if good and (self._blank is None or len(good) < len(kept)):
            self._blank = zeros_like(computed[good[0]])
        blank = self._blank = self._blank or self._first_blank(rows[0])
        samples = [computed.get(at, blank) for at in kept]
        passed = block.drop_columns(ROW_COLUMN).take(pa.array(kept, pa.int64()))
        columns = dict(zip(passed.schema.names, passed.columns, strict=True))
        types = self._options.plain_spec.value_types
        for name in dict.fromkeys(name for sample in (*samples, blank) for name in sample):
            # A transform may change a column in some rows, and leave it in others.
            values = [
                each.get(name, rows[at].get(name)) for at, each in zip(kept, samples, strict=True)
            ]
            column = _to_column(
                name, values or [blank[name]], ARROW_TYPES.get(types.get(name, object))
            )
            columns[name] = column[: len(kept)]
        messages = ["" if at in computed else f"{outcomes[at].kind}: {outcomes[at]}" for at in kept]
        columns["ok"] = pa.array([at in computed for at in kept], pa.bool_())
        columns["error"] = pa.array(messages, pa.string())
        return pa.table(columns)

    def _load(self, rows: list[Row]) -> list[Any]:
        answers = self._actor.load([ClipRequest(row, self._options.epoch) for row in rows])
        if isinstance(answers, Exception):
            raise answers
        for answer in answers:
            self._warn_once(answer.warnings)
        return [answer.outcome for answer in answers]

    def _check_failures(self, rows: list[Row], outcomes: list[Any]) -> None:
        failed = [
            at
            for at, each in enumerate(outcomes)
            if isinstance(each, DecodeError) and not isinstance(each, DroppedError)
        ]
        failures, keys = [outcomes[at] for at in failed], [rows[at]["key"] for at in failed]
        if failures and self._options.errors == "raise":
            raise failures[0]
        verdict = self._options.shared.count.remote(len(outcomes), keys)
        if failures:
            self._warn_once({"failures": f"a clip has failed: {failures[0].kind}: {failures[0]}"})
            if complaint := ray.get(verdict):
                raise FailureBudgetError(f"{complaint}; one was {failures[0]}")

    def _first_blank(self, example: Row) -> Sample:
        """Find a sample's keys and shapes, before this actor has had a good one."""
        for row in ray.get(self._options.shared.candidates.remote()):
            if not isinstance(outcome := self._load([row])[0], DecodeError):
                return zeros_like(_computed(outcome, plain_row(row)))
        blank = ClipLoader(self._options.plain_spec, "cpu", arrays="numpy").blank(example)
        return {name: value for name, value in blank.items() if name not in example}


def _computed(sample: Sample, row: Row) -> Sample:
    """Return what a sample has beside its row, or what a transform has changed of that."""
    changed = {
        name: value
        for name, value in sample.items()
        if name not in ("key", "path") and not (name in row and _is_same(value, row[name]))
    }
    return rename_reserved(changed, FLAG_COLUMNS)


def _is_same(value: Any, given: Any) -> bool:
    if isinstance(value, np.ndarray) or isinstance(given, np.ndarray):
        return np.array_equal(value, given)
    # Comparing the texts also works for NaN, and tells 1 from True.
    return repr(value) == repr(given)


def _to_column(name: str, values: list[Any], kind: pa.DataType | None) -> pa.Array:
    arrays = [each for each in values if isinstance(each, np.ndarray) and each.ndim]
    try:
        if not arrays:
            return pa.array([e[()] if isinstance(e, np.ndarray) else e for e in values], kind)
        if len({each.shape for each in arrays}) > 1:
            return ArrowVariableShapedTensorArray.from_numpy(values)
        return ArrowTensorArray.from_numpy(values)
    except (pa.ArrowException, ValueError, TypeError) as error:
        remedy = "give arrays, numbers, text or lists, of one type in all samples"
        raise JobError(f"the field {name!r} cannot be a column: {error}; {remedy}") from None
