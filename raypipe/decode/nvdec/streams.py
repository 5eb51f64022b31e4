"""CUDA streams, and how a tensor passes from one to another.

Where torch has no CUDA, NVDEC's frames land on the host, and None stands for a stream or an event.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def hand_over(tensor: torch.Tensor, ready: "torch.cuda.Event | None") -> torch.Tensor:
    """Return a tensor that another stream has made, safe to use on this thread's current stream.

    `ready` fires when that other stream is done with it.
    """
    if ready is not None:
        stream = torch.cuda.current_stream(tensor.device)
        stream.wait_event(ready)
        # Once freed, the memory must not go back to its maker until this stream is done.
        tensor.record_stream(stream)
    return tensor


def frames_device(gpu: int) -> torch.device:
    """Return where the frames land that this GPU decodes."""
    return torch.device("cuda", gpu) if torch.cuda.is_available() else torch.device("cpu")


class SideStream:
    """A stream of raypipe's own, which never waits for the user's."""

    def __init__(self, gpu: int) -> None:
        self.device = frames_device(gpu)
        self._stream = torch.cuda.Stream(gpu) if self.device.type == "cuda" else None

    @property
    def handle(self) -> int:
        """The driver's name for the stream, or 0 if there is none."""
        return int(self._stream.cuda_stream) if self._stream else 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """Queue the calling thread's GPU work on this stream, within the block."""
        if self._stream is None:
            yield
            return
        # A new thread's device is GPU 0. Leaving `stream` alone would switch back to that one, and
        # so open a CUDA context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def record_event(self) -> "torch.cuda.Event | None":
        return self._stream.record_event() if self._stream else None
