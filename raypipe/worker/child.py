"""The process in which native decoders run, so that a crash or a hang there costs one clip."""

import ctypes
import gc
import itertools
import mmap
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO

from raypipe import heartbeat
from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec
from raypipe.config.base import DecoderChoice
from raypipe.sample import ClipRequest
from raypipe.storage import blame
from raypipe.storage.lookup import file_of
from raypipe.synthetic import write_clip
from raypipe.worker import messages
from raypipe.worker.work import Work

_PR_SET_PDEATHSIG = 1


class _Inbox(Iterator[ClipRequest]):
    """Receives the supervisor's messages on a thread. Iterating gives the requests so far."""

    def __init__(self, connection: Connection) -> None:
        self._requests: deque[ClipRequest] = deque()
        self.has_news = threading.Event()
        self.free_slots = threading.Semaphore(messages.SLOTS)
        threading.Thread(target=self._receive, args=(connection,), daemon=True).start()

    def _receive(self, connection: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                if isinstance(message := connection.recv(), messages.Requests):
                    paths = (request.row["path"] for request in message.requests)
                    blame.expect(file_of(path) for path in paths if "://" in path)
                    self._requests.extend(message.requests)
                    self.has_news.set()
                else:
                    self.free_slots.release()
        os._exit(1)  # The supervisor is gone.

    def __next__(self) -> ClipRequest:
        if not self._requests:
            raise StopIteration
        return self._requests.popleft()


def _serve(connection: Connection, slots: list[IO[bytes]]) -> None:
    start: messages.Start = connection.recv()
    sys.path[:] = start.sys_path
    work: Work = pickle.loads(start.work)
    work.prepare(start.decoder)
    gc.freeze()
    gc.enable()
    connection.send(messages.Ready())
    if start.self_test:
        _decode_generated_clip(start.decoder)
        connection.send(messages.Ready())

    inbox, turns = _Inbox(connection), itertools.cycle(range(messages.SLOTS))
    while inbox.has_news.wait():
        inbox.has_news.clear()
        for answer in work.answers(inbox):
            inbox.free_slots.acquire()
            _write(answer, slots[turn := next(turns)])
            connection.send(messages.AnswerInSlot(turn))
            del answer


def _write(answer: messages.Answer, slot: IO[bytes]) -> None:
    slot.seek(0)
    pickle.dump(answer, slot, pickle.HIGHEST_PROTOCOL)
    slot.flush()


def _decode_generated_clip(decoder: DecoderChoice) -> None:
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        write_clip(file.name, seconds=0.2, height=144, width=256)
        ClipLoader(ClipSpec(audio=None), decoder, arrays="numpy")(file.name)


def main() -> None:
    socket_descriptor, heartbeat_descriptor, *slots = map(int, sys.argv[1:])
    if sys.platform == "linux":  # The kernel ends an orphan even while a decoder holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor handles Ctrl-C.
    heartbeat.share(mmap.mmap(heartbeat_descriptor, 0))
    connection = Connection(socket_descriptor)
    try:
        _serve(connection, [os.fdopen(each, "r+b") for each in slots])
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the supervisor raises it again
        with suppress(ConnectionError):
            connection.send(messages.Failed(messages.portable(error)))
