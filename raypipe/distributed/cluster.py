"""Joins the Ray cluster that a job was submitted to, or starts one that stays on this machine."""

import atexit
import gc
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine
from raypipe.errors import JobError
from raypipe.worker.preflight import check_address

_OBJECT_STORE_BYTES = 256 << 20  # in a batch job, only rows and receipts pass through it
# A client keeps the first token it reads, so every embedded Ray of this process shares one.
_TOKEN = secrets.token_hex(32)


def cluster_address(job: Job) -> str | None:
    """Where to connect: "" if this process is connected already, None to start an embedded Ray."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return ""
    address = job.address or os.environ.get("RAY_ADDRESS")  # `ray job submit` sets it
    return address if address and address != "local" else None


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports make many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _quiet_loggers() -> Iterator[None]:
    with _collector_paused():
        import ray.data  # noqa: F401 - which sets its loggers up, once

    loggers = [logging.getLogger(name) for name in ("ray", "ray.data", "ray.data.exceptions")]
    levels = {
        handler: handler.level
        for logger in loggers
        for handler in logger.handlers
        if isinstance(handler, logging.StreamHandler)
    }
    for handler in levels:
        handler.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


@contextmanager
def _stderr_closed() -> Iterator[None]:
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Puts the handlers back afterwards, too. Ray's own answers SIGTERM with a stack trace."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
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
    with _environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}), _stderr_closed():
        ray.init(address, log_to_driver=False, configure_logging=False, **options)


@contextmanager
def ray_session(job: Job, machine: Machine | None, for_training: bool = False) -> Iterator[None]:
    """Connected to Ray within the block. What this starts, it also stops.

    `machine` describes this one, for an embedded Ray. A trainer's workers print what they like.
    """
    address = cluster_address(job)
    with ExitStack() as stack:
        if address is None:
            closed = {
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: bind to loopback
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": _TOKEN,
            }
            stack.enter_context(_environment(closed))
        with _collector_paused():
            import ray

        if address is None:
            _start_embedded(stack, job, machine, for_training)
        elif address:
            stack.callback(ray.shutdown)
            try:
                _init(address, job.ray_logs or for_training)
            except (ConnectionError, ray.exceptions.AuthenticationError) as error:
                cause = " ".join(str(error).split())
                raise JobError(f"cannot join the Ray cluster at {address}: {cause}") from None
        if not job.ray_logs and not for_training:
            stack.enter_context(_quiet_loggers())
        yield


@contextmanager
def _without(services: list[str]) -> Iterator[None]:
    """`ray.init` has no switch for these methods of its node, each of which starts a process."""
    from unittest.mock import patch

    from ray._private.node import Node

    with ExitStack() as stack:
        for name in services:
            stack.enter_context(patch.object(Node, name, lambda *_, **__: None, create=True))
        yield


def connect_until_exit(job: Job) -> None:
    """For training, where Ray must outlast the call that needs it."""
    if (address := cluster_address(job)) != "":
        check_address(address)
        stack = ExitStack()
        stack.enter_context(ray_session(job, None, for_training=True))
        atexit.register(stack.close)


def _start_embedded(
    stack: ExitStack, job: Job, machine: Machine | None, for_training: bool
) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    # Ray reads the loopback switch when it is imported, which the caller may have done already.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    options: dict[str, Any] = {}
    if not for_training:
        assert machine is not None
        options = {"num_gpus": machine.gpus, "object_store_memory": _OBJECT_STORE_BYTES}
        if job.hybrid:
            engines = machine.gpus * (job.engines_per_gpu or machine.engines)
            options["num_cpus"] = max(engines, ray._private.utils.get_num_cpus())

    is_quiet = not (job.ray_logs or for_training)
    environment = {} if for_training else {"OPENBLAS_NUM_THREADS": "1"}
    # One node needs neither an autoscaler nor a dashboard, and they slow its start.
    services = ["start_monitor", "start_api_server", *["start_log_monitor"] * is_quiet]
    if job.ray_logs or not hasattr(Node, "start_api_server"):
        # Even with reports off, the dashboard's process asks the cloud metadata addresses where it
        # runs, unless this file is in its home. It looks after `init` has returned.
        services = []
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="raypipe-home-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        real_home = os.path.expanduser("~")
        # Packages installed for the user must still be found from the other home.
        user_base = os.environ.get("PYTHONUSERBASE", os.path.join(real_home, ".local"))
        environment |= {"HOME": home, "PYTHONUSERBASE": user_base}
        options["runtime_env"] = {"env_vars": {"HOME": real_home}}  # actors need its credentials
    stack.callback(ray.shutdown)
    # Interrupted halfway, a start would leave processes that nothing stops.
    with _signals_deferred(), _environment(environment), _without(services):
        _init("local", not is_quiet, include_dashboard=False, **options)
