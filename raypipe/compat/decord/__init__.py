"""decord's readers, on raypipe: `from raypipe.compat import decord`. See docs/migrating.md."""

from raypipe.compat.decord import bridge, ndarray
from raypipe.compat.decord.ndarray import NDArray, cpu, gpu
from raypipe.compat.decord.readers import AudioReader, AVReader, DECORDError, VideoReader

__all__ = [
    "AVReader",
    "AudioReader",
    "DECORDError",
    "NDArray",
    "VideoReader",
    "bridge",
    "cpu",
    "gpu",
    "ndarray",
]
