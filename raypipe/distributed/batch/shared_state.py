"""The small actor beside a `read_clips` pool. It imports little, so that it starts soon."""

from typing import Any, NamedTuple

import ray

from raypipe.distributed.capacity import on_node, own_node_id
from raypipe.manifest import Manifest


class FailureCount(NamedTuple):
    failed: int
    rows: int
    """The manifest's length, or for a Dataset the clips seen so far."""
    is_whole_manifest: bool


class SharedState:
    """An actor that holds what all of a pool's actors need to know together.

    Args:
        manifest_rows: The manifest's length, or 0 for a Dataset, whose length is not known.
    """

    def __init__(self, manifest_rows: int) -> None:
        self._manifest_rows = manifest_rows
        self._failed_keys: set[str] = set()
        self._clips_seen = 0
        self._clips_failed = 0
        self._candidates = Manifest({"key": [], "path": []})

    def count(self, clips: int, failed_keys: list[str]) -> FailureCount:
        """Add a task's clips, and return the totals."""
        if self._manifest_rows:
            # A manifest's keys are unique, so a row that fails in every pass is counted once.
            self._failed_keys.update(failed_keys)
            return FailureCount(len(self._failed_keys), self._manifest_rows, is_whole_manifest=True)
        self._clips_seen += clips
        self._clips_failed += len(failed_keys)
        return FailureCount(self._clips_failed, self._clips_seen, is_whole_manifest=False)

    def offer_candidates(self, rows: Manifest) -> None:
        if not self._candidates:
            self._candidates = rows

    def candidates(self) -> Manifest:
        """Return some rows, of which a good one can show what a sample looks like."""
        return self._candidates


def start_shared_state(manifest_rows: int) -> Any:
    """Start it beside the driver, where no lost worker node can take it along."""
    options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
    options["scheduling_strategy"] = on_node(own_node_id())
    return ray.remote(SharedState).options(**options).remote(manifest_rows)
