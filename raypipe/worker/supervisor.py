"""Runs work in a child process, and decides whether the child's death is the clip's fault."""

import os
import pickle
import socket
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from raypipe.config.base import DecoderChoice
from raypipe.errors import DecodeError, GpuError, JobError, WarnOnce, printable
from raypipe.sample import ClipRequest, Row
from raypipe.worker.messages import Answer, Start
from raypipe.worker.process import POLL_SECONDS, ChildLostError, ChildProcess
from raypipe.worker.work import Work

_START_SECONDS = 600  # Importing torch from a cold network disk can take minutes.
_MAX_OUTSIDE_KILLS = 4
_MAX_REQUESTS_AHEAD = 256

_MAX_CHILDREN = 16


class Supervisor:
    """Keeps one child, and with it the decoders, from shard to shard.

    Args:
        work: A pickled `Work`.
        timeout_seconds: How long a clip may go without progress.
        decoder: The decoder that the child uses.
        gpu: The only GPU that the child sees, as CUDA_VISIBLE_DEVICES names it.
    """

    def __init__(
        self,
        work: bytes,
        timeout_seconds: float,
        decoder: DecoderChoice = "cpu",
        gpu: str | None = None,
    ) -> None:
        self._start = Start(work, decoder, sys.path, self_test=False)
        self._timeout_seconds = timeout_seconds
        self._environment = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self._is_closed = False
        self._child: ChildProcess | None = ChildProcess(self._start, self._environment)

    def answer_first(self, requests: Sequence[ClipRequest]) -> Answer:
        """Return the answer to the first request. The others are those expected next.

        A clip that crashes or hangs the child gets a `DecodeError` as its outcome. A bad machine
        raises `JobError` or `GpuError`.
        """
        child = self._child
        if child and child.unanswered and child.unanswered[0] is not requests[0]:
            self._drop_child()  # It is at work on requests that the caller has given up.
        try:
            return self._ask(requests[:_MAX_REQUESTS_AHEAD])
        except (ChildLostError, GpuError):
            # The child works ahead, so this clip is only a suspect until it has been tried alone.
            return self._ask_alone(requests[0])

    def answer_all(self, requests: Sequence[ClipRequest]) -> list[Answer]:
        starts = range(len(requests))
        return [self.answer_first(requests[at : at + _MAX_REQUESTS_AHEAD]) for at in starts]

    def _ask(self, requests: Sequence[ClipRequest]) -> Answer:
        try:
            return self._ready_child().answer_first(requests, self._timeout_seconds)
        except BaseException:
            self._drop_child()
            raise

    def _ask_alone(self, request: ClipRequest) -> Answer:
        for _ in range(_MAX_OUTSIDE_KILLS):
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
        failure = DecodeError("timeout" if lost.how == "timeout" else "crashed", path, str(lost))
        return Answer(failure, {})

    def _ready_child(self, self_test: bool = False) -> ChildProcess:
        """Return the child once it is ready, starting one if there is none."""
        kills = 0
        while not (self._child and self._child.is_ready):
            if self._is_closed:
                raise JobError("the decoder process was stopped")
            start = self._start._replace(self_test=self_test)
            child = self._child = self._child or ChildProcess(start, self._environment)
            problem = "the decoder process does not start"
            try:
                child.receive(_START_SECONDS)
                if self_test:
                    problem = f"{socket.gethostname()} cannot decode even a generated clip"
                    child.receive(max(self._timeout_seconds, 20))
                child.is_ready = True
            except ChildLostError as lost:
                kills += 1
                if lost.how != "killed" or kills == _MAX_OUTSIDE_KILLS:
                    problem = f"{lost.user_code} cannot be built" if lost.user_code else problem
                    raise JobError(f"{problem}: {lost}") from None
            finally:
                if not child.is_ready:
                    self._drop_child()
        return self._child

    def _drop_child(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()

    def close(self) -> None:
        """End the child for good. Another thread may call this to stop a wait."""
        self._is_closed = True
        self._drop_child()


def children_for(rows: list[Row]) -> int:
    """Return how many children should share a quick look at each of these rows."""
    return min(len(rows), os.cpu_count() or 1, _MAX_CHILDREN)


def run_in_children(
    work: Work,
    rows: list[Row],
    timeout_seconds: float,
    decoder: DecoderChoice = "cpu",
    count: int = 1,
) -> list[Any]:
    """Share rows among `count` supervised children of this process, and return their outcomes."""
    outcomes: list[Any] = [None] * len(rows)
    warn_once = WarnOnce()

    def work_through(first: int, supervisor: Supervisor) -> None:
        requests = [ClipRequest(row) for row in rows[first::count]]
        answers = supervisor.answer_all(requests)
        outcomes[first::count] = [answer.outcome for answer in answers]
        for answer in answers:
            warn_once(answer.warnings)

    # The supervisors are closed first, so that Ctrl-C does not wait for the threads.
    with ThreadPoolExecutor(count) as threads, ExitStack() as stack:
        started = (Supervisor(pickle.dumps(work), timeout_seconds, decoder) for _ in range(count))
        supervisors = [stack.enter_context(closing(each)) for each in started]
        list(threads.map(work_through, range(count), supervisors))
    return outcomes
