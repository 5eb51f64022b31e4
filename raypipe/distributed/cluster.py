"""Joins the Ray cluster that a job was submitted to, or starts one that stays on this machine."""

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
from raypipe.errors import JobError

_OBJECT_STORE_BYTES = 256 << 20  # only manifest rows and receipts pass through it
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
def _quiet_loggers() -> Iterator[None]:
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
def ray_session(job: Job, local_gpus: int) -> Iterator[None]:
    """Connected to Ray within the block. What this starts, it also stops."""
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
        import ray

        if not job.ray_logs:
            stack.enter_context(_quiet_loggers())
        if address is None:
            _start_embedded(stack, local_gpus, job.ray_logs)
        elif address:
            stack.callback(ray.shutdown)
            try:
                _init(address, job.ray_logs)
            except (ConnectionError, ray.exceptions.AuthenticationError) as error:
                cause = " ".join(str(error).split())
                raise JobError(f"cannot join the Ray cluster at {address}: {cause}") from None
        yield


def _start_embedded(stack: ExitStack, gpus: int, ray_logs: bool) -> None:
    import ray
    from ray._private import ray_constants

    # Ray reads the loopback switch when it is imported, which the caller may have done already.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with reports off, the head asks the cloud metadata addresses where it runs, unless this
    # file is in its home. It looks after `init` has returned, so the file must stay to the end.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="raypipe-home-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = os.path.expanduser("~")
    # Packages installed for the user must still be found from the other home.
    user_base = os.environ.get("PYTHONUSERBASE", os.path.join(real_home, ".local"))
    stack.callback(ray.shutdown)
    # Interrupted halfway, a start would leave processes that nothing stops.
    with _signals_deferred(), _environment({"HOME": home, "PYTHONUSERBASE": user_base}):
        _init(
            "local",
            ray_logs,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            runtime_env={"env_vars": {"HOME": real_home}},  # actors need it for credentials
        )
