"""The process in which native decoders run, so that a crash or a hang there costs one clip.

It takes a list of rows at a time from its supervisor, and answers each row in order.
"""

import ctypes
import io
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple

from raypipe import pulse
from raypipe.errors import DecodeError, GpuError, JobError, StorageError

if TYPE_CHECKING:
    from raypipe.loader import ClipLoader

SELF_TEST = "self-test"
_PR_SET_PDEATHSIG = 1


class Answer(NamedTuple):
    outcome: dict[str, Any] | DecodeError | None
    """A stored record, or why there is none. None where no row was asked for."""
    seconds: dict[str, float]


def portable(error: Exception) -> Exception:
    """An error that is not the clip's, in a form that any process can unpickle.

    A machine's fault keeps its one line. A bug brings its traceback.
    """
    if type(error) in (GpuError, JobError, StorageError):
        return error
    if isinstance(error, OSError | MemoryError | OverflowError):
        return JobError(f"on {socket.gethostname()}: {str(error) or type(error).__name__}")
    return JobError(
        f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"
    )


def _die_with_parent(parent_id: int) -> None:
    if sys.platform == "linux":  # the kernel does it, even while a decoder holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent_id:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _self_test(decoder: Any) -> None:
    from raypipe.decode.reader import VideoReader
    from raypipe.synthetic import write_clip

    write_clip(file := io.BytesIO(), seconds=0.2, height=144, width=256)
    VideoReader(file, decoder)[:]


def _answer_rows(
    connection: Connection, loader: "ClipLoader", rows: list[Any], settings: dict[str, Any]
) -> None:
    from raypipe.shards.records import encode_sample

    for outcome in loader.map(rows):
        start = time.perf_counter()
        if not isinstance(outcome, DecodeError):
            outcome = encode_sample(outcome, settings)
        seconds, loader.seconds = loader.seconds, defaultdict(float)
        connection.send(Answer(outcome, {**seconds, "write": time.perf_counter() - start}))


def _serve(connection: Connection) -> None:
    sys.path[:] = connection.recv()  # so that a user's sampler is found as it is in the actor
    import torch

    from raypipe.loader import ClipLoader

    torch.set_num_threads(1)
    spec, decoder, settings = connection.recv()
    loader = ClipLoader(spec, decoder)
    loader.uses_nvdec()
    connection.send(Answer(None, {}))
    while True:
        if (request := connection.recv()) == SELF_TEST:
            _self_test(decoder)
            connection.send(Answer(None, {}))
        else:
            _answer_rows(connection, loader, request, settings)


def main() -> None:
    parent_id, socket_descriptor, pulse_descriptor = map(int, sys.argv[1:])
    _die_with_parent(parent_id)
    pulse.share(mmap.mmap(pulse_descriptor, pulse.SIZE_BYTES))
    connection = Connection(socket_descriptor)
    try:
        _serve(connection)
    except Exception as error:  # noqa: BLE001 - the supervisor raises it again
        connection.send(portable(error))
