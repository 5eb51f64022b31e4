"""Follows one worker, an actor and its decoder process, through 5,000 small clips."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import decoders_of, has_opened_a_clip, heading, job, megabytes, row, running
from raypipe.synthetic import write_clip

CLIPS = 5000


def follow(manifest: Path, shard_size: int) -> list[float]:
    """A worker's own megabytes, twice a second from its first clip on.

    Libraries' pages are left out: the kernel evicts the unused ones, which would hide a leak.
    """
    settings = ("--size=64", "--shard-size", shard_size, "--set=max_actors=1", "--decoder=cpu")
    series = []
    with running(*job(manifest, manifest.with_name(f"out{shard_size}"), *settings)) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # it has just ended
                for decoder in decoders_of(driver):
                    if series or has_opened_a_clip(decoder):
                        pids = (decoder.pid, decoder.ppid())
                        series.append(sum(megabytes(pid, "RssAnon", "VmSwap") for pid in pids))
            time.sleep(0.5)
        assert driver.returncode == 0, "the job failed"
    return series[:-2]  # the last ones may catch it shutting down


def report(paths: list[str], scratch: Path) -> None:
    for number in range(8):
        write_clip(
            scratch / f"{number}.mp4", seconds=0.6 + number / 10, height=96 + 16 * number, width=128
        )
    (manifest := scratch / "list.txt").write_text("".join(f"{at % 8}.mp4\n" for at in range(CLIPS)))
    heading("Shard size", "MB, second tenth", "MB, last tenth", "Ratio")
    with ThreadPoolExecutor() as both:
        runs = {size: both.submit(follow, manifest, size) for size in (50, CLIPS)}
    for shard_size, run in runs.items():
        tenth = len(series := run.result()) // 10
        early, late = map(statistics.median, (series[tenth : 2 * tenth], series[-tenth:]))
        row(f"{shard_size:,}", f"{early:,.0f}", f"{late:,.0f}", f"{late / early:.2f}")
