"""Waits for nodes: says why the autoscaler gives none, and gives up after a stated time."""

import os
import re
import time
from contextlib import suppress
from typing import Any

from raypipe.distributed import ray_private
from raypipe.errors import JobError, WarnOnce
from raypipe.limits import seconds_from

_DEFAULT_WAIT_SECONDS = 1200  # A new GPU node has to boot, and to pull an image of gigabytes.
_QUIET_SECONDS = 60
_LOG_TAIL_BYTES = 1 << 20
_MAX_REASON_CHARACTERS = 400
_LOGGED_FAILURE = re.compile(
    r"Failed to launch \d+ nodes of type (?P<kind>\S+): (?P<refusal>.*)"
    r"|Ray installation failed on instance \S+: (?P<setup>.*)"
)


def node_wait_seconds() -> float:
    return seconds_from("RAYPIPE_NODE_WAIT_SECONDS", _DEFAULT_WAIT_SECONDS)


class NodeWait:
    """The time for which some work has had no node to run on. Call `check` now and then.

    Args:
        wanted: What the node has to offer, for messages.
    """

    def __init__(self, wanted: object) -> None:
        self._wanted, self._limit_seconds = wanted, node_wait_seconds()
        self._since, self._created_at = time.monotonic(), int(time.time())
        self._log = _AutoscalerLog()
        self._reasons: dict[str, str] = {}
        """The latest failure of each type of node."""
        self._warn_once = WarnOnce()

    def check(self, has_node: bool) -> None:
        """Warn of launches that fail. Raise `JobError` once there has been no node for too long."""
        status = ray_private.cluster_status()
        state = status.autoscaling_state if status else None
        self._note_failures(state)
        limit = f"{self._limit_seconds:g} s (RAYPIPE_NODE_WAIT_SECONDS)"
        outlook = "going on with the nodes that there are" if has_node else f"waiting up to {limit}"
        self._warn_once({kind: f"{reason}; {outlook}" for kind, reason in self._reasons.items()})
        if has_node:
            self._since = time.monotonic()
            return
        waited_seconds = time.monotonic() - self._since
        if waited_seconds > self._limit_seconds:
            raise JobError(f"no node with {self._wanted} came within {limit}: {self._why(state)}")
        if waited_seconds > _QUIET_SECONDS and not self._reasons:
            message = f"no node has {self._wanted} yet: {self._why(state)}; {outlook}"
            self._warn_once({f"waiting since {self._since}": message})

    def _note_failures(self, state: Any) -> None:
        self._log.read_on()
        for failure in state.failed_instance_requests if state else ():
            if failure.failed_ts >= self._created_at:  # Ray keeps them for a day.
                kind, reason = failure.ray_node_type_name, failure.reason.rstrip(": ")
                # Except on Kubernetes, the status lacks the cloud's own words. The log has them.
                reason = self._log.refusals.get(kind) or f"{reason}; see the head's monitor.log"
                self._reasons[kind] = f"the autoscaler cannot start a node of type {kind}: {reason}"
        if self._log.setup_failure:
            self._reasons[""] = f"a new node fails to start Ray: {self._log.setup_failure}"

    def _why(self, state: Any) -> str:
        reasons = list(self._reasons.values())
        if state and state.pending_instances:
            node = state.pending_instances[0]
            reasons.append(
                f"a node of type {node.ray_node_type_name} is not up ({node.details}); "
                "on Kubernetes, `kubectl describe pod` says why"
            )
        elif state and state.pending_instance_requests and not reasons:
            kind = state.pending_instance_requests[0].ray_node_type_name
            reasons.append(f"the request for a node of type {kind} has no answer")
        return "; ".join(reasons) or "none is being started; see `ray status`"


class _AutoscalerLog:
    """The failures that the autoscaler logs from now on. Only a driver on the head sees them."""

    def __init__(self) -> None:
        self._path, self._offset = ray_private.autoscaler_log(), 0
        with suppress(OSError):
            self._offset = os.path.getsize(self._path)
        self.refusals: dict[str, str] = {}
        """By type of node."""
        self.setup_failure = ""

    def read_on(self) -> None:
        try:
            with open(self._path, "rb") as file:
                size_bytes = file.seek(0, os.SEEK_END)
                start = self._offset if self._offset <= size_bytes else 0  # It has been rotated.
                start = file.seek(max(start, size_bytes - _LOG_TAIL_BYTES))
                lines = file.read().rpartition(b"\n")[0]
        except OSError:
            return
        self._offset = start + len(lines)
        for found in _LOGGED_FAILURE.finditer(lines.decode(errors="replace")):
            if found["kind"]:
                self.refusals[found["kind"]] = found["refusal"][:_MAX_REASON_CHARACTERS]
            else:
                self.setup_failure = found["setup"][:_MAX_REASON_CHARACTERS]
