"""Maps the actor pool over the shards with Ray Data."""

import pickle
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import ray
import ray.data

from raypipe.distributed import ray_private
from raypipe.distributed.batch.actor import Task, TaskActor
from raypipe.distributed.batch.sizing import PoolSize
from raypipe.distributed.batch.watch import PoolWatch
from raypipe.distributed.capacity import actor_options, on_node, own_node_id
from raypipe.errors import JobError
from raypipe.shards.progress import Counts, Tally
from raypipe.shards.receipts import Receipt

_SHORT_SHARD_ROWS = 32


def start_tally() -> Any:
    """Start a `Tally` beside the driver, where no lost worker node can take it along."""
    here = on_node(own_node_id())
    return ray.remote(Tally).options(num_cpus=0, scheduling_strategy=here).remote()


def read_tally(tally: Any) -> Counts:
    """Return the tally's counts. Without them, the progress bar moves a shard at a time."""
    try:
        return dict(ray.get(tally.counts.remote(), timeout=1)) if tally else {}
    except ray.exceptions.RayError:
        return {}


def run_tasks(
    tasks: Sequence[Task],
    pool: PoolSize,
    actor: type[TaskActor],
    *actor_arguments: Any,
    tally: Any = None,
) -> Generator[Any, None, None]:
    """Yield each task's result as it ends. A bad machine raises its error.

    Warnings come with the results, and sooner if the actors also send them to a `tally`.
    """
    # Each task is a block, as a block is Ray's unit of work.
    dataset = ray.data.from_blocks([pa.table({"task": [pickle.dumps(task)]}) for task in tasks])
    context = dataset.context
    context.enable_progress_bars = context.enable_operator_progress_bars = False
    context.print_on_execution_start = False
    # A shard of long videos can take hours. Hangs are the supervisor's to find, clip by clip.
    context.execution_no_progress_timeout_s = -1
    context.max_consecutive_actor_init_deaths = 2 * pool.actors + 2  # nodes vanish at any moment
    ray_private.disable_backpressure(context)  # Receipts are too small to need it.
    # Ray Data's budgets, worked out anew many times a second, only serve to bound a pool's growth.
    context.op_resource_reservation_enabled = pool.max_actors > pool.actors
    # Handing an actor its next shard takes Ray about 0.1 s, which a second one in its queue hides.
    # But where shards are long or few, the last ones would then wait while other actors idle.
    are_short = tasks[0].clips <= _SHORT_SHARD_ROWS and len(tasks) >= 8 * pool.actors
    queued = 2 if are_short else 1
    # The pool grows whenever all its actors are busy, and sheds none while shards are left.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.75 * queued / pool.headroom
    context.autoscaling_config.actor_pool_util_downscaling_threshold = -1
    compute = ray.data.ActorPoolStrategy(
        min_size=1,
        initial_size=pool.actors,
        max_size=pool.max_actors,
        max_tasks_in_flight_per_actor=queued,
    )
    dataset = dataset.map_batches(
        actor,
        fn_constructor_args=actor_arguments,
        batch_size=1,
        batch_format="pyarrow",
        compute=compute,
        **actor_options(pool.request),
    )
    yield from _results(dataset, PoolWatch(pool, sum(task.clips for task in tasks), tally))


def _results(dataset: Any, watch: PoolWatch) -> Generator[Any, None, None]:
    with ExitStack() as stack:
        ray_private.call_at_each_step(stack, dataset.context, watch.poll)
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        try:
            for batch in batches:
                for result, warnings in map(pickle.loads, batch["result"].to_pylist()):
                    watch.warn_once(warnings)
                    if isinstance(result, Exception):
                        raise result
                    if isinstance(result, Receipt):
                        watch.count(result)
                    yield result
        except ray.exceptions.RayError as error:
            raise JobError(f"Ray failed (--ray-logs shows more): {str(error).strip()}") from error
