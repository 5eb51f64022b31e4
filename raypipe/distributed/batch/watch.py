"""What the driver looks out for while its pool works: a lack of nodes or cores, and warnings."""

import os
import time
from typing import Any

import ray

from raypipe.distributed import ray_private
from raypipe.distributed.batch.sizing import PoolSize
from raypipe.distributed.capacity import Capacity, own_node_id
from raypipe.distributed.waiting import NodeWait
from raypipe.errors import WarnOnce
from raypipe.worker.executor import FIRST_CLIPS

_POLL_SECONDS = 2


class PoolWatch:
    """Is polled by Ray Data's scheduling thread.

    Args:
        pool: The pool's plan.
        warn_once: Shows the warnings.
        tally: The handle of the actor to which the others send their warnings at once, or None.
    """

    def __init__(self, pool: PoolSize, warn_once: WarnOnce, tally: Any) -> None:
        self._pool = pool
        self._warn_once = warn_once
        self._tally = tally
        self._wait = NodeWait(pool.request)
        self._polled_at = -float("inf")
        self._asked_tally: Any = None
        self._seen_nodes: set[str] = set()
        self._has_node = True
        self._has_actor = False

    def stage(self) -> str:
        """Say what the pool's first clip is waiting for. Any thread may call this."""
        if self._has_actor:
            return FIRST_CLIPS
        if self._has_node:
            return "Waiting for the actors to start"
        return f"Waiting for a node with {self._pool.request}"

    def poll(self, has_actor: bool) -> None:
        """Raise `JobError` if the pool has had no node for too long. Most calls do nothing."""
        self._has_actor = has_actor
        if time.monotonic() < self._polled_at + _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        capacity = Capacity.read()
        self._has_node = capacity.room(self._pool.request) > 0
        self._wait.check(self._has_node)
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
            self._warn_once({f"{cores} cores for {engines} engines": message})

    def _collect_warnings(self) -> None:
        """Never wait for the tally, as this runs on the thread that hands out the shards."""
        if self._asked_tally is not None:
            try:
                self._warn_once(ray.get(self._asked_tally, timeout=0))
            except ray.exceptions.GetTimeoutError:
                return
            except ray.exceptions.RayError:
                self._tally = None  # The warnings still come with each finished shard.
                return
        self._asked_tally = self._tally.warnings.remote()
