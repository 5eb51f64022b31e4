"""Adds up the time that each stage of a clip takes, for a job's report."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def timing(seconds: defaultdict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        elapsed = time.perf_counter() - start
        seconds[stage] += elapsed
