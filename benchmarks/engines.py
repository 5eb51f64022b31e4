"""What the GPU's process costs the host. As a module, it runs one measurement.

NVDEC is the stand-in driver, set to do no work. No figure here says anything about a GPU.
"""

import ctypes
import io
import json
import os
import pickle
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import heading, job, row
from benchmarks.jobs import rate_of_job, repeated_manifest
from raypipe import ClipLoader, ClipSpec
from raypipe.sample import ClipRequest
from raypipe.storage.health import StoreHealth
from raypipe.synthetic import write_clip
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.gpu import client, keeper
from raypipe.worker.process import program_for
from raypipe.worker.work import LoadClips
from raypipe.worker.worker import Worker, WorkerSetup

REPOSITORY = Path(__file__).parents[1]
_RELEASE = "817807b"
_ENGINES = 7
_ROUNDS = 3
_CLIPS_PER_WORKER = 24
_JOB_ROWS = 640
_PICTURE_MICROSECONDS = 10_000  # This is slow enough for two cores to feed seven engines.


def main() -> None:
    """Be a GPU's keeper, whose process dispatches torch's operators and computes nothing."""
    import torch

    from benchmarks.trainer import use_a_gpu_that_does_no_work
    from raypipe.decode.nvdec.backend import GpuPixels
    from raypipe.worker.gpu import server

    use_a_gpu_that_does_no_work()
    # A download costs the host about one copy of the frames, which is kept.
    frames = torch.ones((16, 3, 224, 224), dtype=torch.uint8)
    GpuPixels.download_to = lambda pixels, host: host.copy_(frames)
    server.quick_check = lambda gpu: ""  # It would need pixels.
    keeper.main()


def gpu_process(*paths: str) -> list[float]:
    """The CPU milliseconds of the GPU's process for a standard clip, with seven workers."""
    client._KEEPER = program_for("benchmarks.engines", title="raypipe GPU")
    decoder = DecoderSetup("nvdec", group=str(os.getpid()))
    holder = decoder.connect().decoder.remote
    process = psutil.Process(holder.welcome.process_id)
    work = pickle.dumps(LoadClips(ClipSpec()))
    workers = [Worker(work, WorkerSetup(60, StoreHealth()), decoder) for _ in range(_ENGINES)]

    def load_on_all(path: str, count: int) -> None:
        def load(worker: Worker) -> None:
            requests = [ClipRequest({"key": str(at), "path": path}) for at in range(count)]
            assert {each.outcome["decoder"] for each in worker.answers(requests)} == {"nvdec"}

        with ThreadPoolExecutor(_ENGINES) as threads:
            list(threads.map(load, workers))

    found = []
    for path in paths:
        load_on_all(path, 6)
        before = sum(process.cpu_times()[:2])
        load_on_all(path, _CLIPS_PER_WORKER)
        seconds = sum(process.cpu_times()[:2]) - before
        found.append(1000 * seconds / (_ENGINES * _CLIPS_PER_WORKER))
    for worker in workers:
        worker.close()
    return found


def pictures(path: str) -> int:
    """How many pictures the standard clip has NVDEC decode. It needs a driver that counts."""
    ClipLoader(ClipSpec(), "nvdec")(path)
    return ctypes.CDLL("libcuda.so.1").standin_count(b"cuvidDecodePicture")


def _python(arguments: list[object], environment: Mapping[str, str], tree: Path) -> str:
    """Run Python with the raypipe and the benchmarks of a folder, and return what it prints."""
    environment = {**os.environ, **environment, "PYTHONPATH": str(tree)}
    command = [sys.executable, *map(str, arguments)]
    ended = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def _measure(arguments: list[object], environment: Mapping[str, str], tree: Path) -> Any:
    printed = _python(["-m", *arguments], environment, tree)
    return json.loads(printed.rpartition("=> ")[2].splitlines()[0])


def compare_cpu(paths: list[str], idle: Mapping[str, str], released: Path) -> None:
    archive = subprocess.check_output(
        ["git", "archive", _RELEASE, "raypipe", "benchmarks"], cwd=REPOSITORY
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(released, filter="data")
    before = []
    now = []
    for _ in range(_ROUNDS):
        before.append(_measure(["benchmarks.trainer", "rank_only", *paths], idle, released))
        now.append(_measure(["benchmarks.engines", "gpu_process", *paths], idle, REPOSITORY))
    columns = (f"The rank of {_RELEASE}, unchecked", "The GPU's process", "Ratio", "Range")
    heading("CPU ms for a standard clip, on the host only", *columns)
    for at, path in enumerate(paths):
        ratios = [new[at] / old[at] for new, old in zip(now, before, strict=True)]
        times = (statistics.median(each[at] for each in rounds) for rounds in (before, now))
        row(
            f"`{Path(path).stem[:13]}`",
            *(f"{each:.1f}" for each in times),
            f"{statistics.median(ratios):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
        )


def time_whole_job(counting: Mapping[str, str], waiting: Mapping[str, str], scratch: Path) -> None:
    write_clip(clip := scratch / "small.mp4", seconds=10, height=144, width=256)
    count = _measure(["benchmarks.engines", "pictures", clip], counting, REPOSITORY)
    full_rate = _ENGINES / (count * _PICTURE_MICROSECONDS / 1e6)
    manifest = repeated_manifest(scratch / "m.jsonl", [str(clip)], _JOB_ROWS)
    began = time.monotonic()
    _python([*job(manifest, scratch / "out", "--decoder=nvdec")], waiting, REPOSITORY)
    seconds = time.monotonic() - began
    heading("Seven engines that only wait, on the host only", "Steady", "With start-up and the end")
    shares = (rate_of_job(scratch / "out") / full_rate, _JOB_ROWS / seconds / full_rate)
    row(f"Their busy share in `raypipe run` on {_JOB_ROWS} clips", *(f"{e:.0%}" for e in shares))


def report(paths: list[str], scratch: Path) -> None:
    from tests.standin import UnavailableError, build, environment_for

    try:
        build(scratch)
    except UnavailableError as error:
        print(f"Left out: {error}.")
        return
    waiting = environment_for(scratch, IDLE=1, PICTURE_MICROSECONDS=_PICTURE_MICROSECONDS)
    time_whole_job(environment_for(scratch), waiting, scratch)
    compare_cpu(paths, environment_for(scratch, IDLE=1), scratch / "released")


if __name__ == "__main__":
    print("=>", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
