"""Released versions of raypipe, taken from git's history."""

import io
import subprocess
import tarfile

import numpy as np
import pytest
import torch

from tests.support.jobs import REPOSITORY
from tests.support.speed import QUICK_STARTUP

RELEASES = {"0.1.0": "1a918ac", "0.2.0": "817807b"}
_SPARSE_COLUMNS = ("/start", "/end")
CURRENT = {"environment": {"PYTHONPATH": f"{REPOSITORY}:{QUICK_STARTUP}"}}


def check_out(version, folder):
    """Return the options with which a program imports that version, which goes into `folder`."""
    commit = RELEASES[version]
    command = ["git", "archive", commit, "raypipe"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return {"environment": {"PYTHONPATH": f"{folder}:{QUICK_STARTUP}"}, "cwd": folder}


def assert_same(new, old, where=""):
    """A column that some rows lack is now in every batch, as a list. All else is as it was."""
    if isinstance(new, list) and torch.is_tensor(old) and where.endswith(_SPARSE_COLUMNS):
        old = old.tolist()
        new = [was if now is None and not was else now for now, was in zip(new, old, strict=True)]
    assert isinstance(new, type(old)), where
    if isinstance(old, dict):
        assert new.keys() >= old.keys(), where
        assert all(new[name] == [None] * len(new["key"]) for name in new.keys() - old.keys()), where
        for name in old:
            assert_same(new[name], old[name], f"{where}/{name}")
    elif isinstance(old, list | tuple):
        for pair in zip(new, old, strict=True):
            assert_same(*pair, where)
    elif isinstance(old, np.ndarray | torch.Tensor):
        assert new.dtype == old.dtype, where
        assert np.array_equal(new, old), where
    else:
        assert new == old, where
