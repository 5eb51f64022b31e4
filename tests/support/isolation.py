"""Keeps the tests, and all that they start, on this machine."""

import atexit
import ctypes
import fcntl
import os
import shutil
import socket
import struct
import sys
import tempfile
from pathlib import Path

_CLONE_NEWNET, _SET_INTERFACE_FLAGS, _UP = 0x40000000, 0x8914, 1


def close_off():
    """Call once, before any thread starts and before Ray is imported."""
    # Without this file in its home, a Ray head asks the cloud metadata addresses where it runs.
    home = Path(tempfile.mkdtemp(prefix="raypipe-test-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in list(os.environ):
        if name.startswith(("RAY_", "AWS_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import raypipe
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        AWS_EC2_METADATA_DISABLED="true",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",  # tests run side by side, and idle threads spin
        OPENBLAS_NUM_THREADS="1",
    )
    # Where it is permitted, also take away every interface but loopback.
    if sys.platform == "linux" and ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
