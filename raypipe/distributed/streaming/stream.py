"""`stream`: training batches straight from the decoding actors, with nothing written to disk."""

import copy
import hashlib
import math
import pickle
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from raypipe.clips.chunks import window_seconds
from raypipe.config import Job
from raypipe.distributed.cluster import connect_until_exit
from raypipe.errors import ConfigError
from raypipe.manifest import load_manifest
from raypipe.training.order import Order
from raypipe.worker import preflight
from raypipe.worker.inputs import split_long_videos

if TYPE_CHECKING:
    from raypipe.training.rank import Feed, RankBatches


def stream(
    job: Job,
    batch_size: int = 32,
    *,
    shuffle: bool = True,
    drop_last: bool = False,
    actors_per_rank: int | None = None,
    resources: Mapping[str, float] | None = None,
    scaling: Any = None,
) -> "ClipStream":
    """A job's clips, for the `datasets` of a Ray Train trainer. See docs/training.md.

    `batch_size` is each rank's. By default a rank decodes on its own node, on its GPU's engines or
    its share of the cores, and reserves nothing. With `resources`, such as {"CPU": 1} or
    {"nvdec": 1}, each actor asks Ray for those, anywhere in the cluster. Pass the trainer's
    `ScalingConfig` as `scaling` to learn at once if the whole can never fit.

    If this process is not connected to Ray, it is from here until it exits.
    """
    for name, value in {"batch_size": batch_size, "actors_per_rank": actors_per_rank}.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ConfigError(f"{name} should be a whole number above 0, not {value!r}")
    manifest = load_manifest(job.manifest, job.root, job.read, audio_files=job.clip.frames == 0)
    preflight.check_settings(job, manifest)
    videos = preflight.find_videos(job, manifest)
    manifest = split_long_videos(job, manifest, window_seconds(job, len(manifest)))
    connect_until_exit(job)
    import ray

    from raypipe.distributed.streaming.pool import Staffing
    from raypipe.training.rank import Feed

    request = None if resources is None else dict(resources)
    staffing = Staffing(_count_actors(job, request, actors_per_rank, scaling), request)
    keys = "\0".join(manifest.columns["key"]).encode(errors="surrogateescape")
    feed = Feed(
        job,
        # In the object store, as Ray Train copies its datasets from process to process.
        [ray.put(zlib.compress(pickle.dumps(manifest), level=1))],
        f"{hashlib.sha256(keys).hexdigest()[:16]} seed={job.clip.seed} shuffle={shuffle}",
        staffing,
        videos,
    )
    return ClipStream(
        feed, Order(len(manifest), job.clip.seed, shuffle, drop_last, batch_size, 0, 1)
    )


def _count_actors(
    job: Job, request: dict[str, float] | None, asked: int | None, scaling: Any
) -> int | None:
    """Each rank's actors, or None for its node to decide. Raises if the run can never fit."""
    from raypipe.distributed.capacity import NVDEC, Capacity

    capacity = Capacity.read()
    ranks, per_rank = 1, Counter[str]()
    if scaling is not None:
        ranks = (
            scaling.num_workers if isinstance(scaling.num_workers, int) else scaling.num_workers[0]
        )
        per_rank = Counter({"GPU" if scaling.use_gpu else "CPU": 1})
        per_rank = Counter({**per_rank, **(scaling.resources_per_worker or {})})
        room = (
            math.inf
            if capacity.autoscales and capacity.can_get(per_rank)
            else capacity.room(per_rank)
        )
        if room < ranks:
            cause = f"{ranks} workers ask for {dict(per_rank)} each"
            raise ConfigError(f"{cause}, and the cluster has room for {room:g}")
    if request is None:
        return asked
    if job.decoder == "nvdec" and not (request.get("GPU") or request.get(NVDEC)):
        raise ConfigError(f"decoder is nvdec, so `resources` must hold GPU or {NVDEC}")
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
        raise ConfigError(
            "with `resources`, pass `actors_per_rank`, or on a fixed cluster `scaling`"
        )
    return asked or min(int(room) // ranks, job.max_actors or int(room))


class ClipStream:
    """Offers what Ray Train asks of a Ray Dataset. Each rank then gets a `RankBatches`."""

    def __init__(self, feed: "Feed", order: Order) -> None:
        self._feed, self._order = feed, order
        self.name: str | None = None
        self.context = SimpleNamespace()  # where Ray Train leaves options for Ray Data

    def count(self) -> int:
        """The clips of one epoch."""
        return self._order.rows

    def set_name(self, name: str) -> None:
        self.name = name

    @classmethod
    def copy(cls, source: Self) -> Self:
        return copy.copy(source)

    def streaming_split(
        self, n: int, *, equal: bool = True, locality_hints: Sequence[str] | None = None
    ) -> list["RankBatches"]:
        """One for each rank. `locality_hints` are the ranks' nodes."""
        from raypipe.training.rank import RankBatches

        nodes = list(locality_hints or [""] * n)
        return [
            RankBatches(
                self._feed,
                replace(self._order, rank=rank, world_size=n),
                nodes[:rank].count(node),
                nodes.count(node),
            )
            for rank, node in enumerate(nodes)
        ]

    def iterator(self) -> "RankBatches":
        """All the batches, for a loop in one process."""
        return self.streaming_split(1)[0]
