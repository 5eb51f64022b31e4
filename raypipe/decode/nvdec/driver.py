"""What the NVIDIA driver offers. Needs neither torch nor Ray.

Run as a module, it prints `describe_machine()` as JSON.
"""

import ctypes
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from raypipe.errors import GpuError

# CUresult codes that blame the machine: memory, the driver's state, the device, or the context.
_MACHINE_FAULTS = {2, 3, 4, 46, 100, 101, 201, 214, 220, 304, *range(700, 720), *range(802, 812)}


class RefusedError(Exception):
    """NVDEC cannot be relied on for this file. The CPU decoder then judges it."""


class Capabilities(NamedTuple):
    supported: bool
    engines: int
    min_width: int
    min_height: int
    max_width: int
    max_height: int
    max_macroblocks: int


class Machine(NamedTuple):
    gpus: int
    engines: int
    """NVDEC engines on the first GPU."""
    problem: str
    """Why NVDEC cannot be used, or ""."""


_cuda_process_ids: set[int] = set()


def was_forked_from_cuda() -> bool:
    return bool(_cuda_process_ids) and os.getpid() not in _cuda_process_ids


@functools.cache
def wheel() -> Any:
    """The PyNvVideoCodec module. It cannot be imported without a driver, so this is lazy."""
    try:
        import PyNvVideoCodec
    except ModuleNotFoundError:
        raise GpuError("PyNvVideoCodec is not installed") from None
    except (ImportError, RuntimeError) as error:
        if not _has_cuda_library():
            raise GpuError("there is no NVIDIA driver") from None
        raise GpuError(
            f"the NVIDIA driver's video libraries cannot be used ({_summary(error)}); "
            "a container needs `video` in NVIDIA_DRIVER_CAPABILITIES"
        ) from None
    _cuda_process_ids.add(os.getpid())
    return PyNvVideoCodec


def _wheel_errors() -> tuple[type[Exception], ...]:
    """They share no base, and cannot be unpickled without the wheel, so none may escape."""
    return wheel().PyNvVCException, wheel().PyNvVCExceptionUnsupported, RuntimeError


def _summary(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split())[:300]


def call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call the wheel. Its errors become `GpuError` or, if the file may be to blame, a refusal."""
    try:
        return function(*args, **keywords)
    except _wheel_errors() as error:
        codes = re.findall(r"(?:Error code|returned error)\D{0,4}(\d+)", str(error))
        if _MACHINE_FAULTS.intersection(map(int, codes)) or "OUT_OF_MEMORY" in str(error):
            raise GpuError(f"the GPU failed: {_summary(error)}") from None
        raise RefusedError("NVDEC reported an error") from None


@functools.cache
def capabilities(gpu: int, codec: str, chroma: str, bit_depth: int) -> Capabilities:
    """`codec` and `chroma` are the wheel's names, such as "H264" and "420"."""
    nvc = wheel()
    try:
        caps = nvc.GetDecoderCaps(
            gpuid=gpu,
            codec=getattr(nvc.cudaVideoCodec, codec),
            chromaformat=getattr(nvc.cudaVideoChromaFormat, chroma),
            bitdepth=bit_depth,
        )
    except _wheel_errors() as error:
        raise GpuError(f"GPU {gpu} does not answer ({_summary(error)})") from None
    limits = ("width_min", "height_min", "width_max", "height_max", "mb_num_max")
    return Capabilities(
        bool(caps["supported"]), caps["num_decoder_engines"], *(caps[name] for name in limits)
    )


@functools.cache
def why_unavailable(gpu: int) -> str:
    """Why this process cannot use NVDEC on a GPU, or ""."""
    try:
        return "" if capabilities(gpu, "H264", "420", 8).supported else f"GPU {gpu} has no NVDEC"
    except GpuError as error:
        return str(error)


def describe_machine() -> Machine:
    """Leaves a CUDA context in this process, so call it where decoding will happen."""
    if problem := why_unavailable(0):
        return Machine(0, 0, problem)
    count = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    # The engine count is given per format, and every engine decodes 8-bit H.264.
    return Machine(count.value, max(1, capabilities(0, "H264", "420", 8).engines), "")


def describe_machine_from_outside() -> Machine:
    """As `describe_machine`, but from a short-lived process, so that no GPU memory stays taken."""
    if not _has_cuda_library():
        return Machine(0, 0, "there is no NVIDIA driver")
    try:
        result = subprocess.run(
            [sys.executable, "-m", __name__], capture_output=True, text=True, timeout=120
        )
    except subprocess.TimeoutExpired:
        return Machine(0, 0, "the NVIDIA driver did not answer within 2 minutes")
    for line in result.stdout.splitlines():
        if line.startswith('{"gpus"'):
            return Machine(**json.loads(line))
    said = (result.stderr or result.stdout).strip().splitlines()[-1:]
    return Machine(0, 0, f"asking the NVIDIA driver ended with status {result.returncode} {said}")


def visible_gpus(count: int) -> list[str]:
    """The machine's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else [str(number) for number in range(count)]


def _has_cuda_library() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


if __name__ == "__main__":
    print(json.dumps(describe_machine()._asdict()))
