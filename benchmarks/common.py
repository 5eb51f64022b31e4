"""Clocks, tables and processes that the parts share."""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from raypipe import read_manifest
from raypipe.synthetic import write_clip

if TYPE_CHECKING:
    import psutil

CORES = len(os.sched_getaffinity(0))
_SECONDS_FOR_EACH_ROUND = 1
_PACKAGES = ("av", "ray", "torch", "torchcodec", "decord2", "opencv-python-headless", "spdl")


class Headline(NamedTuple):
    """A figure for the README's chart. A part's `report` may return some."""

    work: str
    peer: str
    times_as_fast: float
    is_lossy: bool = False


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    versions = []
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{CORES} cores of {model or 'a processor with no name'}; {', '.join(versions)}"


def find_clips(manifest: str | None, scratch: Path) -> list[str]:
    for height in () if manifest else (144, 360, 720):
        write_clip(scratch / f"{height}p.mp4", seconds=10, height=height, width=height * 16 // 9)
    return [row["path"] for row in read_manifest(manifest or scratch)]


def paired_milliseconds(
    ways: Mapping[Hashable, Callable[[], object]],
    rivals: Collection[Hashable] = (),
    clock: Callable[[], float] = time.process_time,
    rounds: int = 5,
) -> dict[Hashable, float]:
    """The first way's median time, and for each other that times its median ratio to the first.

    A shared machine changes speed from second to second, so each run is compared with runs of the
    first just before and after it. Of the `rivals`, those far behind the best drop out early.
    Quick work gets more than `rounds` runs.
    """

    def measure(name: Hashable) -> float:
        start = clock()
        ways[name]()
        return 1000 * (clock() - start)

    first, *running = ways
    own, ratios = [measure(first)], {name: [] for name in running}
    enough_at = time.monotonic() + rounds * _SECONDS_FOR_EACH_ROUND
    for done in itertools.count():
        if done >= rounds and time.monotonic() > enough_at:
            break
        for name in running:
            taken = measure(name)
            own.append(measure(first))
            ratios[name].append(taken / statistics.fmean(own[-2:]))
        if rivals:
            best = min(statistics.median(ratios[name]) for name in rivals)
            limit = best * (1.15 if done else 1.5)
            running = [name for name in running if name not in rivals or min(ratios[name]) < limit]
    typical = statistics.median(own)
    return {first: typical} | {name: typical * statistics.median(ratios[name]) for name in ratios}


def heading(*cells: object) -> None:
    print(f"\n| {' | '.join(map(str, cells))} |\n|---|{'--:|' * (len(cells) - 1)}", flush=True)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


@contextmanager
def running(*arguments: object, cores: int = CORES) -> Iterator["psutil.Popen"]:
    """Python with these arguments, on that many cores. It is interrupted if it is still running."""
    import psutil

    # A `preexec_fn` would run Python after a fork, which hangs if another thread has used PyAV.
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    launcher = ["env", "--default-signal=INT", "taskset", "--cpu-list", allowed]
    command = [*launcher, sys.executable, *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
        process.wait()


def timed(*arguments: object) -> tuple[float, str]:
    """The seconds that Python takes with these arguments, and what it prints."""
    began = time.monotonic()
    with running(*arguments) as process:
        printed = process.communicate()[0].decode()
    assert process.returncode == 0, f"{arguments} failed"
    return time.monotonic() - began, printed


def has_torchcodec(path: str) -> bool:
    """It imports without FFmpeg's libraries, and fails only when it opens a file."""
    program = "import sys, torchcodec.decoders as d; d.VideoDecoder(sys.argv[1])"
    with running("-c", program, path) as process:
        return process.wait() == 0


def job(*arguments: object) -> tuple[object, ...]:
    return "-m", "raypipe", "run", *arguments, "--set=progress=no"


def decoders_of(driver: "psutil.Process") -> list["psutil.Process"]:
    import psutil

    found = []
    with suppress(psutil.Error):
        for process in driver.children(recursive=True):
            with suppress(psutil.Error):
                if "# raypipe decoder" in " ".join(process.cmdline()):
                    found.append(process)
    return found


def has_opened_a_clip(process: "psutil.Process") -> bool:
    with suppress(OSError):
        descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
        return any(each.readlink().suffix == ".mp4" for each in descriptors)
    return False


def megabytes(pid: int, *fields: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(status.partition(f"{field}:")[2].split()[0]) for field in fields) * 1024 / 1e6
