"""One clip at a time on NVDEC: 16 uniform frames at 224 with no audio, in wall-clock time.

Over the stand-in driver it prints counts of driver calls, and no time.
"""

import ctypes
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.common import heading, paired_milliseconds, row
from raypipe import ClipLoader, ClipSpec, VideoReader
from raypipe.decode.nvdec import driver, session

SPEC = ClipSpec(audio=None)
_CALLS = {
    "Decoders created": b"cuvidCreateDecoder",
    "Pictures decoded": b"cuvidDecodePicture",
    "Pictures checked": b"cuvidGetDecodeStatus",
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
