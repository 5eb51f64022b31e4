"""NVDEC on 16 uniform frames at 224 with no audio, in wall-clock time. Needs no Ray.

Over the stand-in driver it prints counts of driver calls, and no time.
"""

import ctypes
import functools
import itertools
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.common import CORES, heading, paired_milliseconds, row
from raypipe import ClipLoader, ClipSpec, VideoReader
from raypipe.decode.nvdec import driver, session

SPEC = ClipSpec(audio=None)
_SCALING_SECONDS = 8
_CALLS = {
    "Decoders created": b"cuvidCreateDecoder",
    "Pictures decoded": b"cuvidDecodePicture",
    "Pictures copied": b"cuvidMapVideoFrame64",
    "Synchronisations": b"cuStreamSynchronize",
}


def with_torchcodec(ask: peers.Ask) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder

    return peers.scale_and_crop(
        VideoDecoder(ask.path, device="cuda").get_frames_at(ask.numbers).data, ask
    )


class WithSimpleDecoder:
    """One decoder, reconfigured from file to file."""

    decoder = None

    def __call__(self, ask: peers.Ask) -> torch.Tensor:
        nvc = driver.library()
        if self.decoder is None:
            options = {
                "max_width": 1920,
                "max_height": 1920,
                "output_color_type": nvc.OutputColorType.RGBP,
            }
            self.decoder = nvc.SimpleDecoder(ask.path, use_device_memory=True, **options)
        else:
            self.decoder.reconfigure_decoder(ask.path)
        frames = self.decoder.get_batch_frames_by_index(ask.numbers)
        return peers.scale_and_crop(torch.stack([torch.from_dlpack(each) for each in frames]), ask)


class WithDali:
    pipeline = None

    def __call__(self, ask: peers.Ask) -> torch.Tensor:
        import numpy as np
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(
            batch_size=1, num_threads=2, device_id=0, prefetch_queue_depth=1, exec_dynamic=True
        )
        def graph() -> object:
            data, numbers = (fn.external_source(name=name) for name in ("data", "numbers"))
            return fn.experimental.decoders.video(data, frames=numbers, device="mixed")

        self.pipeline = self.pipeline or graph()
        (frames,) = self.pipeline.run(
            data=[np.fromfile(ask.path, np.uint8)], numbers=[np.array(ask.numbers, np.int32)]
        )
        return peers.scale_and_crop(torch.from_dlpack(frames[0]).permute(0, 3, 1, 2), ask)


def compare(paths: list[str], device: str) -> None:
    loader, on_cpu = ClipLoader(SPEC, "nvdec", device), ClipLoader(SPEC, "cpu")

    def fresh(ask: peers.Ask) -> torch.Tensor:
        session.release_idle_sessions()
        return loader(ask.path)["video"]

    def finished(way: peers.Way, ask: peers.Ask) -> None:
        way(ask)
        if device == "cuda":
            torch.cuda.synchronize()

    ways: dict[str, peers.Way] = {
        "Fresh decoders": fresh,
        "Kept decoders": lambda ask: loader(ask.path)["video"],
        "raypipe on one core": lambda ask: on_cpu(ask.path)["video"],
    }
    if device == "cuda":
        ways["`SimpleDecoder`"] = WithSimpleDecoder()
        ways |= {"torchcodec": with_torchcodec} if peers.is_installed("torchcodec.decoders") else {}
        ways |= {"DALI": WithDali()} if peers.is_installed("nvidia.dali") else {}
    heading("Milliseconds; * marks other output", *ways)
    for path in paths:
        expected, reader = on_cpu(path), VideoReader(path, "cpu")
        ask = peers.Ask(
            path, expected["frame_indices"].tolist(), peers.scaled_size(reader.height, reader.width)
        )
        marks: dict[str, str] = {}
        for name, way in ways.items():
            try:
                marks[name] = "" if peers.agrees(expected["video"], way(ask)) else " *"
            except Exception as error:  # noqa: BLE001 - the peers' errors share no base
                print(f"{name} fails on {path}: {error!r}", file=sys.stderr)
        working = {name: functools.partial(finished, ways[name], ask) for name in marks}
        times = paired_milliseconds(working, clock=time.perf_counter) if len(working) > 1 else {}
        row(
            f"`{Path(path).stem[:13]}`",
            *(f"{times[name]:.1f}{marks[name]}" if name in times else "fails" for name in ways),
        )


def _work(
    paths: list[str],
    threads: int,
    ready: Barrier,
    counts: "multiprocessing.Queue[int]",
    decoder: str,
) -> None:
    loader = ClipLoader(ClipSpec(), decoder, arrays="numpy")
    list(loader.map(paths * threads, threads=threads))
    ready.wait()
    stop, done = time.monotonic() + _SCALING_SECONDS, 0
    for _ in loader.map(itertools.cycle(paths), threads=threads):
        if time.monotonic() > stop:
            break
        done += 1
    counts.put(done)


def ask_nvidia_smi() -> tuple[float, float]:
    """The engines' use in percent, and the megabytes taken, on the first visible GPU."""
    if not shutil.which("nvidia-smi"):
        return float("nan"), float("nan")
    query = [
        "--query-gpu=utilization.decoder,memory.used",
        "--format=csv,noheader,nounits",
        f"--id={driver.visible_gpus(1)[0]}",
    ]
    answer = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
    cells = [each.strip() for each in answer.split(",")] if "," in answer else ["", ""]
    use, used = (float(each) if each.isdecimal() else float("nan") for each in cells)
    return use, used


def scale(paths: list[str], engines: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    heading("The standard clip job", "Clips/s", "Engine use, %", "GPU MB a process")
    # The last pool is the baseline: the CPU decoder on every core.
    pools = [
        ("nvdec", count, 1) for count in sorted({1, min(2, engines), (engines + 1) // 2, engines})
    ]
    for decoder, processes, threads in [*pools, ("nvdec", 1, engines), ("cpu", CORES, 1)]:
        ready, counts, idle = spawn.Barrier(processes + 1), spawn.Queue(), ask_nvidia_smi()[1]
        workers = [
            spawn.Process(target=_work, args=(paths, threads, ready, counts, decoder))
            for _ in range(processes)
        ]
        for worker in workers:
            worker.start()
        ready.wait(300)
        readings = []
        for _ in range(_SCALING_SECONDS // 2):
            time.sleep(1)
            readings.append(ask_nvidia_smi())
        rate = sum(counts.get(timeout=120) for _ in workers) / _SCALING_SECONDS
        for worker in workers:
            worker.join()
        use, used = map(statistics.median, zip(*readings, strict=True))
        row(
            f"{processes} x {threads} decoders, {decoder}",
            f"{rate:.1f}",
            f"{use:.0f}",
            f"{(used - idle) / processes:.0f}",
        )


def count_calls(paths: list[str], count: Callable[[bytes], int]) -> None:
    heading("Over the stand-in driver", "Frames", *_CALLS)
    for path in paths:
        before = [count(name) for name in _CALLS.values()]
        ClipLoader(SPEC, "nvdec")(path)
        calls = [
            count(name) - earlier for name, earlier in zip(_CALLS.values(), before, strict=True)
        ]
        row(f"`{Path(path).stem[:13]}`", len(VideoReader(path, "cpu")), *calls)


def is_standin() -> bool:
    return hasattr(ctypes.CDLL("libcuda.so.1"), "standin_count")


def report(paths: list[str], scratch: Path) -> None:
    machine = driver.describe_machine()
    if machine.problem:
        print(f"Left out: {machine.problem}.")
    elif is_standin():
        count_calls(paths, ctypes.CDLL("libcuda.so.1").standin_count)
    else:
        has_cuda = torch.cuda.is_available()
        name = torch.cuda.get_device_name() if has_cuda else "No CUDA in torch"
        print(f"{name}, {machine.engines} engines")
        compare(paths, "cuda" if has_cuda else "cpu")
        scale(paths, machine.engines)
