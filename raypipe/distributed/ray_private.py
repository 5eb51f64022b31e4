"""Everything that raypipe uses of Ray's private side. Check this module when Ray is upgraded.

What only saves time is done on the tested Ray alone, and any other Ray takes the public way. What
has no public way is tried, and names the tested version if it fails. Ray is imported inside the
functions, as it reads its environment when it is imported.
"""

import copy
import functools
import os
import pkgutil
import subprocess
import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import metadata
from types import SimpleNamespace
from typing import Any, Self

from raypipe.errors import JobError, warn

TESTED_RAY = "2.61"
_POOL_OPERATOR = "execution.operators.actor_pool_map_operator"
_SERVICES = "ray._private.services"
_AGENT_PORTS = (
    "metrics-agent-port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
LATE_IMPORTS = ("ray.data._internal.issue_detection", "pyarrow.json", "pydantic.v1")
"""What the tested Ray imports on first use, in a job's driver and in each of its actors."""
_warn_once = functools.cache(warn)


def is_tested_ray() -> bool:
    return metadata.version("ray").startswith(f"{TESTED_RAY}.")


def _changed(what: str) -> str:
    return f"Ray {metadata.version('ray')} has changed {what} since the tested {TESTED_RAY}"


def _replace(stack: ExitStack, name: str, value: Any) -> None:
    """Give one of Ray's names, as in "module:attribute", another value until `stack` is closed."""
    owner_name, _, attribute = name.rpartition(":")
    owner = pkgutil.resolve_name(owner_name)
    stack.callback(setattr, owner, attribute, getattr(owner, attribute))
    setattr(owner, attribute, value)


def bind_to_loopback(stack: ExitStack) -> None:
    """Keep an embedded Ray on loopback, even if Ray was imported before its variable was set."""
    try:
        _replace(stack, "ray._private.ray_constants:ENABLE_RAY_CLUSTER", False)
    except (ImportError, AttributeError):
        cause = _changed("how it is kept on this machine")
        raise JobError(
            f"{cause}. Install that, or start Ray yourself and give its address"
        ) from None


def skip_services(stack: ExitStack, keep_log_monitor: bool) -> None:
    """Have `ray.init` start no autoscaler and no dashboard. Call it on the tested Ray only.

    One node needs neither, they double the time that Ray takes to start, and there is no switch.
    """
    for service in ("monitor", "api_server", "log_monitor"):
        if service != "log_monitor" or not keep_log_monitor:
            _replace(stack, f"ray._private.node.Node:start_{service}", _do_nothing)


def can_start_bare() -> bool:
    """Whether `start_bare` would do. Either variable gives the workers a runtime environment."""
    has_runtime_env = {"RAY_RUNTIME_ENV_HOOK", "RAY_JOB_CONFIG_JSON_ENV_VAR"} & os.environ.keys()
    return sys.platform == "linux" and is_tested_ray() and not has_runtime_env


def start_bare(stack: ExitStack, worker_prefix: list[str], meanwhile: Callable[[], None]) -> None:
    """Have `ray.init` start a node without its two agents, which it would wait seconds for.

    One exports metrics, which nobody can read without an embedded Ray's token. The other installs
    runtime environments, so no task or actor on this node may ask for one.

    Args:
        stack: Keep it open during `ray.init`.
        worker_prefix: Goes between Python and the workers' script.
        meanwhile: Is called while the node starts, for which `ray.init` would only wait.
    """
    start_process = pkgutil.resolve_name(f"{_SERVICES}:start_ray_process")
    start_processes = pkgutil.resolve_name("ray._private.node:Node.start_ray_processes")

    def start(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "raylet":
            command = _bare_raylet_command(command, worker_prefix)
            lifeline = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
            options["env_updates"] = (options.get("env_updates") or {}) | lifeline
        return start_process(command, process_type, **options)

    def start_node(node: Any) -> None:
        start_processes(node)
        meanwhile()

    _replace(stack, f"{_SERVICES}:start_ray_process", start)
    _replace(stack, "ray._private.node.Node:start_ray_processes", start_node)
    # This imports all that the agents need, only to see whether it is installed.
    _replace(stack, "ray._private.utils:get_dashboard_dependency_error", _do_nothing)
    # Under `uv run`, Ray would copy the working folder and build the environment again.
    _replace(stack, "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def _bare_raylet_command(command: list[str], worker_prefix: list[str]) -> list[str]:
    """Of a flag that is given twice, the raylet takes the last."""
    (worker_flag,) = (each for each in command if each.startswith("--python_worker_command="))
    ray_folder = pkgutil.resolve_name(f"{_SERVICES}:RAY_PATH")
    script = os.path.join(ray_folder, "_private", "workers", "default_worker.py")
    quoted = subprocess.list2cmdline
    # The raylet insists on agents, and ends if one does. These just wait for its pipe to close.
    idle = quoted([sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"])
    return [
        *command,
        worker_flag.replace(quoted([script]), quoted([*worker_prefix, script])),
        "--num_prestart_python_workers=0",  # `ray.init` would wait for one on every core.
        f"--dashboard_agent_command={idle}",
        f"--runtime_env_agent_command={idle}",
        *(f"--{port}=-1" for port in _AGENT_PORTS),  # This is Ray's mark for an absent service.
    ]


def _do_nothing(*arguments: Any, **keywords: Any) -> None:
    pass


class _AbsentActor:
    """Stands for the handle of an actor whose answers no one reads."""

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):  # pickle looks for its hooks
            raise AttributeError(method)
        return SimpleNamespace(remote=_do_nothing)


def _fixed_cluster(*arguments: Any, **keywords: Any) -> Any:
    """Return what stands for Ray Data's `ClusterAutoscaler` on a cluster that cannot grow."""
    import ray.data

    total = ray.data.ExecutionResources.from_resource_dict(ray.cluster_resources())
    idle = dict.fromkeys(("try_trigger_scaling", "on_executor_shutdown"), _do_nothing)
    return SimpleNamespace(get_total_resources=lambda: total, **idle)


def skip_helper_actors(stack: ExitStack) -> None:
    """Spare an embedded Ray the three actors with which Ray Data serves a cluster.

    They feed the dashboard, ask the autoscaler for nodes, and track which node an actor is on. With
    one node and no dashboard that is of no use, and they take a third of a job's start-up.
    """
    if not is_tested_ray():
        return
    replacements: dict[str, Any] = {
        "stats:get_or_create_stats_actor": _AbsentActor,
        # Only the first of those actors reads this description of the plan.
        "execution.streaming_executor:TopologyMetadata": SimpleNamespace(
            create_topology_metadata=_do_nothing
        ),
        "execution.streaming_executor:create_cluster_autoscaler": _fixed_cluster,
        f"{_POOL_OPERATOR}:get_or_create_actor_location_tracker": _AbsentActor,
        f"{_POOL_OPERATOR}:get_actor_locations": lambda actors: {},
    }
    for name, value in replacements.items():
        _replace(stack, f"ray.data._internal.{name}", value)


def prepare_for_train(stack: ExitStack) -> None:
    """Keep Ray Train's helper actors from printing tracebacks on an embedded Ray that is up."""
    if not is_tested_ray():
        return
    # Ray Train waits only 5 s for this actor, in which a busy machine cannot start it.
    coordinators = "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator"
    pkgutil.resolve_name(f"{coordinators}:get_or_create_autoscaling_coordinator")()
    # The cleaner's actor asks the dashboard about the controller, and there is no dashboard. It
    # dies after 40 s of trying, or at once if it finds a second Ray on the machine.
    with suppress(ImportError):  # Ray Train's own requirements may not be installed.
        idle = pkgutil.resolve_name("ray.train.v2._internal.execution.callback:ControllerCallback")
        trainers = "ray.train.v2.api.data_parallel_trainer"
        _replace(stack, f"{trainers}:PlacementGroupCleanerCallback", idle)


def disable_backpressure(context: Any) -> None:
    """Stop Ray Data from running one task at a time until it has learnt the cluster's size.

    A Ray that does not know this key ignores it.
    """
    context.set_config("backpressure_policies.enabled", [])


def repartition_without_cores(dataset: Any, rows_per_block: int, compute: Any) -> Any:
    """Cut a Dataset's blocks in tasks that reserve no core, for which Ray has no argument.

    On any other Ray they reserve one, and so wait while trainers hold them all.
    """
    cut = dataset.repartition(target_num_rows_per_block=rows_per_block)
    if is_tested_ray():
        vars(cut._logical_plan.dag).update(ray_remote_args={"num_cpus": 0}, compute=compute)
    return cut


_step_hooks: dict[str, Callable[[bool], None]] = {}


class _StepCallback:
    """Ray Data's `ExecutionCallback`. Its context is pickled, so it holds only its hook's name."""

    before_execution_starts = after_execution_succeeds = after_execution_fails = _do_nothing

    def __init__(self, name: str) -> None:
        self._name = name

    def on_execution_step(self, executor: Any) -> None:
        _step_hooks.get(self._name, _do_nothing)(_has_running_actor(executor))


def _has_running_actor(executor: Any) -> bool:
    try:
        return any(operator.get_actor_info().running for operator in executor._topology)
    except AttributeError:  # On another Ray, the progress bar only names one stage fewer.
        return True


def call_at_each_step(stack: ExitStack, context: Any, hook: Callable[[bool], None]) -> None:
    """Have Ray Data's scheduling thread call `hook`, whose error then ends the execution.

    Nothing else can end an execution that has not yet given its first block. The hook is told
    whether any of the execution's actors has started.
    """
    if not hasattr(context, "custom_execution_callback_classes"):
        warn(f"the wait for nodes has no limit, as {_changed('its execution callbacks')}")
        return
    _step_hooks[name := uuid.uuid4().hex] = hook
    stack.callback(_step_hooks.pop, name)
    others = context.custom_execution_callback_classes
    context.custom_execution_callback_classes = [*others, functools.partial(_StepCallback, name)]


def autoscaler_log() -> str:
    """Return the path that the autoscaler's log has if this node is the head, or else ""."""
    try:
        node = pkgutil.resolve_name("ray._private.worker:global_worker").node
        return os.path.join(node.get_logs_dir_path(), "monitor.log")
    except (ImportError, AttributeError):
        return ""


def local_cores() -> int:
    """Return the cores that Ray would give this machine, within a container's quota."""
    if not is_tested_ray():
        return os.cpu_count() or 1
    return int(pkgutil.resolve_name("ray._private.utils:get_num_cpus")())


def cluster_status() -> Any:
    """Return what `ray status` shows, or None if this Ray does not tell."""
    try:
        reply = pkgutil.resolve_name("ray.core.generated.autoscaler_pb2:GetClusterStatusReply")()
        client = pkgutil.resolve_name("ray._private.worker:global_worker").gcs_client
        reply.ParseFromString(client.get_cluster_status(60))
    except (ImportError, AttributeError, TypeError):
        if is_tested_ray():
            raise
        _warn_once(f"no nodes will be added, as {_changed('its autoscaler')}")
        return None
    return reply


class TrainDataset:
    """What Ray Train asks of a value in its `datasets`, apart from `streaming_split`."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.context = SimpleNamespace()  # Ray Train leaves options for Ray Data here.

    def set_name(self, name: str) -> None:
        self.name = name

    @classmethod
    def copy(cls, source: Self) -> Self:
        return copy.copy(source)

    def __getattr__(self, name: str) -> Any:
        cause = "a stream is no Ray Dataset"
        if not name.startswith("__") and not is_tested_ray():
            cause += f", or {_changed('what Ray Train asks of one')}"
        raise AttributeError(f"{name}: {cause}; use streaming_split() or iterator()")
