"""Maps a pool of actors over a job's tasks with Ray Data."""

import pickle
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import pyarrow as pa
import ray
import ray.data

from raypipe.config import Job
from raypipe.distributed import ray_private
from raypipe.distributed.actor import ActorConfig, RayWorker
from raypipe.distributed.batch.sizing import PoolSize
from raypipe.distributed.batch.watch import PoolWatch
from raypipe.distributed.capacity import actor_options, on_node, own_node_id
from raypipe.errors import JobError, WarnOnce
from raypipe.worker.executor import Assignment, Counts, Tally, Task, TaskReply, run_task
from raypipe.worker.worker import Worker

_Result = TypeVar("_Result")
_SHORT_SHARD_ROWS = 32


class TaskActor:
    """The actor of the one Ray Data operator. `tally` is a `Tally`'s handle, or None."""

    def __init__(
        self, config: ActorConfig, function: Callable[[Worker, Task], Any], tally: Any
    ) -> None:
        self._function = function
        self._worker = RayWorker(config)
        if tally:
            self._worker.note_progress = tally.note.remote

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Give exactly one row back, so that a task which Ray repeats cannot double or lose any."""
        task = pickle.loads(batch["task"][0].as_py())
        reply = run_task(self._function, self._worker, task)
        return pa.table({"reply": [pickle.dumps(reply)]})


class RayPool:
    """A `Pool` on the Ray that this process is connected to."""

    def __init__(self, job: Job, size: PoolSize) -> None:
        self.description = size.describe()
        self.warn_once = WarnOnce()
        self._job = job
        self._size = size
        self._tally: Any = None
        self._watch: PoolWatch | None = None

    def map(
        self,
        assignment: Assignment[_Result],
        tasks: Sequence[Task],
        *,
        one_worker: bool = False,
        reports_progress: bool = False,
    ) -> Generator[_Result, None, None]:
        self._watch = None
        size = self._size
        if one_worker:
            size = size._replace(actors=1, max_actors=1)
        # Without a progress bar, a tally is still the quickest way to learn of a missing driver.
        if reports_progress and (self._job.progress or size.placement != "cpu"):
            self._tally = _start_tally()
        config = ActorConfig.of(self._job, assignment.work, assignment.setup, size.placement)
        dataset = _map_actors(tasks, size, (config, assignment.function, self._tally))
        watch = PoolWatch(size, self.warn_once, self._tally)
        self._watch = watch
        with ExitStack() as stack:
            ray_private.call_at_each_step(stack, dataset.context, watch.poll)
            options = {"batch_size": None, "batch_format": "pyarrow", "prefetch_batches": 0}
            try:
                for batch in dataset.iter_batches(**options):
                    for pickled in batch["reply"].to_pylist():
                        reply: TaskReply = pickle.loads(pickled)
                        yield reply.unwrap(self.warn_once)
            except ray.exceptions.RayError as error:
                cause = str(error).strip()
                raise JobError(f"Ray failed (--ray-logs shows more): {cause}") from error

    def stage(self) -> str:
        if self._watch is None:
            return "Handing the work to Ray"
        return self._watch.stage()

    def unfinished_counts(self) -> Counts:
        """Without these counts, the progress bar moves a shard at a time."""
        if self._tally is None:
            return {}
        try:
            return dict(ray.get(self._tally.counts.remote(), timeout=1))
        except ray.exceptions.RayError:
            return {}


def _start_tally() -> Any:
    """Start a `Tally` beside the driver, where no lost worker node can take it along."""
    here = on_node(own_node_id())
    return ray.remote(Tally).options(num_cpus=0, scheduling_strategy=here).remote()


def _map_actors(tasks: Sequence[Task], pool: PoolSize, actor_arguments: tuple[Any, ...]) -> Any:
    """Return the lazy Dataset of the tasks' replies."""
    # Each task is a block, as a block is Ray's unit of work.
    dataset = ray.data.from_blocks([pa.table({"task": [pickle.dumps(task)]}) for task in tasks])
    context = dataset.context
    context.enable_progress_bars = False
    context.enable_operator_progress_bars = False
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
    return dataset.map_batches(
        TaskActor,
        fn_constructor_args=actor_arguments,
        batch_size=1,
        batch_format="pyarrow",
        compute=compute,
        **actor_options(pool.request),
    )
