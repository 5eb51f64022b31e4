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
from raypipe.distributed.indexing import indexer_for
from raypipe.distributed.ray_private import TrainDataset
from raypipe.errors import ConfigError
from raypipe.training.buckets import row_buckets
from raypipe.training.order import Order
from raypipe.training.rank import RankBatches, StreamConfig
from raypipe.training.trainer_gpu import TrainerOptions
from raypipe.training.weights import row_probabilities
from raypipe.worker.inputs import JobInput
from raypipe.worker.shared_disk import find_videos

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
    """Stream a job's clips, for the `datasets` of a Ray Train trainer. See docs/training.md.

    If this process is not connected to Ray, it connects and stays so until it exits.

    Args:
        job: The manifest, and what each sample holds. Its `output` is not used.
        batch_size: The clips in each rank's batch.
        shuffle: Whether each epoch has an order of its own.
        drop_last: Whether to drop an epoch's last, incomplete step instead of padding it.
        actors_per_rank: The default is one for each engine of the rank's GPU, or for each core of
            its share of the node.
        resources: What each actor asks Ray for, anywhere in the cluster, such as {"CPU": 1} or
            {"nvdec": 1}. By default a rank decodes on its own node, and reserves nothing.
        scaling: The trainer's `ScalingConfig`, to learn at once if the whole can never fit.
        weights: A column's name, or "balanced" to draw each label equally often.
        decode_in: With "trainer", the actors only read files and compute audio, one for each core.
            The rank decodes on its own GPU's NVDEC, so the frames never leave that GPU.
    """
    if decode_in not in ("actors", "trainer"):
        raise ConfigError(f"decode_in should be 'actors' or 'trainer', not {decode_in!r}")
    for name, value in {"batch_size": batch_size, "actors_per_rank": actors_per_rank}.items():
        if value is not None and (not isinstance(value, int) or not 1 <= value <= _MAX_ARGUMENT):
            raise ConfigError(
                f"{name} should be a whole number from 1 to {_MAX_ARGUMENT:,}, not {value!r}"
            )
    inputs = JobInput.load(job, indexer_for(job))
    videos = find_videos(inputs.manifest.columns["path"], job.max_failed)
    manifest = inputs.split()
    order = Order(
        len(manifest),
        job.clip.seed,
        shuffle=shuffle,
        drop_last=drop_last,
        batch_size=batch_size,
        weights=row_probabilities(manifest, weights),
        buckets=row_buckets(job.clip, manifest, job.timeout_seconds),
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
    config = StreamConfig(job.clip, job.max_failed, identity, trainer)
    return ClipStream(
        config, order, PoolOptions(inputs.job, packed_manifest, videos, actors, request)
    )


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
    ranks, per_rank = 1, Counter[str]()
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
    """What `stream` returns. Ray Train takes it for a Dataset, and gives each rank its batches."""

    def __init__(self, config: StreamConfig, order: Order, pool_options: "PoolOptions") -> None:
        super().__init__()
        self._config, self._order, self._pool_options = config, order, pool_options

    def count(self) -> int:
        """Return the number of clips in one epoch."""
        return self._order.rows

    def streaming_split(
        self, n: int, *, equal: bool = True, locality_hints: Sequence[str] | None = None
    ) -> list[RankBatches]:
        """Return the batches of each of `n` ranks. `locality_hints` are the ranks' nodes."""
        from raypipe.distributed.streaming.pool import DecoderPool

        nodes, ranks = list(locality_hints or [""] * n), []
        for rank, node in enumerate(nodes):
            pool = DecoderPool(self._pool_options, nodes[:rank].count(node), nodes.count(node))
            order = replace(self._order, rank=rank, world_size=n)
            ranks.append(RankBatches(self._config, order, pool))
        return ranks

    def iterator(self) -> RankBatches:
        """Return all the batches, for a loop in one process."""
        return self.streaming_split(1)[0]
