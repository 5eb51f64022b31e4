"""Keeps Ray's routine messages off the console, so that a success looks like one."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

_LOGGERS = ("ray", "ray.data", "ray.data.exceptions")
_LOGGING_VARIABLES = ("RAY_LOGGER_LEVEL", "RAY_DATA_LOGGING_CONFIG", "RAY_BACKEND_LOG_LEVEL")


def has_logging_settings() -> bool:
    """Whether the user has said, in the environment, what Ray is to log."""
    return any(name in os.environ for name in _LOGGING_VARIABLES)


def raise_console_level(stack: ExitStack, level: int) -> None:
    """Show nothing below this level until `stack` is closed. Import Ray Data first.

    Ray's log files still get everything, and so do any handlers that the user has added.
    """
    for name in _LOGGERS:
        for handler in logging.getLogger(name).handlers:
            is_from_ray = type(handler).__module__.startswith("ray.")
            if is_from_ray and isinstance(handler, logging.StreamHandler):
                stack.callback(handler.setLevel, handler.level)
                handler.setLevel(max(level, handler.level))


@contextmanager
def stderr_closed() -> Iterator[None]:
    """Drop what this process writes to stderr within the block, from native code too."""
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
def spare_stderr() -> Iterator[TextIO]:
    """Yield a way to stderr that `stderr_closed` leaves open."""
    is_replaced = sys.stderr is not sys.__stderr__
    if is_replaced:  # A stand-in, such as a notebook's, has its own way out.
        yield sys.stderr
        return
    with open(os.dup(2), "w", encoding=sys.stderr.encoding) as stream:
        yield stream


def use_up_false_alarm() -> None:
    """Have Ray's native code give its false alarm about restartable actors now, unseen.

    It reports an error for every Ray Data pool, whose arguments are in the object store, but only
    once in a process. A higher log level would hide real errors along with it.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    class Unplaced:
        def __init__(self, argument: None) -> None:
            pass

    # There is no such node, so this actor costs no process.
    nowhere = NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)
    actor_class = ray.remote(num_cpus=0, max_restarts=1)(Unplaced)
    with stderr_closed():
        actor_class.options(scheduling_strategy=nowhere).remote(ray.put(None))
