"""Sizes the actor pool, and maps it over the shards with Ray Data."""

import pickle
from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine, describe_machine
from raypipe.distributed.actor import Assignment, ShardActor, Tally, Task
from raypipe.errors import ConfigError, JobError
from raypipe.shards.receipts import Receipt

_PROBE_SECONDS = 300
_SHORT_SHARD_ROWS = 32


class Pool(NamedTuple):
    decoder: Literal["cpu", "nvdec"]
    actors: int
    resources: dict[str, float]
    reason: str


def _describe_cluster() -> Machine:
    """The GPUs of all nodes, with the smallest engine count among them."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    if not nodes:
        return Machine(0, 0, "the Ray cluster has no GPU")
    # One call a worker, so that the CUDA context goes with it.
    probe = ray.remote(num_cpus=0, num_gpus=0.01, max_calls=1)(describe_machine)
    asked = [probe.options(scheduling_strategy=_on_node(node["NodeID"])).remote() for node in nodes]
    try:
        machines = ray.get(asked, timeout=_PROBE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise JobError(f"a node's GPUs were all busy for {_PROBE_SECONDS} s") from None
    for node, machine in zip(nodes, machines, strict=True):
        if machine.problem:
            return Machine(0, 0, f"on {node['NodeManagerHostname']}, {machine.problem}")
    gpus = sum(int(node["Resources"]["GPU"]) for node in nodes)
    return Machine(gpus, min(machine.engines for machine in machines), "")


def _on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def size_pool(job: Job, local: Machine | None, tasks: int) -> Pool:
    """One actor per NVDEC engine, else one per core. `local` describes an embedded Ray's node."""
    limit = min(tasks, job.max_actors or tasks)
    reason = "as asked" if job.decoder == "cpu" else "the job reads no video"
    if job.decoder != "cpu" and job.clip.frames != 0:
        machine = local or _describe_cluster()
        if not (reason := machine.problem):
            engines = job.engines_per_gpu or machine.engines
            # These actors reserve no core: the engines bound the pool, however few cores there are.
            resources = {"num_cpus": 0, "num_gpus": 1 / engines}
            reason = f"{machine.gpus} x {engines} engines"
            return Pool("nvdec", min(limit, machine.gpus * engines), resources, reason)
        if job.decoder == "nvdec":
            raise ConfigError(f"decoder is nvdec, but {reason}; use auto or cpu")
    cores = max(1, int(ray.cluster_resources().get("CPU", 0)))
    return Pool("cpu", min(limit, cores), {"num_cpus": 1}, reason)


def start_tally() -> Any:
    """A handle to a `Tally` beside the driver, where no lost worker node can take it along."""
    here = _on_node(ray.get_runtime_context().get_node_id())
    return ray.remote(Tally).options(num_cpus=0, scheduling_strategy=here).remote()


def run_tasks(
    pool: Pool, assignment: Assignment, tasks: Sequence[Task], tally: Any, ray_logs: bool
) -> Generator[Receipt, None, None]:
    """Yields each shard's receipt as it is published. A bad machine raises its error."""
    dataset = ray.data.from_blocks([task.to_block() for task in tasks])
    context = dataset.context
    context.enable_progress_bars = context.enable_operator_progress_bars = False
    context.print_on_execution_start = ray_logs
    # A shard of long videos can take hours. Hangs are the supervisor's to find, clip by clip.
    context.execution_no_progress_timeout_s = -1
    context.max_consecutive_actor_init_deaths = 2 * pool.actors + 2  # nodes vanish at any moment
    # Handing an actor its next shard takes Ray about 0.1 s, which a second one in its queue hides.
    # But where shards are long or few, the last ones would then wait while other actors idle.
    are_short = tasks[0].clips <= _SHORT_SHARD_ROWS and len(tasks) >= 8 * pool.actors
    queued = 2 if are_short else 1
    dataset = dataset.map_batches(
        ShardActor,
        fn_constructor_args=(assignment, tally),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=pool.actors, max_tasks_in_flight_per_actor=queued),
        **pool.resources,
    )
    try:
        for batch in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for result in map(pickle.loads, batch["result"].to_pylist()):
                if isinstance(result, Exception):
                    raise result
                yield result
    except ray.exceptions.RayError as error:
        raise JobError(f"Ray failed (--ray-logs shows more): {str(error).strip()}") from error
