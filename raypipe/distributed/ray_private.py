"""Spares an embedded Ray the three actors with which Ray Data serves a cluster.

They feed the dashboard, ask the autoscaler for nodes, and track which node an actor is on. With
one node and no dashboard that is of no use, and they take a third of the processor time that a
job needs to start. Ray has no switch for them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest.mock import patch

import ray
from ray.data import ExecutionResources

_TESTED_RAY = "2.61."
_OPERATOR = "execution.operators.actor_pool_map_operator"


class _Nobody:
    """Stands for an actor whose answers no one reads."""

    def __getattr__(self, method: str) -> Self:
        if method.startswith("_"):  # pickle looks for its hooks
            raise AttributeError(method)
        return self

    def remote(self, *arguments: Any, **keywords: Any) -> None:
        pass


class _FixedCluster:
    """Stands for Ray Data's `ClusterAutoscaler`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._total = ExecutionResources.from_resource_dict(ray.cluster_resources())

    def get_total_resources(self) -> Any:
        return self._total

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass


@contextmanager
def without_helper_actors() -> Iterator[None]:
    """These names are private, so any Ray but the tested one is left as it is."""
    stand_ins = {
        "stats.get_or_create_stats_actor": _Nobody,
        "execution.streaming_executor.create_cluster_autoscaler": _FixedCluster,
        f"{_OPERATOR}.get_or_create_actor_location_tracker": _Nobody,
        f"{_OPERATOR}.get_actor_locations": lambda actors: {},
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items() if ray.__version__.startswith(_TESTED_RAY) else ():
            stack.enter_context(patch(f"ray.data._internal.{name}", stand_in))
        yield
