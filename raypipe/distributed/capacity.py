"""What a Ray cluster has now, and what its autoscaler can add."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.distributed.ray_private import cluster_status
from raypipe.distributed.waiting import NodeWait

NVDEC = "nvdec"
"""The custom resource with which a node declares the engines of all its GPUs."""
_SILENCE_SECONDS = 45
_POLL_SECONDS = 0.5


class Capacity(NamedTuple):
    nodes: list[dict[str, Any]]
    """The live ones, as `ray.nodes()` gives them."""
    autoscales: bool

    @classmethod
    def read(cls) -> Self:
        # Only nodes that version 2 of the autoscaler manages have an instance id.
        status = cluster_status()
        states = status.cluster_resource_state.node_states if status else []
        autoscales = any(state.instance_id for state in states)
        return cls([node for node in ray.nodes() if node["Alive"]], autoscales)

    def total(self, name: str) -> float:
        return float(sum(node["Resources"].get(name, 0) for node in self.nodes))

    def room(self, request: Mapping[str, float]) -> float:
        """Return how many actors with this request the live nodes would hold if they were idle."""
        return sum(_room(node["Resources"], request) for node in self.nodes)

    def can_get(self, request: Mapping[str, float]) -> bool:
        """Whether a node has these resources, or will.

        The autoscaler does not tell which nodes it knows, so this asks it for one, and watches.

        Raises:
            JobError: The autoscaler knows such a node, but none came within `node_wait_seconds`.
        """
        if self.room(request) or not self.autoscales:
            return bool(self.room(request))
        wanted = {name: amount for name, amount in request.items() if amount}
        trial = ray.remote(**actor_options(request))(lambda: None).remote()
        asked_at, wait = time.monotonic(), NodeWait(wanted)
        try:
            while not ray.wait([trial], timeout=_POLL_SECONDS)[0]:
                state = cluster_status().autoscaling_state
                refused = state.infeasible_resource_requests
                if any(dict(each.resources_bundle) == wanted for each in refused):
                    return False
                is_silent = not state.last_seen_cluster_resource_state_version
                if is_silent and time.monotonic() > asked_at + _SILENCE_SECONDS:
                    return False  # the nodes have instance ids, and yet no autoscaler runs
                # A node that has come may take long to install the job's packages.
                wait.check(has_node=self.read().room(request) > 0)
            ray.get(trial)
        except ray.exceptions.TaskUnschedulableError:
            return False
        finally:
            cancel_unfinished([trial])
        return True


def wait_for_any(tasks: list[Any], request: Mapping[str, float]) -> tuple[list[Any], list[Any]]:
    """Do as `ray.wait` does, but raise `JobError` if for too long no node can run the tasks."""
    wait = NodeWait(dict(request))
    while not (found := ray.wait(tasks, timeout=_POLL_SECONDS))[0]:
        wait.check(has_node=Capacity.read().room(request) > 0)
    return found


def cancel_unfinished(tasks: list[Any]) -> None:
    """Cancelling a task that has just ended can make Ray abort this process, so those are left."""
    for task in ray.wait(tasks, num_returns=len(tasks), timeout=0)[1] if tasks else ():
        ray.cancel(task)


def _room(resources: Mapping[str, float], request: Mapping[str, float]) -> float:
    fits = (resources.get(name, 0) / amount + 1e-6 for name, amount in request.items() if amount)
    least = min(fits, default=math.inf)
    return least if least == math.inf else math.floor(least)


def actor_options(request: Mapping[str, float]) -> dict[str, Any]:
    """Convert resources such as {"CPU": 1} to the keywords that `ray.remote` takes."""
    custom = {name: amount for name, amount in request.items() if name not in ("CPU", "GPU")}
    options = {"num_cpus": request.get("CPU", 0), "num_gpus": request.get("GPU", 0)}
    return options | ({"resources": custom} if custom else {})


def on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def own_node_id() -> str:
    node_id: str = ray.get_runtime_context().get_node_id()
    return node_id


def own_resources() -> dict[str, float]:
    here = own_node_id()
    return next(dict(node["Resources"]) for node in ray.nodes() if node["NodeID"] == here)
