"""What a Ray cluster has now, and what its autoscaler may add."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

NVDEC = "nvdec"
"""The custom resource with which a node declares the engines of all its GPUs."""


class Capacity(NamedTuple):
    nodes: list[dict[str, Any]]
    """The live ones, as `ray.nodes()` gives them."""
    node_types: list[tuple[dict[str, float], float]]
    """The resources of each kind of node that the autoscaler knows, and its most nodes."""

    @classmethod
    def read(cls) -> Self:
        # Ray has no public way to ask this, and Ray Data reads it from the same place.
        config = ray._private.state.state.get_cluster_config()
        node_types = [
            (dict(group.resources), math.inf if group.max_count < 0 else group.max_count)
            for group in (config.node_group_configs if config else ())
            if group.max_count
        ]
        return cls([node for node in ray.nodes() if node["Alive"]], node_types)

    def room_now(self, request: Mapping[str, float]) -> float:
        """How many actors that each ask for this fit the live nodes, were those empty."""
        return sum(_room(node["Resources"], request) for node in self.nodes)

    def room_at_most(self, request: Mapping[str, float]) -> float:
        rooms = ((_room(resources, request), most) for resources, most in self.node_types)
        return max(self.room_now(request), sum(room * most for room, most in rooms if room))

    def total_at_most(self, name: str) -> float:
        now = sum(node["Resources"].get(name, 0) for node in self.nodes)
        later = sum(each[name] * most for each, most in self.node_types if each.get(name))
        return float(max(now, later))


def _room(resources: Mapping[str, float], request: Mapping[str, float]) -> float:
    fits = (resources.get(name, 0) / amount + 1e-6 for name, amount in request.items() if amount)
    least = min(fits, default=math.inf)
    return least if least == math.inf else math.floor(least)


def actor_options(request: Mapping[str, float]) -> dict[str, Any]:
    """Resources by Ray's names, as the keywords that Ray takes."""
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
