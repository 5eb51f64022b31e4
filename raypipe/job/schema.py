"""The columns that all the shards of an output agree on, so that they read as one table."""

import itertools
import math
from contextlib import closing
from typing import Any

from raypipe.errors import DecodeError
from raypipe.manifest import Manifest
from raypipe.shards.formats import parquet, typed_columns
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import Output
from raypipe.shards.records import RecordFormat
from raypipe.worker.executor import Assignment, Pool, Task
from raypipe.worker.work import Work
from raypipe.worker.worker import Worker, WorkerSetup

_ROWS_PER_TASK = 256


def schema_after(output: Output, stop: int, rows: Manifest, stored_as: RecordFormat) -> Any:
    """Return the schema in which rows can follow the shards before `stop`, or None if any can.

    Raises:
        ConfigError: A column's values do not fit the type that those shards give it.
    """
    filled = [shard for shard, receipt in output.finished.items() if receipt.ok and shard < stop]
    if output.layout.settings["format"] != "parquet" or not filled:
        return None
    earlier = parquet.stored_schema(output.folder, output.layout.shard_name(max(filled)))
    return parquet.continued_schema(earlier, rows, stored_as.value_types)


def choose_schema(
    output: Output,
    part: ShardLayout,
    rows: Manifest,
    stored_as: RecordFormat,
    pool: Pool,
    work: Work,
    setup: WorkerSetup,
) -> Any:
    """Return the schema for a part's shards. Typed columns may need the pool, to load examples."""
    # The rows that are still to come, or the types that a release gives them, may have changed.
    schema = schema_after(output, part.shards.stop, rows, stored_as)
    if schema is not None:
        return schema
    schema = part.format.schema_for(rows, stored_as)
    if not part.has_typed_columns:
        return schema
    examples = _load_examples(rows, pool, Assignment(_describe_first_samples, work, setup))
    return typed_columns.schema_from(schema, examples, stored_as.array_names)


def _load_examples(
    rows: Manifest, pool: Pool, assignment: Assignment[list[typed_columns.Values]]
) -> list[typed_columns.Values]:
    """Load a few samples from all through the manifest. Every run finds the same ones."""
    # Any first few of these are spread over the rows, as multiples of the golden ratio are.
    order = sorted(range(len(rows)), key=lambda at: at * (math.sqrt(5) - 1) / 2 % 1)
    starts = range(0, len(order), _ROWS_PER_TASK)
    tasks = [Task.of(at, rows.take(order[at : at + _ROWS_PER_TASK])) for at in starts]
    with closing(pool.map(assignment, tasks, one_worker=True)) as results:
        for examples in results:
            if examples:
                return examples
    return []


def _describe_first_samples(worker: Worker, task: Task) -> list[typed_columns.Values]:
    outcomes = (answer.outcome for answer in worker.answers(task.requests()))
    records = (outcome for outcome in outcomes if not isinstance(outcome, DecodeError))
    first_records = itertools.islice(records, typed_columns.EXAMPLE_SAMPLES)
    return list(map(typed_columns.example_of, first_records))
