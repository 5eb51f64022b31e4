"""`raypipe doctor`: what this machine can do, and the remedy for what it cannot.

Native code is tried in processes of its own. Run as a module, this is the one that tries a GPU.
"""

import ctypes
import json
import os
import platform
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

from raypipe.decode.nvdec import driver
from raypipe.errors import ConfigError, GpuError

Level = Literal["ok", "note", "FAIL"]
_LEVEL_IF_MISSING: dict[str, Level] = {"av": "FAIL", "ray": "note"}
_OWN_OPTIONS = ("command", "json", "seconds")
_STABLE_TORCHAUDIO = (2, 11)  # from here on it works with any torch that is as new or newer
# As users know it: PyNvVideoCodec's codec, chroma and depth, and how to make such a clip.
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
    level: Level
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


def _torch() -> Iterator[Finding]:
    versions = {name: _version(name) for name in ("torch", "torchaudio")}
    pair = ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())
    remedy = "install both from one index: pip install --force-reinstall torch torchaudio"
    _, problem = driver.run_isolated("-c", "import torch, torchaudio")
    if not problem:
        torch, audio = (tuple(map(int, each.split(".")[:2])) for each in versions.values())
        if torch != audio and not _STABLE_TORCHAUDIO <= audio <= torch:
            problem = "these versions were not built for each other"
    if problem:
        yield Finding("FAIL", "torch", f"{pair}: {problem}", remedy)
    else:
        yield Finding("ok", "torch", pair)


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
        found, problem = driver.run_isolated("-m", __name__, name, CUDA_VISIBLE_DEVICES=name)
        yield from (Finding(*each) for each in found)
        if problem:
            yield Finding("FAIL", f"GPU {name}", problem, "use --decoder cpu, or a newer driver")


def _try_gpu(subject: str) -> Iterator[Finding]:
    import torch

    from raypipe.decode.nvdec.check import compare_decoders
    from raypipe.synthetic import clip_bytes

    engines = driver.describe_machine().engines
    if torch.cuda.is_available():
        yield Finding("ok", subject, f"{torch.cuda.get_device_name(0)}, {engines} NVDEC engines")
    else:
        detail = f"{engines} NVDEC engines, but torch has no CUDA, so frames are scaled on the CPU"
        remedy = "install a CUDA build of torch that this driver runs"
        yield Finding("note", subject, detail, remedy)
    lacking = []
    for name, (codec, chroma, depth, encoder, pixel_format) in _FORMATS.items():
        if not driver.capabilities(driver.SurfaceFormat(0, codec, chroma, depth)).supported:
            lacking.append(name)
            continue
        clip = clip_bytes(0.8, 180, 320, codec=encoder, pixel_format=pixel_format)
        try:
            problem, levels = compare_decoders(clip, 0)
        except (driver.RefusedError, GpuError) as error:
            problem = str(error)
        if problem:
            remedy = "use --decoder cpu for such files, or a newer driver"
            yield Finding("FAIL", subject, f"{name}: {problem}", remedy)
        else:
            yield Finding("ok", subject, f"{name}: the CPU's frames, within {levels:.1f} levels")
    if lacking:
        yield Finding("note", subject, f"cannot decode {', '.join(lacking)}; those go to the CPU")


def examine() -> Iterator[Finding]:
    yield Finding("ok", "machine", f"Python {platform.python_version()}, {os.cpu_count()} cores")
    # Without Ray, everything but `run` and `stream` works.
    for package, level in _LEVEL_IF_MISSING.items():
        if version := _version(package):
            yield Finding("ok", package, version)
        else:
            yield Finding(level, package, "it is missing", "reinstall raypipe, with dependencies")
    yield from _torch()
    yield from _gpus()


def doctor(options: Namespace) -> int:
    if options.speed is not None:
        from raypipe.cli.speed import doctor_speed

        options.manifest = options.speed or None
        return doctor_speed(options)
    is_about_a_job = any(value for name, value in vars(options).items() if name not in _OWN_OPTIONS)
    if is_about_a_job:
        raise ConfigError("doctor takes a job's settings only with --speed")
    findings = []
    for finding in examine():
        findings.append(finding)
        if not options.json:
            print(finding, flush=True)
    if options.json:
        print(json.dumps([each._asdict() for each in findings], indent=1))
    return int(any(each.level == "FAIL" for each in findings))


if __name__ == "__main__":
    for finding in _try_gpu(f"GPU {sys.argv[1]}"):
        driver.report(finding)
