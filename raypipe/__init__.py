"""From a pile of videos to training batches.

The names below load on first use, so that `import raypipe` loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raypipe.clips.loader import ClipLoader
    from raypipe.config import Augment, ClipSpec, Job
    from raypipe.decode.reader import VideoReader
    from raypipe.distributed.batch.run import run
    from raypipe.distributed.dataset import read_dataset
    from raypipe.distributed.streaming.stream import stream
    from raypipe.errors import ConfigError, DecodeError, GpuError, JobError, StorageError
    from raypipe.manifest import read_manifest
    from raypipe.shards.reader import read_shards
    from raypipe.training.batches import collate
    from raypipe.training.dataset import ClipDataset

__all__ = [
    "Augment",
    "ClipDataset",
    "ClipLoader",
    "ClipSpec",
    "ConfigError",
    "DecodeError",
    "GpuError",
    "Job",
    "JobError",
    "StorageError",
    "VideoReader",
    "collate",
    "read_dataset",
    "read_manifest",
    "read_shards",
    "run",
    "stream",
]

_HOMES = {
    "Augment": "config",
    "ClipDataset": "training.dataset",
    "ClipLoader": "clips.loader",
    "ClipSpec": "config",
    "ConfigError": "errors",
    "DecodeError": "errors",
    "GpuError": "errors",
    "Job": "config",
    "JobError": "errors",
    "StorageError": "errors",
    "VideoReader": "decode.reader",
    "collate": "training.batches",
    "read_dataset": "distributed.dataset",
    "read_manifest": "manifest",
    "read_shards": "shards.reader",
    "run": "distributed.batch.run",
    "stream": "distributed.streaming.stream",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raypipe' has no attribute {name!r}")
    return getattr(import_module(f"raypipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
