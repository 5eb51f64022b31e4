"""How start-up time and memory change with the size of a job. Linux only.

    python benchmarks/scale.py [start | memory]

`start` runs VGGSound-style manifests of 240,000 and 2.4 million rows until the first clip is
opened. `memory` follows one worker, an actor and its decoder process, through 5,000 clips.
"""

import argparse
import os
import random
import shutil
import signal
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from raypipe.synthetic import write_clip

MEMORY_CLIPS = 5000


@contextmanager
def running(*arguments: object) -> Iterator[psutil.Popen]:
    command = [sys.executable, "-m", "raypipe", "run", *map(str, arguments), "--set=progress=no"]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
        process.wait()


def decoders_of(driver: psutil.Process) -> list[psutil.Process]:
    found = []
    for process in driver.children(recursive=True):
        with suppress(psutil.Error):
            if "# raypipe decoder" in " ".join(process.cmdline()):
                found.append(process)
    return found


def has_opened_a_clip(process: psutil.Process) -> bool:
    with suppress(OSError):
        return any(
            each.readlink().suffix == ".mp4" for each in Path(f"/proc/{process.pid}/fd").iterdir()
        )
    return False


def megabytes(process: psutil.Process, *fields: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(int(status.partition(f"{field}:")[2].split()[0]) for field in fields) * 1024 / 1e6


def measure_start(folder: Path, rows: int) -> tuple[float, float]:
    """Seconds from the command to the first clip, and the driver's peak megabytes by then."""
    folder.mkdir()
    write_clip(folder / "clip")
    draw, letters = random.Random(0), string.ascii_letters + string.digits + "-_"
    with (folder / "vggsound.csv").open("w") as manifest:
        for number in range(rows):
            video, start = "".join(draw.choices(letters, k=11)), draw.randrange(600)
            print(
                video,
                start,
                f'"sound, number {draw.randrange(309)}"',
                "train",
                sep=",",
                file=manifest,
            )
            if number < 2048:  # the first shards' files are enough
                os.link(folder / "clip", folder / f"{video}_{start:06d}.mp4")
    began = time.monotonic()
    with running(folder / "vggsound.csv", folder / "out") as driver:
        while not any(map(has_opened_a_clip, decoders_of(driver))):
            assert driver.poll() is None, "the job ended"
            time.sleep(0.2)
        return time.monotonic() - began, megabytes(driver, "VmHWM")


def measure_memory(folder: Path, clips: int, shard_size: int) -> list[float]:
    """A worker's own megabytes, twice a second from its first clip on.

    Libraries' pages are left out: the kernel evicts the unused ones, which would hide a leak.
    """
    manifest, out = folder / "list.txt", folder / "out"
    manifest.write_text("".join(f"{number % 8}.mp4\n" for number in range(clips)))
    series = []
    with running(
        manifest, out, "--size=112", "--shard-size", shard_size, "--set=max_actors=1"
    ) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # it has just ended
                for decoder in decoders_of(driver):
                    if series or has_opened_a_clip(decoder):
                        worker = (decoder, decoder.parent())
                        series.append(sum(megabytes(each, "RssAnon", "VmSwap") for each in worker))
            time.sleep(0.5)
        assert driver.returncode == 0, "the job failed"
    shutil.rmtree(out)
    return series[:-2]  # the last ones may catch it shutting down


def report_start(folder: Path) -> None:
    print("| Rows | Seconds to the first clip | Driver's peak MB |\n|--:|--:|--:|")
    seconds = []
    for rows in (240_000, 2_400_000):
        taken, peak = measure_start(folder / str(rows), rows)
        seconds.append(taken)
        print(f"| {rows:,} | {taken:.1f} | {peak:,.0f} |", flush=True)
    print(f"\n10 times the rows take {seconds[1] / seconds[0]:.1f} times as long.\n")


def report_memory(folder: Path) -> None:
    for number in range(8):
        write_clip(
            folder / f"{number}.mp4", seconds=1 + number / 4, height=144 + 16 * number, width=256
        )
    print(
        "| Clips | Shard size | MB, second tenth | MB, last tenth | Ratio |\n|--:|--:|--:|--:|--:|"
    )
    ends = []
    for shard_size in (50, MEMORY_CLIPS):
        series = measure_memory(folder, MEMORY_CLIPS, shard_size)
        tenth = len(series) // 10
        early, late = (
            statistics.median(series[tenth : 2 * tenth]),
            statistics.median(series[-tenth:]),
        )
        ends.append(late)
        cells = (
            f"{MEMORY_CLIPS:,} | {shard_size:,} | {early:,.0f} | {late:,.0f} | {late / early:.2f}"
        )
        print(f"| {cells} |", flush=True)
    print(f"\nShards 100 times as large take {ends[1] / ends[0]:.2f} times the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["start", "memory"])
    part = parser.parse_args().part
    for name, report in (("start", report_start), ("memory", report_memory)):
        if part in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                report(Path(folder))


if __name__ == "__main__":
    main()
