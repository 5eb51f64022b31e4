"""The process in which native decoders run, so that a crash or a hang there costs one clip.

It takes a list of rows at a time from its supervisor, and answers each row in order.
"""

import ctypes
import gc
import io
import itertools
import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple

from raypipe import heartbeat
from raypipe.errors import DecodeError, GpuError, JobError, StorageError
from raypipe.sample import Row

if TYPE_CHECKING:
    from raypipe.config import Job
    from raypipe.config.base import DecoderChoice

SLOTS = 2
"""Answers pass through this many files in memory, so the child can work that far ahead."""
_KEPT_SLOT_BYTES = 64 << 20
_PR_SET_PDEATHSIG = 1


class Setup(NamedTuple):
    job: "Job"
    decoder: "DecoderChoice"


class Request(NamedTuple):
    wants: Literal["record", "sample", "blank", "span", "self-test"]
    rows: Sequence[Row]
    epoch: int = 0
    above_seconds: float = 0.0
    """For a `span`: see `splitting.measure`."""


class Answer(NamedTuple):
    outcome: Any
    """What was asked for, or a `DecodeError`."""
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


class _Worker:
    def __init__(self, setup: Setup) -> None:
        from raypipe.clips.loader import ClipLoader

        self._job = job = setup.job
        device = job.device if setup.decoder != "cpu" else "cpu"
        self._loader = ClipLoader(job.clip, setup.decoder, device, arrays="numpy")
        self._why_not_nvdec = self._loader.prepare()

    def answers(self, request: Request) -> Iterator[Answer]:
        from raypipe.shards.records import encode_sample

        loader, job = self._loader, self._job
        if request.wants not in ("record", "sample"):
            yield from (Answer(self._chore(request, row), {}) for row in request.rows)
            return
        threads = job.decoders_per_actor if loader.uses_nvdec() else 1
        outcomes = loader.map(request.rows, request.epoch, threads)
        for outcome, row in zip(outcomes, request.rows, strict=True):
            start = time.perf_counter()
            if not isinstance(outcome, DecodeError):
                outcome["fallback_reason"] = outcome["fallback_reason"] or self._why_not_nvdec
                if request.wants == "record":
                    outcome = encode_sample(outcome, row, job)
            seconds, loader.seconds = loader.seconds, defaultdict(float)
            yield Answer(outcome, {**seconds, "write": time.perf_counter() - start})

    def _chore(self, request: Request, row: Row) -> Any:
        from raypipe.clips.chunks import measure
        from raypipe.decode.decoder import FrameDecoder
        from raypipe.decode.demux.media import MediaFile
        from raypipe.decode.geometry import Framing
        from raypipe.synthetic import write_clip

        if request.wants == "blank":
            return self._loader.blank(row)
        if request.wants == "span":
            try:
                return measure(self._job.clip, row, request.above_seconds)
            except DecodeError as error:
                return error
        write_clip(file := io.BytesIO(), seconds=0.2, height=144, width=256)
        with MediaFile(file, audio=False) as media:
            track = media.require_video()
            framing = Framing(track.native_shape, "crop", track.orientation)
            decode = FrameDecoder("nvdec" if self._loader.uses_nvdec() else "cpu", "cpu")
            decode(track, range(5), [framing] * 5)
        return None


def _serve(connection: Connection, slots: list[IO[bytes]]) -> None:
    sys.path[:] = connection.recv()  # so that a user's sampler is found as it is in the actor
    gc.disable()  # imports make many objects and no garbage
    worker = _Worker(connection.recv())
    gc.freeze()
    gc.enable()
    turns = itertools.cycle(range(SLOTS))
    answers: Iterable[Answer] = [Answer(None, {})]
    while True:
        unread = 0
        for answer in answers:
            if unread == SLOTS:
                connection.recv()
                unread -= 1
            slot = slots[turn := next(turns)]
            slot.seek(0)
            pickle.dump(answer, slot, pickle.HIGHEST_PROTOCOL)
            if os.fstat(slot.fileno()).st_size > max(_KEPT_SLOT_BYTES, 2 * slot.tell()):
                slot.truncate()
            slot.flush()
            connection.send(turn)
            unread += 1
        for _ in range(unread):
            connection.recv()
        answers = worker.answers(connection.recv())


def main() -> None:
    parent_id, socket_descriptor, pulse_descriptor, *slots = map(int, sys.argv[1:])
    _die_with_parent(parent_id)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is its supervisor's to handle
    heartbeat.share(mmap.mmap(pulse_descriptor, heartbeat.SIZE_BYTES))
    connection = Connection(socket_descriptor)
    try:
        _serve(connection, [os.fdopen(each, "r+b") for each in slots])
    except Exception as error:  # noqa: BLE001 - the supervisor raises it again
        with suppress(ConnectionError):
            connection.send(portable(error))
