"""What the driver looks out for while its pool works: a lack of nodes, of cores, or of NVDEC."""

import os
import time
from collections import Counter
from typing import Any

import ray

from raypipe.distributed import ray_private
from raypipe.distributed.actor import fallback_topic
from raypipe.distributed.batch.sizing import PoolSize
from raypipe.distributed.capacity import Capacity, own_node_id
from raypipe.distributed.waiting import NodeWait
from raypipe.errors import WarnOnce
from raypipe.shards.receipts import Receipt

_POLL_SECONDS = 2
_CLIPS_TO_JUDGE_BY = 100


class PoolWatch:
    """Warns of each thing once.

    Args:
        pool: The pool's plan.
        clips: How many the pool is to load.
        tally: The handle of the actor to which the others send their warnings at once, or None.
    """

    def __init__(self, pool: PoolSize, clips: int, tally: Any) -> None:
        self.warn_once = WarnOnce()
        self._pool, self._clips, self._tally = pool, clips, tally
        self._wait, self._polled_at = NodeWait(pool.request), -float("inf")
        self._asked_tally: Any = None
        self._seen_nodes: set[str] = set()
        self._on_nvdec, self._fallbacks = 0, Counter[str]()

    def poll(self) -> None:
        """Raise `JobError` if the pool has had no node for too long. Most calls do nothing."""
        if time.monotonic() < self._polled_at + _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        capacity = Capacity.read()
        self._wait.check(has_node=capacity.room(self._pool.request) > 0)
        for node in capacity.nodes:
            if node["NodeID"] not in self._seen_nodes:
                self._seen_nodes.add(node["NodeID"])
                self._check_cores(node)
        if self._tally:
            self._collect_warnings()

    def _check_cores(self, node: dict[str, Any]) -> None:
        engines = self._pool.engines_on(node["Resources"])
        cores = node["Resources"].get("CPU", 0)  # A node may declare none, to keep other work away.
        if engines and node["NodeID"] == own_node_id():  # For `hybrid`, it may declare too many.
            allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
            cores = min(ray_private.local_cores(), len(allowed) or cores)
        if 0 < cores < engines:
            message = (
                f"{node['NodeManagerHostname']} may have too few cores to feed its NVDEC engines: "
                f"{cores:g} for {engines}. Demuxing, audio and writing take about half a core for "
                "each engine at 720p, and one and a half at 360p"
            )
            self.warn_once({f"{cores} cores for {engines} engines": message})

    def _collect_warnings(self) -> None:
        """Never wait for the tally, as this runs on the thread that hands out the shards."""
        if self._asked_tally is not None:
            try:
                self.warn_once(ray.get(self._asked_tally, timeout=0))
            except ray.exceptions.GetTimeoutError:
                return
            except ray.exceptions.RayError:
                self._tally = None  # The warnings still come with each finished shard.
                return
        self._asked_tally = self._tally.warnings.remote()

    def count(self, receipt: Receipt) -> None:
        """Warn if NVDEC has left most clips to the CPU. A hybrid pool's CPU actors do not count."""
        self._on_nvdec += receipt.decoders.get("nvdec", 0)
        self._fallbacks.update(receipt.fallbacks)
        fell_back = self._fallbacks.total()
        offered = fell_back + self._on_nvdec
        if fell_back > self._on_nvdec and offered >= min(_CLIPS_TO_JUDGE_BY, self._clips / 2):
            ((reason, _),) = self._fallbacks.most_common(1)
            message = f"most files fall back to the CPU: {fell_back:,} of {offered:,} so far"
            self.warn_once({fallback_topic(reason): f"{message}, mainly as {reason}"})
