"""What the NVIDIA driver offers. Needs neither torch nor Ray.

Run as a module, it reports `describe_machine()`.
"""

import ctypes
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from raypipe.errors import GpuError

# CUresult codes that blame the machine: memory, the driver's state, the device, or the context.
_MACHINE_FAULTS = {2, 3, 4, 46, 100, 101, 201, 214, 220, 304, *range(700, 720), *range(802, 812)}
_SECONDS, _MARK = 300, "result: "


class RefusedError(Exception):
    """NVDEC cannot be relied on for this file. The CPU decoder then judges it."""


class DamageError(RefusedError):
    """NVDEC reported a damaged frame, or left one out. Its decoder still works."""


class SurfaceFormat(NamedTuple):
    """What one hardware decoder is bound to. The defaults are what every engine decodes."""

    gpu: int
    codec: str = "H264"
    chroma: str = "420"
    bit_depth: int = 8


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
def library() -> Any:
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


def _library_errors() -> tuple[type[Exception], ...]:
    """Return the library's error types. None may escape, as they cannot be unpickled."""
    return library().PyNvVCException, library().PyNvVCExceptionUnsupported, RuntimeError


def _summary(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split())[:300]


@contextmanager
def library_errors_as_ours() -> Iterator[None]:
    """Raise PyNvVideoCodec's errors as `GpuError`, or `RefusedError` if a file may be to blame."""
    try:
        yield
    except _library_errors() as error:
        codes = re.findall(r"(?:Error code|returned error)\D{0,4}(\d+)", str(error))
        if _MACHINE_FAULTS.intersection(map(int, codes)) or "OUT_OF_MEMORY" in str(error):
            raise GpuError(f"the GPU failed: {_summary(error)}") from None
        raise RefusedError("NVDEC reported an error") from None


@functools.cache
def capabilities(surface: SurfaceFormat) -> Capabilities:
    gpu, codec, chroma, bit_depth = surface
    nvc = library()
    try:
        caps = nvc.GetDecoderCaps(
            gpuid=gpu,
            codec=getattr(nvc.cudaVideoCodec, codec),
            chromaformat=getattr(nvc.cudaVideoChromaFormat, chroma),
            bitdepth=bit_depth,
        )
    except _library_errors() as error:
        raise GpuError(f"GPU {gpu} does not answer ({_summary(error)})") from None
    limits = ("width_min", "height_min", "width_max", "height_max", "mb_num_max")
    return Capabilities(*(caps[name] for name in ("supported", "num_decoder_engines", *limits)))


@functools.cache
def why_unavailable(gpu: int) -> str:
    """Why this process cannot use NVDEC on a GPU, or ""."""
    try:
        return "" if capabilities(SurfaceFormat(gpu)).supported else f"GPU {gpu} has no NVDEC"
    except GpuError as error:
        return str(error)


def describe_machine() -> Machine:
    """Ask the driver about the GPUs. This leaves a CUDA context in the calling process."""
    if problem := why_unavailable(0):
        return Machine(0, 0, problem)
    count = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    return Machine(count.value, max(1, capabilities(SurfaceFormat(0)).engines), "")


def describe_machine_from_outside() -> Machine:
    """Run `describe_machine` in a short-lived process, so that no GPU memory stays taken."""
    if not _has_cuda_library():
        return Machine(0, 0, "there is no NVIDIA driver")
    results, problem = run_isolated("-m", __name__)
    return Machine(*results[0]) if results else Machine(0, 0, f"the NVIDIA driver fails: {problem}")


def run_isolated(*arguments: str, **environment: str) -> tuple[list[Any], str]:
    """Run Python in another process. Return what it passed to `report`, and why it failed or ""."""
    command, env = [sys.executable, *arguments], os.environ | environment
    try:
        ended = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, env=env)
    except subprocess.TimeoutExpired:
        return [], f"it did not finish within {_SECONDS} s"
    results = [json.loads(each) for each in re.findall(f"^{_MARK}(.*)", ended.stdout, re.M)]
    last_words = ended.stderr.strip().rpartition("\n")[2]
    problem = last_words or f"it ended with status {ended.returncode}"
    return results, problem if ended.returncode else ""


def report(result: object) -> None:
    """Pass a result to `run_isolated`. It is marked, as the driver prints to stdout too."""
    print(f"\n{_MARK}{json.dumps(result)}", flush=True)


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
    report(describe_machine())
