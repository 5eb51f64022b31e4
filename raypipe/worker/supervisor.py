"""Runs work in a child process, and decides whether the child's death is the clip's fault."""

import itertools
import socket
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence

from raypipe.errors import GpuError, JobError, printable
from raypipe.sample import ClipRequest
from raypipe.storage.health import StoreHealth
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.messages import Answer, Start
from raypipe.worker.process import (
    MAX_OUTSIDE_KILLS,
    POLL_SECONDS,
    START_SECONDS,
    ChildLostError,
    ChildProcess,
)

_MAX_REQUESTS_AHEAD = 256


class Supervisor:
    """Keeps one child from shard to shard.

    Args:
        work: A pickled `Work`.
        timeout_seconds: How long a clip may go without progress.
        store_health: What the child knows of the stores that hold the videos.
        decoder: The decoder that the child uses.
    """

    def __init__(
        self,
        work: bytes,
        timeout_seconds: float,
        store_health: StoreHealth,
        decoder: DecoderSetup,
    ) -> None:
        group = decoder.group or uuid.uuid4().hex
        decoder = decoder._replace(group=group, timeout_seconds=timeout_seconds)
        self._start = Start(work, decoder, store_health, sys.path, self_test=False)
        self._timeout_seconds = timeout_seconds
        self._environment = {}
        if decoder.gpu is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = decoder.gpu
        self._queue: deque[ClipRequest] = deque()
        self._queue_lock = threading.Lock()
        self._is_closed = False
        self._child: ChildProcess | None = ChildProcess(self._start, self._environment)

    def answers(self, requests: Sequence[ClipRequest]) -> Iterator[Answer]:
        """Queue these requests, and return an iterator over their answers, in order.

        The child works ahead through the queue. So another thread may call this before the earlier
        answers have been read, which keeps the decoders busy between calls. Read the iterators on
        one thread at a time, in the order in which they were made. Starting on one gives up what is
        left of the earlier ones.

        A clip that crashes or hangs the child gets a `DecodeError` as its outcome. A bad machine
        raises `JobError` or `GpuError`.
        """
        with self._queue_lock:
            self._queue.extend(requests)
        return map(self._answer, requests)

    def _answer(self, request: ClipRequest) -> Answer:
        with self._queue_lock:
            while self._queue[0] is not request:
                self._queue.popleft()  # Its iterator has been given up.
            upcoming = list(itertools.islice(self._queue, _MAX_REQUESTS_AHEAD))
            self._queue.popleft()
        child = self._child
        if child and child.unanswered and child.unanswered[0] is not request:
            self._drop_child()  # It is at work on requests that have been given up.
        try:
            return self._ask(upcoming)
        except (ChildLostError, GpuError):
            # The child works ahead, so this clip is only a suspect until it has been tried alone.
            return self._ask_alone(request)

    def _ask(self, upcoming: list[ClipRequest]) -> Answer:
        """Return the answer to the first request, and let the child start on the others."""
        try:
            child = self._ready_child()
            unsent = upcoming[len(child.unanswered) :]
            if unsent:
                child.send_requests(unsent)
            return child.next_answer(self._timeout_seconds)
        except BaseException:
            self._drop_child()
            raise

    def _ask_alone(self, request: ClipRequest) -> Answer:
        for _ in range(MAX_OUTSIDE_KILLS):
            try:
                return self._ask([request])
            except ChildLostError as error:
                lost = error
            if lost.how != "killed":
                break
            time.sleep(POLL_SECONDS)
        path = request.row["path"]
        if lost.user_code:
            remedy = "; if it is only slow, raise timeout_seconds" if lost.how == "timeout" else ""
            clip = printable(f"clip {request.row['key']} ({path})")
            raise JobError(f"{lost.user_code} failed on {clip}: {lost}{remedy}")
        if lost.how == "storage":
            raise JobError(f"reading {path} stalled: {lost}")
        # A clip is blamed only if this machine can still decode a good one.
        self._ready_child(self_test=True)
        return Answer(lost.blamed_on(path), {})

    def _ready_child(self, self_test: bool = False) -> ChildProcess:
        """Return the child once it is ready, starting one if there is none."""
        kills = 0
        while not (self._child and self._child.is_ready):
            if self._is_closed:
                raise JobError("the decoder process was stopped")
            start = self._start._replace(self_test=self_test)
            child = self._child or ChildProcess(start, self._environment)
            self._child = child
            problem = "the decoder process does not start"
            try:
                child.receive(START_SECONDS)
                if self_test:
                    problem = f"{socket.gethostname()} cannot decode even a generated clip"
                    child.receive(max(self._timeout_seconds, 20))
                child.is_ready = True
            except ChildLostError as lost:
                kills += 1
                if lost.user_code:
                    problem = f"{lost.user_code} cannot be built"
                if lost.how != "killed" or kills == MAX_OUTSIDE_KILLS:
                    raise JobError(f"{problem}: {lost}") from None
            finally:
                if not child.is_ready:
                    self._drop_child()
        return self._child

    def _drop_child(self) -> None:
        child = self._child
        self._child = None
        if child:
            child.kill()

    def close(self) -> None:
        """End the child for good. Another thread may call this to stop a wait."""
        self._is_closed = True
        self._drop_child()
