"""The actors of `read_clips`. Each takes a block of rows, and gives one block of samples."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from raypipe import failures
from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec
from raypipe.distributed.actor import ActorConfig, ClipActor
from raypipe.distributed.batch.request_blocks import ROW_COLUMN
from raypipe.distributed.batch.shared_state import FailureCount
from raypipe.errors import DecodeError, JobError, WarnOnce
from raypipe.manifest import Manifest
from raypipe.manifest.arrow import ARROW_TYPES
from raypipe.sample import ClipRequest, Row, Sample, plain_row, rename_reserved


class Options(NamedTuple):
    plain_spec: ClipSpec
    """The spec without the user's code, which only an actor's child loads."""
    errors: str
    max_failed: float
    epoch: int
    shared: Any
    """The handle of the `SharedState`."""


class ClipOperator:
    def __init__(self, config: ActorConfig, options: Options) -> None:
        self._actor = ClipActor(config, None)
        self._options = options
        self._blank: Sample | None = None
        self._warn_once = WarnOnce()

    def __call__(self, block: pa.Table) -> pa.Table:
        rows = [pickle.loads(each) for each in block[ROW_COLUMN].to_pylist()]
        outcomes = self._load([ClipRequest(row, self._options.epoch) for row in rows])
        rows = list(map(plain_row, rows))
        self._count_failures(rows, outcomes)

        computed = {}
        for at, outcome in enumerate(outcomes):
            if not isinstance(outcome, DecodeError):
                computed[at] = _computed(outcome, rows[at])
        kept = list(computed)
        if self._options.errors == "flag":
            kept = list(range(len(rows)))
        blank = self._blank_for(list(computed.values()), len(kept) > len(computed), rows[0])
        samples = [computed.get(at, blank) for at in kept]

        passed_on = block.drop_columns(ROW_COLUMN).take(pa.array(kept, pa.int64()))
        columns = dict(zip(passed_on.schema.names, passed_on.columns, strict=True))
        columns |= self._to_columns(samples, [rows[at] for at in kept], blank)
        columns["ok"] = pa.array([at in computed for at in kept], pa.bool_())
        columns["error"] = pa.array([failures.error_flag(outcomes[at]) for at in kept], pa.string())
        return pa.table(columns)

    def _load(self, requests: list[ClipRequest]) -> list[Any]:
        answers = self._actor.load(requests)
        if isinstance(answers, Exception):
            raise answers
        for answer in answers:
            self._warn_once(answer.warnings)
        return [answer.outcome for answer in answers]

    def _count_failures(self, rows: list[Row], outcomes: list[Any]) -> None:
        failed = [at for at, outcome in enumerate(outcomes) if failures.is_failure(outcome)]
        if failed and self._options.errors == "raise":
            raise outcomes[failed[0]]
        failed_keys = [rows[at]["key"] for at in failed]
        counting = self._options.shared.count.remote(len(rows), failed_keys)
        if not failed:
            return  # Good clips cannot break the budget, so there is no need to wait for the count.
        example = failures.error_flag(outcomes[failed[0]])
        self._warn_once({"failures": f"a clip has failed: {example}"})
        count: FailureCount = ray.get(counting)
        failures.check_budget(count.failed, count.rows, self._options.max_failed, example)
        if count.is_whole_manifest:
            max_failed = self._options.max_failed
            failures.check_some_row_loads(count.failed, count.rows, max_failed, example)

    def _blank_for(self, good: list[Sample], has_gaps: bool, example: Row) -> Sample:
        """Return a blank for a block. One with the shapes of the block's own samples is best."""
        if good and (has_gaps or self._blank is None):
            blank = failures.blank_like(good[0])
        else:
            blank = self._blank or self._first_blank(example)
        self._blank = blank
        return blank

    def _first_blank(self, example: Row) -> Sample:
        """Find a sample's keys and shapes, before this actor has had a good one."""
        candidates: Manifest = ray.get(self._options.shared.candidates.remote())
        source = failures.RowSource(len(candidates), candidates.request, self._load)
        if sample := failures.first_sample(source.outcomes()):
            row = candidates.row(candidates.columns["key"].index(sample["key"]))
            return failures.blank_like(_computed(sample, plain_row(row)))
        blank = ClipLoader(self._options.plain_spec, "cpu", arrays="numpy").blank(example)
        return {name: value for name, value in blank.items() if name not in example}

    def _to_columns(
        self, samples: list[Sample], rows: list[Row], blank: Sample
    ) -> dict[str, pa.Array]:
        value_types = self._options.plain_spec.value_types
        columns = {}
        for name in dict.fromkeys(name for sample in (*samples, blank) for name in sample):
            # A transform may change a column in some rows, and leave it in others.
            values = [
                sample.get(name, row.get(name)) for sample, row in zip(samples, rows, strict=True)
            ]
            kind = ARROW_TYPES.get(value_types.get(name, object))
            if values:
                columns[name] = _to_column(name, values, kind)
            else:  # An empty block still needs the columns' types.
                columns[name] = _to_column(name, [blank[name]], kind)[:0]
        return columns


def _computed(sample: Sample, row: Row) -> Sample:
    """Return what a sample has beside its row, or what a transform has changed of that."""
    changed = {
        name: value
        for name, value in sample.items()
        if name not in ("key", "path") and not (name in row and _is_same(value, row[name]))
    }
    return rename_reserved(changed, failures.FLAG_COLUMNS)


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
