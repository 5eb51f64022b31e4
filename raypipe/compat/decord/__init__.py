"""decord's interface on top of raypipe, so that a program for decord needs only another import.

docs/migrating.md lists what differs from decord.

Example:
    ```python
    from raypipe.compat import decord

    frames = decord.VideoReader("match.mp4").get_batch([0, 5]).asnumpy()
    ```
"""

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
