"""How busy a GPU's NVDEC engines are, and how much of its memory is taken, by `nvidia-smi`."""

import re
import statistics
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_POLL_SECONDS = 0.5


class Usage(NamedTuple):
    """Both figures are for the whole GPU, so they include other programs."""

    engine_percent: float
    memory_megabytes: float


def read_usage(gpu: str) -> Usage | None:
    """Return None if `nvidia-smi` is absent or does not know, as for a MIG instance.

    Args:
        gpu: Its name in CUDA_VISIBLE_DEVICES.
    """
    query = ["--query-gpu=utilization.decoder,memory.used", "--format=csv,noheader,nounits"]
    try:
        ended = subprocess.run(
            ["nvidia-smi", *query, f"--id={gpu}"], capture_output=True, text=True, timeout=60
        )
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return None
    found = re.fullmatch(r"(\d+), (\d+)", ended.stdout.strip())
    if found is None:
        return None
    return Usage(float(found[1]), int(found[2]) * 2**20 / 1e6)


@contextmanager
def watching_usage(gpu: str) -> Iterator[list[Usage]]:
    """Give a list, to which a thread adds readings until the block ends."""
    readings: list[Usage] = []
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(_POLL_SECONDS):
            reading = read_usage(gpu)
            if reading is not None:
                readings.append(reading)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        is_done.set()
        thread.join()


def typical_usage(readings: Sequence[Usage]) -> Usage | None:
    """Return the engines' mean use and the most memory, or None if there is no reading."""
    if not readings:
        return None
    engine_percent = statistics.fmean(each.engine_percent for each in readings)
    return Usage(engine_percent, max(each.memory_megabytes for each in readings))
