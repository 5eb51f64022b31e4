"""How many clips a whole GPU decodes, in wall-clock time. It needs a real one.

It takes the clips of 720p and up, if there are any. `raypipe doctor --speed` compares NVDEC with
the CPU, so this does not.
"""

import functools
import itertools
import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.common import CORES, heading, job, row, timed
from benchmarks.gpu import SPEC, is_standin, with_torchcodec
from benchmarks.jobs import rate_of_job, repeated_manifest
from raypipe import ClipDataset, ClipLoader, DecodingLoader, VideoReader
from raypipe.decode.nvdec import driver
from raypipe.decode.nvdec.usage import Usage, typical_usage, watching_usage

_SECONDS = 4
_JOB_SECONDS = 25


def _clips_per_second(way: peers.Way, asks: list[peers.Ask]) -> float:
    """Run a way for a while, on a CUDA stream of this thread's own."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        began = time.perf_counter()
        for rounds in itertools.count(1):
            for ask in asks:
                way(ask)
                stream.synchronize()
            elapsed_seconds = time.perf_counter() - began
            if elapsed_seconds > _SECONDS:
                return rounds * len(asks) / elapsed_seconds


def _serve(connection: Connection, asks: list[peers.Ask]) -> None:
    """Run the layouts that the parent names, which spares a start of torch for each."""
    loader = ClipLoader(SPEC, "nvdec", "cuda")
    ways = {"raypipe": lambda ask: loader(ask.path)["video"], "torchcodec": with_torchcodec}
    while True:
        name, threads = connection.recv()
        with ThreadPoolExecutor(threads) as pool:
            for frames, ask in zip(pool.map(ways[name], asks * threads), asks, strict=False):
                assert peers.agrees(loader(ask.path)["video"], frames), f"{name} gives other frames"
            connection.send("warm")
            connection.recv()
            connection.send(
                sum(pool.map(_clips_per_second, [ways[name]] * threads, [asks] * threads))
            )


def _in_processes(connections: list[Connection], name: str, threads: int) -> Callable[[], float]:
    def ask_all(message: object) -> list[float]:
        for connection in connections:
            connection.send(message)
        return [connection.recv() for connection in connections]

    ask_all((name, threads))
    return lambda: sum(ask_all("go"))


def _with_decoding_loader(paths: list[str]) -> Callable[[], float]:
    rows = [{"key": str(at), "path": paths[at % len(paths)]} for at in range(100_000)]
    dataset = ClipDataset(rows, SPEC, errors="raise")
    batches = iter(DecodingLoader(dataset, 16, decoder="nvdec", num_workers=min(4, CORES)))
    for _ in range(4):
        next(batches)

    def measure() -> float:
        began = time.perf_counter()
        for count, batch in enumerate(batches, 1):
            assert set(batch["decoder"]) == {"nvdec"}
            torch.cuda.current_stream().synchronize()
            elapsed_seconds = time.perf_counter() - began
            if elapsed_seconds > 2 * _SECONDS:  # It is longer, as whole batches are counted.
                return 16 * count / elapsed_seconds

    return measure


def _print_rate(name: str, measure: Callable[[], float]) -> float:
    with watching_usage(driver.visible_gpus(1)[0]) as readings:
        rate = measure()
    row(name, f"{rate:.1f}", _engine_use(readings))
    return rate


def _engine_use(readings: list[Usage]) -> str:
    """The mean from 10% to 90% of the time in which the engines were at work at all."""
    busy = [at for at, each in enumerate(readings) if each.engine_percent]
    if not busy:
        return ""
    margin = math.ceil(0.1 * (busy[-1] - busy[0]))
    usage = typical_usage(readings[busy[0] + margin : busy[-1] + 1 - margin])
    return f"{usage.engine_percent:.0f}" if usage else ""


def compare_layouts(paths: list[str], engines: int) -> float:
    """Print the rates for frames alone, which stay on the GPU. Return raypipe's."""
    asks = []
    for path in paths:
        reader = VideoReader(path, "cpu")
        numbers = ClipLoader(SPEC, "cpu")(path)["frame_indices"].tolist()
        asks.append(peers.Ask(path, numbers, peers.scaled_size(reader.height, reader.width)))
    spawn = multiprocessing.get_context("spawn")
    connections = []
    processes = []
    for _ in range(engines):
        ours, theirs = spawn.Pipe()
        processes.append(spawn.Process(target=_serve, args=(theirs, asks), daemon=True))
        processes[-1].start()
        theirs.close()
        connections.append(ours)

    heading("16 frames on the GPU", "Clips/s", "Engine use, %")
    rate = _print_rate("raypipe, `DecodingLoader`", _with_decoding_loader(paths))
    layouts = [("raypipe", 1, 2 * engines), ("raypipe", engines, 1)]
    if peers.is_installed("torchcodec.decoders"):
        shapes = [(1, engines), (1, 2 * engines), (engines, 1), (engines, 2)]
        layouts += [("torchcodec", *shape) for shape in shapes]
    for name, count, threads in layouts:
        measure = _in_processes(connections[:count], name, threads)
        _print_rate(f"{name}, processes x threads: {count} x {threads}", measure)
    for process in processes:
        process.kill()
    return rate


def _run_job(manifest: Path, out: Path) -> float:
    timed(*job(manifest, out, "--decoder=nvdec"))
    return rate_of_job(out)


def report(paths: list[str], scratch: Path) -> None:
    machine = driver.describe_machine()
    if machine.problem or is_standin() or not torch.cuda.is_available():
        print("Left out: it needs a real GPU, and torch with CUDA.")
        return
    paths = [path for path in paths if VideoReader(path, "cpu").height >= 720] or paths
    names = ", ".join(Path(path).name for path in paths)
    print(f"{torch.cuda.get_device_name()}, {machine.engines} engines; {names}")
    rate = compare_layouts(paths, machine.engines)
    if peers.is_installed("ray.data"):
        manifest = repeated_manifest(scratch / "m.jsonl", paths, round(rate * _JOB_SECONDS))
        heading("The standard clip job", "Clips/s", "Engine use, %")
        _print_rate("`raypipe run`", functools.partial(_run_job, manifest, scratch / "out"))
