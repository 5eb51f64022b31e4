"""`raypipe doctor`: what this machine can do, and the remedy for what it cannot.

Native code is tried in processes of its own. Run as a module, this is the one that tries a GPU.
"""

import ctypes
import io
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

from raypipe.decode.nvdec import driver
from raypipe.errors import GpuError

_SECONDS = 300
_MARK = "finding: "
_STABLE_TORCHAUDIO = (2, 11)  # from here on it works with any torch that is as new or newer
# As users know it: the wheel's codec, chroma and depth, and how to make such a clip.
_FORMATS = {
    "H.264": ("H264", "420", 8, "libx264", "yuv420p"),
    "H.264 10-bit": ("H264", "420", 10, "libx264", "yuv420p10le"),
    "HEVC": ("HEVC", "420", 8, "libx265", "yuv420p"),
    "HEVC 10-bit": ("HEVC", "420", 10, "libx265", "yuv420p10le"),
    "HEVC 4:4:4": ("HEVC", "444", 8, "libx265", "yuv444p"),
    "VP8": ("VP8", "420", 8, "libvpx", "yuv420p"),
    "VP9": ("VP9", "420", 8, "libvpx-vp9", "yuv420p"),
    "AV1": ("AV1", "420", 8, "libsvtav1", "yuv420p"),
    "MPEG-2": ("MPEG2", "420", 8, "mpeg2video", "yuv420p"),
    "MPEG-4": ("MPEG4", "420", 8, "mpeg4", "yuv420p"),
}


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        remedy = f"\n{'':21}-> {self.remedy}" if self.remedy else ""
        return f"{self.level:5} {self.subject:14} {self.detail}{remedy}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _python(*arguments: str, **environment: str) -> tuple[list[str], str]:
    """The lines that it printed, and why it failed or ""."""
    command = [sys.executable, *arguments]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_SECONDS, env=os.environ | environment
        )
    except subprocess.TimeoutExpired:
        return [], f"it did not finish within {_SECONDS} s"
    said = result.stderr.strip().splitlines()[-1:] or [f"it ended with status {result.returncode}"]
    return result.stdout.splitlines(), said[0] if result.returncode else ""


def _torch() -> Iterator[Finding]:
    versions = {name: _version(name) for name in ("torch", "torchaudio")}
    pair = ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())
    remedy = "install both from one index: pip install --force-reinstall torch torchaudio"
    _, problem = _python("-c", "import torch, torchaudio")
    if not problem:
        torch, audio = (tuple(map(int, each.split(".")[:2])) for each in versions.values())
        if torch != audio and not _STABLE_TORCHAUDIO <= audio <= torch:
            problem = "these versions were not built for each other"
    yield (
        Finding("FAIL", "torch", f"{pair}: {problem}", remedy)
        if problem
        else Finding("ok", "torch", pair)
    )


def _driver_version() -> str:
    number = ctypes.c_int()
    version = "an unknown CUDA version"
    ask = getattr(ctypes.CDLL("libcuda.so.1"), "cuDriverGetVersion", None)
    if ask and ask(ctypes.byref(number)) == 0:
        version = f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        named = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.split()
        return f"{named[0]}, for {version}" if named else version
    return version


def _gpus() -> Iterator[Finding]:
    machine = driver.describe_machine_from_outside()
    if machine.problem == "there is no NVIDIA driver":
        remedy = "if there is a GPU, install its driver, or start the container with --gpus all"
        yield Finding("note", "driver", f"{machine.problem}, so decoding is on the CPU", remedy)
        return
    if machine.problem:
        remedy = "check `nvidia-smi`, the container's NVIDIA_DRIVER_CAPABILITIES and PyNvVideoCodec"
        yield Finding("FAIL", "driver", machine.problem, remedy)
        return
    yield Finding("ok", "driver", f"{_driver_version()}; GPUs: {machine.gpus}")
    for name in driver.visible_gpus(machine.gpus)[: machine.gpus]:
        lines, problem = _python("-m", "raypipe.cli.doctor", name, CUDA_VISIBLE_DEVICES=name)
        for line in lines:
            if line.startswith(_MARK):
                yield Finding(*json.loads(line.removeprefix(_MARK)))
        if problem:
            yield Finding("FAIL", f"GPU {name}", problem, "use --decoder cpu, or a newer driver")


def _try_gpu(subject: str) -> Iterator[Finding]:
    import torch

    from raypipe.decode.nvdec.check import compare_decoders
    from raypipe.synthetic import write_clip

    engines = driver.describe_machine().engines
    if torch.cuda.is_available():
        yield Finding("ok", subject, f"{torch.cuda.get_device_name(0)}, {engines} NVDEC engines")
    else:
        detail = f"{engines} NVDEC engines, but torch has no CUDA, so frames are scaled on the CPU"
        yield Finding(
            "note", subject, detail, "install a CUDA build of torch that this driver runs"
        )
    lacking = []
    for name, (codec, chroma, depth, encoder, pixel_format) in _FORMATS.items():
        if not driver.capabilities(0, codec, chroma, depth).supported:
            lacking.append(name)
            continue
        file = io.BytesIO()
        write_clip(
            file, seconds=0.8, height=180, width=320, codec=encoder, pixel_format=pixel_format
        )
        try:
            problem, levels = compare_decoders(file.getvalue(), 0)
        except (driver.RefusedError, GpuError) as error:
            problem = str(error)
        if problem:
            yield Finding(
                "FAIL",
                subject,
                f"{name}: {problem}",
                "use --decoder cpu for such files, or a newer driver",
            )
        else:
            yield Finding("ok", subject, f"{name}: the CPU's frames, within {levels:.1f} levels")
    if lacking:
        yield Finding("note", subject, f"cannot decode {', '.join(lacking)}; those go to the CPU")


def examine() -> Iterator[Finding]:
    yield Finding("ok", "machine", f"Python {platform.python_version()}, {os.cpu_count()} cores")
    for package in ("av", "ray"):
        if version := _version(package):
            yield Finding("ok", package, version)
        else:
            yield Finding("FAIL", package, "it is missing", "reinstall raypipe, with dependencies")
    yield from _torch()
    yield from _gpus()


if __name__ == "__main__":
    for finding in _try_gpu(f"GPU {sys.argv[1]}"):
        print(f"\n{_MARK}{json.dumps(finding)}", flush=True)
