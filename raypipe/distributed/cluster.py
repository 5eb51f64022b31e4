"""Joins the Ray cluster that a job was submitted to, or starts one that stays on this machine."""

import atexit
import importlib
import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine, describe_machine_from_outside
from raypipe.distributed import quiet, ray_private
from raypipe.distributed.fork_server import fork_server
from raypipe.errors import JobError
from raypipe.manifest.collector import collector_paused

_CONNECT_SECONDS = 20
_OBJECT_STORE_BYTES = 256 << 20  # in a batch job, only rows and receipts pass through it
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
_ACTOR_MODULES = (
    "raypipe.distributed.batch.pool",
    "raypipe.job.shard_task",
    *ray_private.LATE_IMPORTS,
)
_PREEMPTION_WATCHER = "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"
_CLOSED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this binds Ray to loopback.
    "RAY_AUTH_MODE": "token",
    # A client keeps the first token it reads, so every embedded Ray of this process shares one.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def cluster_address(setting: str | None) -> str | None:
    """Return where to connect: "" if already connected, or None to start an embedded Ray."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return ""
    address = setting or os.environ.get("RAY_ADDRESS")  # `ray job submit` sets it
    return address if address and address != "local" else None


def check_address(address: str | None) -> None:
    """Raise `JobError` for a dead HOST:PORT, which Ray would go on trying for many minutes."""
    if found := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address or ""):
        try:
            socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()
        except OSError as error:
            raise JobError(f"no Ray cluster answers at {address}: {error}") from None


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _import(module: str) -> Any:
    """Import with the garbage collector paused, as imports make many objects and no garbage."""
    with collector_paused():
        return importlib.import_module(module)


def _import_actor_modules() -> None:
    for module in _ACTOR_MODULES:
        _import(module)


def _show_only(stack: ExitStack, level: int) -> None:
    _import("ray.data")  # It sets its loggers up, once.
    quiet.raise_console_level(stack, level)


@contextmanager
def _signals_deferred(*numbers: int) -> Iterator[None]:
    """Hold back these signals, then restore our handlers. Ray's would print a stack trace."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {each: signal.signal(each, lambda got, _: caught.append(got)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])


def _init(address: str, ray_logs: bool, **options: Any) -> None:
    import ray

    if ray_logs:
        ray.init(address, **options)
        return
    # Ray's C++ side prints a false alarm about every Ray Data actor's arguments. The only way to
    # stop that is this level, and it announces the level.
    with _environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}), quiet.stderr_closed():
        ray.init(address, log_to_driver=False, configure_logging=False, **options)


@contextmanager
def ray_session(job: Job, machine: Machine | None, for_training: bool = False) -> Iterator[None]:
    """Stay connected to Ray within the block. What this starts, it also stops.

    `machine` describes this one, for an embedded Ray. For training, Ray goes on showing its
    warnings, its errors and what its workers print, as it also runs the user's own work.
    """
    address, show_logs = cluster_address(job.address), job.ray_logs or for_training
    with ExitStack() as stack:
        if address is None:
            _start_embedded(stack, job, machine, for_training)
        elif address:
            ray = _import("ray")
            stack.callback(ray.shutdown)
            try:
                with _signals_deferred(signal.SIGTERM):  # Ctrl-C may still end a slow attempt.
                    _init(address, show_logs)
            except (ConnectionError, ray.exceptions.AuthenticationError) as error:
                cause = " ".join(str(error).split())
                raise JobError(f"cannot join the Ray cluster at {address}: {cause}") from None
        if not show_logs:
            _show_only(stack, logging.CRITICAL + 1)
        yield


def connect_until_exit(job: Job, machine: Machine | None = None) -> None:
    """Connect to Ray for training, where it must outlast the call that needs it."""
    if (address := cluster_address(job.address)) != "":
        check_address(address)
        stack = ExitStack()
        stack.enter_context(ray_session(job, machine, for_training=True))
        atexit.register(stack.close)


def connect(address: str | None = None) -> None:
    """Connect this process to Ray until it exits, as `read_clips` and `stream` do by themselves.

    Call it before you build a Ray Dataset of your own. Ray would otherwise start with its defaults,
    which listen on outside addresses and report usage. If the process is connected already, this
    does nothing.

    Args:
        address: The cluster to join, as `ray.init` takes it. The default is `RAY_ADDRESS`. With
            neither, or with "local", this starts a Ray that listens on loopback only.

    Raises:
        JobError: No cluster answers at the address, or it refuses this process's token.

    Example:
        ```python
        import ray.data

        import raypipe

        raypipe.connect()
        rows = ray.data.from_items([{"path": "a.mp4"}, {"path": "b.mp4"}])
        print(raypipe.read_clips(rows).take(1)[0]["video"].shape)
        ```
    """
    job = Job(manifest="none", address=address)
    is_embedded = cluster_address(address) is None
    connect_until_exit(job, describe_machine_from_outside() if is_embedded else None)


def _start_embedded(
    stack: ExitStack, job: Job, machine: Machine | None, for_training: bool
) -> None:
    show_logs = job.ray_logs or for_training
    is_quiet = for_training and not job.ray_logs and not quiet.has_logging_settings()
    stack.enter_context(_environment(_CLOSED))
    worker_prefix = None
    # A Ray for training goes on to run the user's own tasks, which may need all of it.
    if not show_logs and ray_private.can_start_bare():
        with _environment(_ONE_THREAD):  # It comes first, to do its imports while Ray starts.
            worker_prefix = stack.enter_context(fork_server(_ACTOR_MODULES))
    ray = _import("ray")
    ray_private.bind_to_loopback(stack)
    options: dict[str, Any] = {}
    environment: dict[str, str] = {}
    if is_quiet and _PREEMPTION_WATCHER not in os.environ:
        # Nothing drains this node, and Ray Train's actor that watches for it logs a false alarm.
        environment[_PREEMPTION_WATCHER] = "0"
    if machine:
        if not for_training:
            options = {"num_gpus": machine.gpus, "object_store_memory": _OBJECT_STORE_BYTES}
            environment |= _ONE_THREAD
        elif machine.gpus:  # Otherwise Ray finds any GPUs that only a model will use.
            options = {"num_gpus": machine.gpus}
        if job.hybrid:
            engines = machine.gpus * (job.engines_per_gpu or machine.engines)
            options["num_cpus"] = max(engines, ray_private.local_cores())

    with ExitStack() as starting:
        if worker_prefix:
            ray_private.start_bare(starting, worker_prefix, meanwhile=_import_actor_modules)
        if ray_private.is_tested_ray() and not job.ray_logs:
            ray_private.skip_services(starting, keep_log_monitor=show_logs)
        else:
            # Even with reports off, the dashboard's process asks the cloud metadata addresses where
            # it runs, unless this file is in its home. It looks after `init` has returned.
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="raypipe-home-"))
            Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
            real_home = os.path.expanduser("~")
            # Packages installed for the user must still be found from the other home.
            user_base = os.environ.get("PYTHONUSERBASE", os.path.join(real_home, ".local"))
            environment |= {"HOME": home, "PYTHONUSERBASE": user_base}
            options["runtime_env"] = {"env_vars": {"HOME": real_home}}  # for actors' credentials
        if is_quiet:
            _show_only(stack, logging.WARNING)
        stack.callback(ray.shutdown)
        # A start that is interrupted halfway would leave processes that nothing stops.
        with _signals_deferred(signal.SIGINT, signal.SIGTERM), _environment(environment):
            _init("local", show_logs, include_dashboard=False, **options)
    if is_quiet:
        quiet.use_up_false_alarm()
    if for_training:
        ray_private.prepare_for_train(stack)
