"""The columns that all the shards of an output agree on, so that they read as one table."""

import math
from contextlib import closing
from typing import TYPE_CHECKING, Any

from raypipe.manifest import Manifest
from raypipe.shards.formats import parquet, typed_columns
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import Output
from raypipe.shards.records import RecordFormat

if TYPE_CHECKING:
    from raypipe.distributed.actor import WorkerConfig
    from raypipe.distributed.batch.sizing import PoolSize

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
    size: "PoolSize",
    config: "WorkerConfig",
) -> Any:
    """Return the schema for a part's shards. Typed columns may need the pool, to load examples."""
    if part.first_shard or part.has_typed_columns:
        schema = schema_after(output, part.shards.stop, rows, stored_as)
        if schema is not None:
            return schema
    schema = part.format.schema_for(rows, stored_as)
    if not part.has_typed_columns:
        return schema
    examples = _load_examples(rows, size._replace(actors=1, max_actors=1), config)
    return typed_columns.schema_from(schema, examples, stored_as.array_names)


def _load_examples(
    rows: Manifest, size: "PoolSize", config: "WorkerConfig"
) -> list[typed_columns.Values]:
    """Load a few samples from all through the manifest. Every run finds the same ones."""
    from raypipe.distributed.batch import pool
    from raypipe.distributed.batch.actor import ExampleActor, Task

    # Any first few of these are spread over the rows, as multiples of the golden ratio are.
    order = sorted(range(len(rows)), key=lambda at: at * (math.sqrt(5) - 1) / 2 % 1)
    groups = (order[at : at + _ROWS_PER_TASK] for at in range(0, len(order), _ROWS_PER_TASK))
    tasks = [Task.of(number, rows.take(group), None) for number, group in enumerate(groups)]
    with closing(pool.run_tasks(tasks, size, ExampleActor, config)) as results:
        return next(filter(None, results), [])
