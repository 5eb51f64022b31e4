"""Builds the stand-in driver and loads it into the test process."""

import ctypes
import os
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

_CALLS = {
    "created": b"cuvidCreateDecoder",
    "destroyed": b"cuvidDestroyDecoder",
    "reconfigured": b"cuvidReconfigureDecoder",
    "decoded": b"cuvidDecodePicture",
    "checked": b"cuvidGetDecodeStatus",
    "contexts": b"cuCtxCreate_v2",
}


class UnavailableError(Exception):
    pass


def has_real_driver():
    """Call this before the stand-in is loaded."""
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "standin_count")
    except OSError:
        return False


def build(folder):
    built = subprocess.run(
        ["sh", Path(__file__).with_name("build.sh"), folder], capture_output=True, text=True
    )
    if built.returncode:
        cause = next((line for line in built.stderr.splitlines() if "error" in line), None)
        raise UnavailableError(
            "cannot build the stand-in driver, which needs gcc, libavcodec-dev and "
            f"libffmpeg-nvenc-dev: {cause or built.stderr.strip()}"
        )


def environment_for(folder, **settings):
    """For a child process. `ENGINES=3` sets STANDIN_ENGINES."""
    search = os.pathsep.join(filter(None, [str(folder), os.getenv("LD_LIBRARY_PATH")]))
    chosen = {f"STANDIN_{name}": str(value) for name, value in settings.items()}
    return {"LD_LIBRARY_PATH": search, **chosen}


class StandIn:
    def __init__(self, folder):
        build(folder)
        self.folder = folder
        # Once loaded, they answer to their bare names. Child processes stay without a driver
        # unless they are given `environment`.
        self.cuda = ctypes.CDLL(str(folder / "libcuda.so.1"))
        self._others = [
            ctypes.CDLL(str(folder / name)) for name in ("libnvidia-encode.so.1", "libnvcuvid.so.1")
        ]

    def environment(self, **settings):
        return environment_for(self.folder, **settings)

    @contextmanager
    def counting(self):
        """Gives a counter that, after the block, holds the driver calls made within it."""
        calls = Counter({label: -self.cuda.standin_count(name) for label, name in _CALLS.items()})
        yield calls
        calls.update({label: self.cuda.standin_count(name) for label, name in _CALLS.items()})
