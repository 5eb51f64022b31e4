"""`stream`: training batches straight from the decoding actors, with nothing written to disk."""

import math
import pickle
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from raypipe.config import Job
from raypipe.distributed.cluster import connect_until_exit
from raypipe.distributed.indexing import index_builder_for
from raypipe.distributed.ray_private import TrainDataset
from raypipe.errors import ConfigError
from raypipe.job.inputs import JobInput
from raypipe.training.buckets import paths_to_survey, row_buckets
from raypipe.training.order import Order
from raypipe.training.rank import RankBatches, StreamConfig
from raypipe.training.trainer_gpu import TrainerOptions
from raypipe.training.weights import row_probabilities

if TYPE_CHECKING:
    from raypipe.distributed.streaming.pool import PoolOptions

_MAX_ARGUMENT = 1_000_000


def stream(
    job: Job,
    batch_size: int = 32,
    *,
    shuffle: bool = True,
    drop_last: bool = False,
    actors_per_rank: int | None = None,
    resources: Mapping[str, float] | None = None,
    scaling: Any = None,
    weights: str | None = None,
    decode_in: Literal["actors", "trainer"] = "actors",
) -> "ClipStream":
    """Stream a job's clips as training batches, with nothing written to disk.

    If this process is not connected to Ray, it connects and stays so until it exits.

    Args:
        job: The manifest, and what each sample holds. Its `output` is not used.
        batch_size: The number of clips in each rank's batch.
        shuffle: Whether each epoch has an order of its own.
        drop_last: Whether to drop an epoch's last, incomplete step instead of padding it.
        actors_per_rank: How many actors load for each rank. The default is one for each NVDEC
            engine of the rank's GPU. If the actors do not use NVDEC, it is one for each core of the
            rank's share of its node. With `resources`, it is as many as fit.
        resources: What each actor asks Ray for, anywhere in the cluster, such as {"CPU": 1} or
            {"nvdec": 1}. By default a rank's actors run on its own node, and reserve nothing.
        scaling: The trainer's `ScalingConfig`, to learn at once if the workers and the actors can
            never fit into the cluster.
        weights: The name of a column of weights, or "balanced" to draw each label equally often.
        decode_in: With "actors", the actors decode and send frames. With "trainer", they only read
            files and compute audio, and each rank decodes on its own GPU's NVDEC, so that the
            frames never leave that GPU.

    Returns:
        A stream for the `datasets` of a Ray Train trainer. Its `iterator()` serves a loop in one
        process.

    Raises:
        ConfigError: An argument or the manifest is invalid, or the workers and actors cannot fit.
        JobError: The videos are not where the manifest says.

    Example:
        ```python
        import ray.train
        from ray.train.torch import TorchTrainer
        from raypipe import Job, stream


        def loop():
            for batch in ray.train.get_dataset_shard("train").iter_torch_batches():
                video = batch["video"][batch["ok"]]


        scaling = ray.train.ScalingConfig(num_workers=1)
        data = stream(Job(manifest="videos"), batch_size=2, scaling=scaling)
        TorchTrainer(loop, scaling_config=scaling, datasets={"train": data}).fit()
        ```
    """
    if decode_in not in ("actors", "trainer"):
        raise ConfigError(f"decode_in should be 'actors' or 'trainer', not {decode_in!r}")
    for name, value in {"batch_size": batch_size, "actors_per_rank": actors_per_rank}.items():
        if value is not None and (not isinstance(value, int) or not 1 <= value <= _MAX_ARGUMENT):
            raise ConfigError(
                f"{name} should be a whole number from 1 to {_MAX_ARGUMENT:,}, not {value!r}"
            )
    inputs = JobInput.load(job, index_builder_for(job))
    setup = inputs.worker_setup(inputs.find_videos())
    survey = inputs.survey(contents_of=paths_to_survey(job.clip, inputs.manifest))
    manifest = inputs.split(survey.chunks)
    order = Order(
        len(manifest),
        job.clip.seed,
        shuffle=shuffle,
        drop_last=drop_last,
        batch_size=batch_size,
        weights=row_probabilities(manifest, weights),
        buckets=row_buckets(job.clip, manifest, survey),
    )
    connect_until_exit(job)
    import ray

    from raypipe.distributed.streaming.pool import PoolOptions

    request = None if resources is None else dict(resources)
    trainer = None
    if decode_in == "trainer":
        trainer = TrainerOptions(job.decoder, job.engines_per_gpu, job.timeout_seconds)
    elif request is not None:
        _check_actors_get_nvdec(job, request)
    actors = _count_actors(job, request, actors_per_rank, scaling)
    # The manifest goes into the object store, as Ray Train copies its datasets between processes.
    packed_manifest = [ray.put(zlib.compress(pickle.dumps(manifest), level=1))]
    identity = order.identity(manifest.columns["key"])
    identity_in_0_2 = ""
    if inputs.manifest.keys_of_0_2:
        earlier = inputs.with_rows(inputs.manifest.as_in_0_2()).split(survey.chunks)
        identity_in_0_2 = order.identity(earlier.columns["key"])
    config = StreamConfig(job.clip, job.max_failed, identity, trainer, identity_in_0_2)
    actors_job = inputs.job.on_cpu() if inputs.is_faster_on_cpu else inputs.job
    pool_options = PoolOptions(actors_job, packed_manifest, setup, actors, request)
    return ClipStream(config, order, pool_options)


def _check_actors_get_nvdec(job: Job, request: dict[str, float]) -> None:
    from raypipe.distributed.capacity import NVDEC

    if job.decoder == "nvdec" and not (request.get("GPU") or request.get(NVDEC)):
        raise ConfigError(f"decoder is nvdec, so `resources` must hold GPU or {NVDEC}")


def _count_actors(
    job: Job, request: dict[str, float] | None, asked: int | None, scaling: Any
) -> int | None:
    """Return each rank's actors, or None for its node to decide. Raise if they can never fit."""
    from raypipe.distributed.capacity import Capacity

    capacity = Capacity.read()
    ranks = 1
    per_rank = Counter[str]()
    if scaling is not None:
        workers = scaling.num_workers  # a number, or an elastic run's (least, most)
        ranks = workers if isinstance(workers, int) else workers[0]
        default = {"GPU" if scaling.use_gpu else "CPU": 1}
        per_rank = Counter({**default, **(scaling.resources_per_worker or {})})
        room = capacity.room(per_rank)
        if room < ranks and not (capacity.autoscales and capacity.can_get(per_rank)):
            cause = f"{ranks} workers ask for {dict(per_rank)} each"
            raise ConfigError(f"{cause}, and the cluster has room for {room:g}")
    if request is None:
        return asked
    left = (
        (capacity.total(name) - ranks * per_rank[name]) / amount
        for name, amount in request.items()
        if amount
    )
    room = min([capacity.room(request), *left]) + 1e-6
    if capacity.autoscales and capacity.can_get(request):
        room = math.inf
    if room < ranks * (asked or 1):
        cause = f"{ranks * (asked or 1)} decoding actors ask for {request} each"
        raise ConfigError(f"{cause}, and beside the trainers there is room for {max(0, int(room))}")
    if asked is None and (scaling is None or room == math.inf):
        raise ConfigError("`resources` needs `actors_per_rank`, or on a fixed cluster `scaling`")
    return asked or min(int(room) // ranks, job.max_actors or int(room))


class ClipStream(TrainDataset):
    """What `stream` returns. Ray Train takes it for a Dataset, and gives each rank its batches.

    It has none of a Ray Dataset's operators. You do not construct it yourself.

    Example:
        ```python
        from raypipe import Job, stream

        data = stream(Job(manifest="videos"), batch_size=2)
        print(data.count(), "clips in", len(data.iterator()), "batches")
        ```
    """

    def __init__(self, config: StreamConfig, order: Order, pool_options: "PoolOptions") -> None:
        super().__init__()
        self._config = config
        self._order = order
        self._pool_options = pool_options

    def count(self) -> int:
        """Return the number of clips in one epoch."""
        return self._order.rows

    def streaming_split(
        self, n: int, *, equal: bool = True, locality_hints: Sequence[str] | None = None
    ) -> list[RankBatches]:
        """Divide the stream among ranks. Ray Train calls this for you.

        Args:
            n: The number of ranks.
            equal: Ignored, as every rank always gets the same number of batches.
            locality_hints: The node of each rank. Ranks on one node share its cores and GPUs. By
                default all count as being on one node.

        Returns:
            Each rank's batches. They can be sent to another process until they are first iterated.
        """
        from raypipe.distributed.streaming.pool import DecoderPool

        nodes = list(locality_hints or [""] * n)
        ranks = []
        for rank, node in enumerate(nodes):
            local_rank = nodes[:rank].count(node)
            pool = DecoderPool(self._pool_options, local_rank, local_ranks=nodes.count(node))
            order = replace(self._order, rank=rank, world_size=n)
            ranks.append(RankBatches(self._config, order, pool))
        return ranks

    def iterator(self) -> RankBatches:
        """Return all the batches, for a loop in one process."""
        return self.streaming_split(1)[0]
