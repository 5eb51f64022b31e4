"""Chooses between NVDEC and the CPU, and what each actor asks Ray for."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import ray

from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine, describe_machine
from raypipe.distributed.capacity import (
    NVDEC,
    Capacity,
    actor_options,
    cancel_unfinished,
    on_node,
    wait_for_any,
)
from raypipe.distributed.placement import Placement, actors_per_gpu
from raypipe.errors import ConfigError, JobError
from raypipe.job.preflight import check_nvdec_is_optional

_PROBE_SECONDS = 300
_HEADROOM = 4
_PROBE_REQUEST = {"GPU": 0.01}


class PoolSize(NamedTuple):
    placement: Placement
    request: dict[str, float]
    """Each actor's resources."""
    actors: int
    """How many to start with."""
    max_actors: int
    headroom: int
    """How many actors to ask for, as a multiple of those at work."""
    reason: str
    engines_per_gpu: int = 0
    """On nodes that do not declare their engines. It is 0 where no actor has a GPU."""
    decoders_per_actor: int = 1

    def engines_on(self, resources: Mapping[str, float]) -> int:
        """Return how many of a node's engines the pool can put to work."""
        if self.placement == "cpu":
            return 0
        engines = resources.get(NVDEC) or resources.get("GPU", 0) * self.engines_per_gpu
        return int(min(engines, self.max_actors * self.decoders_per_actor))

    def describe(self) -> str:
        where = {"cpu": "the CPU", "hybrid": "NVDEC and the CPU"}.get(self.placement, "NVDEC")
        growth = ", and more as the cluster grows" if self.max_actors > self.actors else ""
        return f"Decoding on {where} ({self.reason}); actors: {self.actors}{growth}"


class _Choice(NamedTuple):
    placement: Placement
    request: dict[str, float]
    reason: str
    engines_per_gpu: int = 0


def _describe_cluster(capacity: Capacity, say: Callable[[str], None]) -> Machine:
    """Ask every GPU node, or have the autoscaler bring one up. Report the most engines found."""
    # The worker process ends after the call, and its CUDA context with it.
    probe = ray.remote(max_calls=1, **actor_options(_PROBE_REQUEST))(describe_machine)
    nodes = [node for node in capacity.nodes if node["Resources"].get("GPU")]
    if not nodes:
        say("Waiting for a GPU node")
        asked = [probe.remote()]
        try:
            machine: Machine = ray.get(wait_for_any(asked, _PROBE_REQUEST)[0][0])
        finally:
            cancel_unfinished(asked)
        return machine
    asked = [probe.options(scheduling_strategy=on_node(node["NodeID"])).remote() for node in nodes]
    try:
        machines = ray.get(asked, timeout=_PROBE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        cause = f"a node's GPUs were all busy for {_PROBE_SECONDS} s"
        raise JobError(f"{cause}; to decode beside trainers, declare `{NVDEC}` resources") from None
    for node, machine in zip(nodes, machines, strict=True):
        if machine.problem:
            return Machine(0, 0, f"on {node['NodeManagerHostname']}, {machine.problem}")
    gpus = sum(int(node["Resources"]["GPU"]) for node in nodes)
    return Machine(gpus, max(machine.engines for machine in machines), "")


def _choose(
    job: Job, local: Machine | None, capacity: Capacity, say: Callable[[str], None]
) -> _Choice:
    one_core = {"CPU": 1.0}
    if job.decoder == "cpu" or job.clip.frames == 0:
        reason = "as asked" if job.decoder == "cpu" else "the job reads no video"
        return _Choice("cpu", one_core, reason)
    has_gpu = bool(capacity.total("GPU") or capacity.total(NVDEC))
    if capacity.autoscales and not has_gpu:
        say("Asking the autoscaler for a GPU node")
    # NVDEC actors reserve no core: the engines bound the pool, however few cores there are.
    if capacity.total(NVDEC) or (not has_gpu and capacity.can_get({NVDEC: 1})):
        reason = f"the nodes' `{NVDEC}` resources"
        if job.hybrid:
            return _Choice("hybrid", one_core, reason)
        return _Choice("engine", {NVDEC: job.decoders_per_actor}, reason)
    is_bare_head = not (capacity.autoscales or has_gpu or capacity.total("CPU"))
    if local or capacity.can_get({"GPU": 1}) or (is_bare_head and job.decoder == "nvdec"):
        machine = local or _describe_cluster(Capacity.read(), say)
    elif is_bare_head:
        cause = "the cluster has no worker, and no autoscaler that can be asked for a GPU"
        raise ConfigError(f"{cause}; set decoder to nvdec or cpu")
    else:
        machine = Machine(0, 0, "the Ray cluster has no GPU")
    check_nvdec_is_optional(job, machine)
    if machine.problem:
        return _Choice("cpu", one_core, machine.problem)
    engines = job.engines_per_gpu or machine.engines
    reason = f"{machine.gpus} x {engines} engines"
    if job.hybrid:  # an NVDEC actor's audio takes about a core, too
        return _Choice("hybrid", one_core, reason, engines)
    share = 1 / actors_per_gpu(engines, job.decoders_per_actor)
    return _Choice("gpu", {"GPU": share}, reason, engines)


def size_pool(job: Job, local: Machine | None, tasks: int, say: Callable[[str], None]) -> PoolSize:
    """Plan one actor per NVDEC engine, or else per core. `local` is an embedded Ray's machine."""
    placement, request, reason, engines = _choose(job, local, Capacity.read(), say)
    capacity = Capacity.read()
    if (capacity.autoscales or placement == "engine") and not capacity.can_get(request):
        raise ConfigError(f"no node of this cluster can give an actor {request}")
    limit = min(tasks, job.max_actors or tasks)
    # Actors that do not fit yet are what makes the autoscaler add nodes.
    headroom = _HEADROOM if capacity.autoscales else 1
    actors = int(min(limit, headroom * max(1, capacity.room(request))))
    most = actors if local else limit
    return PoolSize(
        placement, request, actors, most, headroom, reason, engines, job.decoders_per_actor
    )
