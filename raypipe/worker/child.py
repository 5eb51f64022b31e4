"""The process in which native decoders run, so that a crash or a hang there costs one clip."""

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
from raypipe.sample import ClipRequest
from raypipe.storage.health import StoreHealth
from raypipe.synthetic import write_clip
from raypipe.worker import messages
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.process import end_with_parent
from raypipe.worker.work import Work


class _Inbox(Iterator[ClipRequest]):
    """Receives the supervisor's messages on a thread. Iterating gives the requests so far."""

    def __init__(self, connection: Connection, store_health: StoreHealth) -> None:
        self._requests: deque[ClipRequest] = deque()
        self._store_health = store_health
        self.has_news = threading.Event()
        self.free_buffers = threading.Semaphore(messages.ANSWER_BUFFERS)
        threading.Thread(target=self._receive, args=(connection,), daemon=True).start()

    def _receive(self, connection: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = connection.recv()
                if isinstance(message, messages.BufferIsFree):
                    self.free_buffers.release()
                    continue
                self._store_health.expect(request.row["path"] for request in message.requests)
                self._requests.extend(message.requests)
                self.has_news.set()
        os._exit(1)  # The supervisor is gone.

    def __next__(self) -> ClipRequest:
        if not self._requests:
            raise StopIteration
        return self._requests.popleft()


def _serve(connection: Connection, buffers: list[IO[bytes]]) -> None:
    start: messages.Start = connection.recv()
    sys.path[:] = start.sys_path
    work: Work = pickle.loads(start.work)
    work.prepare(start.decoder, start.store_health)
    gc.freeze()
    gc.enable()
    connection.send(messages.Ready())
    if start.self_test:
        _decode_generated_clip(start.decoder)
        connection.send(messages.Ready())

    inbox = _Inbox(connection, start.store_health)
    # The supervisor frees the buffers in the order in which they were filled.
    buffer_numbers = itertools.cycle(range(len(buffers)))
    while inbox.has_news.wait():
        inbox.has_news.clear()
        for answer in work.answers(inbox):
            inbox.free_buffers.acquire()
            number = next(buffer_numbers)
            _write(answer, buffers[number])
            connection.send(messages.AnswerInBuffer(number))
            del answer  # It may be hundreds of megabytes, and the next clip is about to load.


def _write(answer: messages.Answer, buffer: IO[bytes]) -> None:
    buffer.seek(0)
    pickle.dump(answer, buffer, pickle.HIGHEST_PROTOCOL)
    buffer.flush()


def _decode_generated_clip(decoder: DecoderSetup) -> None:
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        write_clip(file.name, seconds=0.2, height=144, width=256)
        loader = ClipLoader(ClipSpec(audio=None), arrays="numpy")
        loader.use_decoder(decoder.connect().decoder)
        loader(file.name)


def main() -> None:
    socket_descriptor, heartbeat_descriptor, *buffer_descriptors = map(int, sys.argv[1:])
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor handles Ctrl-C.
    heartbeat.share(mmap.mmap(heartbeat_descriptor, 0))
    connection = Connection(socket_descriptor)
    try:
        _serve(connection, [os.fdopen(each, "r+b") for each in buffer_descriptors])
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the supervisor raises it again
        with suppress(ConnectionError):
            connection.send(messages.Failed(messages.portable(error)))
