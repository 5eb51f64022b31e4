"""Writes a few rows' shards with a job in this process, and compares samples."""

import os

import torch

from raypipe import ClipLoader, Job
from raypipe.job.run import run_job
from raypipe.manifest import Manifest
from raypipe.manifest.table import Table
from tests.support.executors import InProcessExecutor


def manifest_of(rows):
    return Manifest(Table.from_records(enumerate(rows)).columns)


def write_shards(out, awkward, rows, clip, **settings):
    """Return the samples that a `ClipLoader` gives. A row with no path is the plain clip."""
    rows = [
        {"key": f"k{at}", "path": str(awkward / "plain.mp4"), **row} for at, row in enumerate(rows)
    ]
    settings = {"max_failed": 1, "progress": False, "split_seconds": None} | settings
    run_job(Job(manifest=rows, output=out, clip=clip, **settings), InProcessExecutor())
    return list(ClipLoader(clip, "cpu").map(rows))


def unfinish(out, shard):
    """Leave the folder as a run would that was killed before it wrote this shard."""
    (out / "_receipts" / f"shard-{shard:05}.json").unlink()
    (file,) = out.glob(f"shard-{shard:05}.*")
    file.unlink()


def assert_same(stored, loaded):
    assert stored.keys() == loaded.keys()
    for name, value in loaded.items():
        if torch.is_tensor(value):
            torch.testing.assert_close(stored[name], value, atol=0, rtol=0)
        else:
            assert stored[name] == value


def flip_bit(file, at, bit=0):
    """Damage a file as a disk would, without changing its time."""
    before = file.stat()
    data = bytearray(file.read_bytes())
    data[at] ^= 1 << bit
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
