"""`read_clips`: decoding as a step of an ordinary Ray Data pipeline.

    source -> add_requests -> repartition -> the pool of `ClipOperator`s

The first step reads large blocks as a manifest, and the second cuts them so that each task of the
pool gives one block of a bounded size. A task that Ray repeats then cannot lose or double a row.
"""

import math
import os
import sys
from typing import TYPE_CHECKING, Any, Literal

from raypipe.config import ClipSpec, Job
from raypipe.config.base import suggestion
from raypipe.decode.nvdec.driver import Machine
from raypipe.distributed import ray_private
from raypipe.distributed.cluster import cluster_address, connect_until_exit
from raypipe.distributed.indexing import index_builder_for
from raypipe.errors import ConfigError
from raypipe.job import preflight
from raypipe.job.inputs import JobInput
from raypipe.manifest import Manifest, ManifestLike
from raypipe.storage import locations
from raypipe.storage.health import StoreHealth
from raypipe.training.order import whole_number
from raypipe.worker.work import LoadClips
from raypipe.worker.worker import WorkerSetup

if TYPE_CHECKING:
    import ray.data

    from raypipe.distributed.batch.sizing import PoolSize

Errors = Literal["flag", "drop", "raise"]
_SETTINGS = (
    *("root", "read", "split_seconds", "max_failed", "timeout_seconds", "decoder", "device"),
    *("engines_per_gpu", "decoders_per_actor", "hybrid", "max_actors", "address", "progress"),
    "ray_logs",
)
_BLOCK_BYTES = 24 << 20
_MAX_BLOCK_ROWS = 32
_PREPARING_TASKS = 2
_TASKS_PER_ACTOR = 4
_MAX_ACTORS = 10_000


def read_clips(
    source: "ManifestLike | ray.data.Dataset | Job",
    spec: ClipSpec | None = None,
    *,
    errors: Errors = "flag",
    epoch: int = 0,
    **settings: Any,
) -> "ray.data.Dataset":
    """Decode clips as a step of a Ray Data pipeline.

    If this process is not connected to Ray, it connects and stays so until it exits.

    Args:
        source: Any manifest, a `Job`, or a Dataset with a column of paths or of videos' bytes.
        spec: What a sample holds. The default is the job's, or else `ClipSpec()`.
        errors: A clip that fails gets zeros and is not `ok` ("flag"), is left out ("drop"), or
            raises `DecodeError` when the Dataset runs ("raise").
        epoch: Selects the random frames and crops.
        **settings: The settings of a `Job` that concern reading: `root`, `read`, `split_seconds`,
            `max_failed`, `timeout_seconds`, `decoder`, `device`, `engines_per_gpu`,
            `decoders_per_actor`, `hybrid`, `max_actors`, `address`, `progress` and `ray_logs`.

    Returns:
        A lazy Dataset with a row for each clip, which holds the sample, `ok` and `error`. Arrays
        are tensor columns on the CPU: by default `video` is uint8 (T, 3, H, W) and `audio` is
        float32 (bins, frames).

    Raises:
        ConfigError: A setting or the manifest cannot be used.
        FailureBudgetError: When the Dataset runs, more than `max_failed` of the clips have failed.

    Example:
        ```python
        from raypipe import ClipSpec, read_clips

        clips = read_clips("videos", ClipSpec(frames=4, audio=None), errors="drop")
        for batch in clips.select_columns(["video"]).iter_torch_batches(batch_size=8):
            print(batch["video"].shape)
        ```
    """
    if errors not in ("flag", "drop", "raise"):
        raise ConfigError(f"errors should be 'flag', 'drop' or 'raise', not {errors!r}")
    epoch = whole_number("the epoch", epoch)
    rows: Any
    if _is_dataset(source):
        job = _job_for("the Dataset", spec, settings)
        if isinstance(job.split_seconds, float):
            remedy = "give a Dataset's rows `start` and `end`"
            raise ConfigError(f"split_seconds needs a manifest; {remedy}")
        if job.read.where:
            raise ConfigError("read.where needs a manifest; use the Dataset's own filter")
        if job.read.dataset:
            remedy = "make the Dataset of the rows that read_manifest gives"
            raise ConfigError(f"read.dataset needs a manifest; {remedy}")
        # The tasks that read the paths have a working folder of their own.
        job = job.model_copy(update={"root": locations.absolute(job.root or os.getcwd())})
        setup = WorkerSetup(job.timeout_seconds, StoreHealth())
        rows = source
    else:
        job = _job_for(source, spec, settings)
        inputs = JobInput.load(job, index_builder_for(job))
        job = inputs.job.on_cpu() if inputs.is_faster_on_cpu else inputs.job
        setup = inputs.worker_setup(inputs.find_videos(root_setting="root"))
        rows = inputs.split()
    machine = None
    if cluster_address(job.address) is None:
        machine = preflight.local_machine(job)
    connect_until_exit(job, machine)
    return _build(job, machine, rows, setup, errors, epoch)


def _build(
    job: Job,
    machine: Machine | None,
    source: Any,
    setup: WorkerSetup,
    errors: Errors,
    epoch: int,
) -> "ray.data.Dataset":
    """Chain the operators. `source` is a `Manifest` or a Dataset."""
    # These import Ray, which reads its settings then, so they come after connecting.
    import ray.data

    from raypipe.distributed.actor import ActorConfig
    from raypipe.distributed.batch import operator, request_blocks, shared_state
    from raypipe.distributed.capacity import actor_options

    rows = len(source) if isinstance(source, Manifest) else 0
    size = _size_pool(job, machine, rows or _MAX_ACTORS)
    block_rows = _block_rows(job.clip)
    shared = shared_state.start_shared_state(rows)
    plain_spec = job.clip.without_user_code()
    # No step before the pool reserves a core, so trainers that hold them all cannot starve it.
    preparing = ray.data.TaskPoolStrategy(size=_PREPARING_TASKS)
    if isinstance(source, Manifest):
        block_rows = min(block_rows, math.ceil(rows / (_TASKS_PER_ACTOR * size.actors)))
        blocks = request_blocks.of_manifest(source, shared)
        requests = ray.data.from_blocks(blocks)
        if len(blocks) == 1:  # Ray warns of a pool that has more tasks than blocks.
            preparing = ray.data.TaskPoolStrategy(size=1)
    else:
        requests = source.map_batches(
            request_blocks.add_requests,
            fn_args=(job.model_copy(update={"clip": plain_spec}), shared),
            batch_format="pyarrow",
            num_cpus=0,
            compute=preparing,
        )
    requests = ray_private.repartition_without_cores(requests, block_rows, preparing)

    config = ActorConfig.of(job, LoadClips.of(job), setup, size.placement)
    options = operator.Options(plain_spec, errors, job.max_failed, epoch, shared)
    clips: ray.data.Dataset = requests.map_batches(
        operator.ClipOperator,
        fn_constructor_args=(config, options),
        batch_size=block_rows,
        batch_format="pyarrow",
        # An actor holds two tasks at once, so that its decoders never wait for the next.
        compute=ray.data.ActorPoolStrategy(
            min_size=size.actors,
            max_size=size.max_actors,
            max_concurrent_calls_per_actor=2,
            max_tasks_in_flight_per_actor=2,
            enable_true_multi_threading=True,
        ),
        **actor_options(size.request),
    )
    clips.context.raise_original_map_exception = True  # so that `except DecodeError` works
    if size.max_actors > size.actors:
        # Ray counts an actor with two tasks as fully used, and would by default wait for more.
        clips.context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.75
    return clips


def _is_dataset(source: object) -> bool:
    return "ray.data" in sys.modules and isinstance(source, sys.modules["ray.data"].Dataset)


def _job_for(source: Any, spec: ClipSpec | None, settings: dict[str, Any]) -> Job:
    for name in settings.keys() - set(_SETTINGS):
        raise ConfigError(f"read_clips has no setting {name!r}; {suggestion(name, _SETTINGS)}")
    given = dict(source) if isinstance(source, Job) else {"manifest": source}
    given.update(settings)
    if spec is not None:
        given["clip"] = spec
    return Job.from_settings(given)


def _size_pool(job: Job, machine: Machine | None, rows: int) -> "PoolSize":
    """Plan a job's pool, but leave the pipeline's other steps room to run."""
    from raypipe.distributed.batch.sizing import size_pool
    from raypipe.distributed.capacity import Capacity

    size = size_pool(job, machine, rows, lambda message: None)
    capacity = Capacity.read()
    if capacity.autoscales or len(capacity.nodes) > 1:
        # Ray Data grows a pool only within its share of the cluster.
        return size._replace(actors=1)
    # On one machine there is no node to choose, so the actors need reserve nothing.
    placement = "engine" if size.placement == "gpu" else size.placement
    return size._replace(placement=placement, request={}, max_actors=size.actors)


def _block_rows(spec: ClipSpec) -> int:
    """Return how many samples make a block. Those of an unknown size get one each."""
    sample_bytes = preflight.typical_sample_bytes(spec)
    if not sample_bytes:
        return 1
    return min(_MAX_BLOCK_ROWS, max(1, _BLOCK_BYTES // sample_bytes))
