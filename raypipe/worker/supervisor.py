"""Runs the loader in a child process, and decides whether a death is the clip's fault."""

import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Literal

from raypipe import heartbeat
from raypipe.errors import DecodeError, GpuError, JobError
from raypipe.worker.child import SLOTS, Answer, Request

_START_SECONDS = 600  # importing torch from a cold network disk can take minutes
_STORAGE_STALL_SECONDS = 300
_MAX_OUTSIDE_KILLS = 4
_POLL_SECONDS = 0.2
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# glibc would return each clip's pictures to the kernel, and fault them in again for the next.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_CHILD_PROGRAM = """# raypipe decoder
import sys; sys.path.append({!r}); from raypipe.worker.child import main; main()"""


class _ChildLostError(Exception):
    def __init__(self, how: Literal["crashed", "timeout", "killed", "storage"], cause: str) -> None:
        super().__init__(cause)
        self.how = how


def _memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("raypipe"), "r+b")
    return tempfile.TemporaryFile()


class _Child:
    def __init__(self, spawner: ThreadPoolExecutor, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        self._slots = [_memory_file() for _ in range(SLOTS)]
        self.is_ready = False
        with theirs, _memory_file() as shared:
            shared.truncate(heartbeat.SIZE_BYTES)
            self._pulse = heartbeat.Pulse(mmap.mmap(shared.fileno(), heartbeat.SIZE_BYTES))
            descriptors = [theirs.fileno(), *(each.fileno() for each in (shared, *self._slots))]
            program = _CHILD_PROGRAM.format(str(Path(__file__).parents[2]))
            self._process = spawner.submit(
                subprocess.Popen,
                [sys.executable, "-c", program, *map(str, (os.getpid(), *descriptors))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_ALLOCATOR, **os.environ, **_ONE_THREAD, **environment},
            ).result()
        self.connection = Connection(ours.detach())

    def send(self, message: Any, pickled: bool = False) -> None:
        with suppress(ConnectionError):  # `receive` finds out how it died
            (self.connection.send_bytes if pickled else self.connection.send)(message)

    def receive(self, timeout_seconds: float) -> Answer:
        """Waits as long as the child shows progress at least every `timeout_seconds`."""
        # Polls are counted, not seconds, so that a suspended machine times no clip out.
        beats, quiet_seconds = self._pulse.beats, 0.0
        while not self.connection.poll(_POLL_SECONDS):
            quiet_seconds = 0 if beats != self._pulse.beats else quiet_seconds + _POLL_SECONDS
            beats = self._pulse.beats
            if self._pulse.is_waiting_for_storage:
                if quiet_seconds > max(timeout_seconds, _STORAGE_STALL_SECONDS):
                    raise _ChildLostError("storage", f"no data came for {quiet_seconds:.0f} s")
            elif quiet_seconds > timeout_seconds + self._pulse.allowance_seconds:
                cause = f"decoding made no progress for {quiet_seconds:.0f} s"
                raise _ChildLostError("timeout", cause)
        try:
            message: int | Exception = self.connection.recv()
        except (EOFError, OSError):
            raise self._cause_of_death() from None
        if isinstance(message, Exception):
            raise message
        slot = self._slots[message]
        with mmap.mmap(slot.fileno(), 0, access=mmap.ACCESS_READ) as data:
            answer: Answer = pickle.loads(data)
        self.send("read")
        return answer

    def _cause_of_death(self) -> _ChildLostError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)  # writing a core dump takes a while
        status = self._process.returncode or 0
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return _ChildLostError("killed", "the decoder was killed, perhaps for lack of memory")
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return _ChildLostError("crashed", f"the decoder crashed ({how})")

    def kill(self) -> None:
        self._process.kill()
        self.connection.close()
        for slot in self._slots:
            slot.close()
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver, it may not die at once
            self._process.wait(10)


class Supervisor:
    """Keeps one child, and with it the decoders, from shard to shard.

    `setup` is a pickled `Setup`, and `environment` adds to the child's.
    """

    def __init__(
        self, setup: bytes, timeout_seconds: float, environment: Mapping[str, str] | None = None
    ) -> None:
        self._setup, self._timeout_seconds = setup, timeout_seconds
        self._environment = environment or {}
        self._child: _Child | None = None
        self._is_closed = False
        # The kernel ends a child when the *thread* that started it ends, so that must be one
        # that lasts as long as this process.
        self._spawner = ThreadPoolExecutor(1, "raypipe-spawner")
        self.seconds: Counter[str] = Counter()

    def start(self) -> _Child:
        """Begin to start a child, if there is none, without waiting for it."""
        if self._is_closed:
            raise JobError("the decoder process was stopped")
        if self._child is None:
            self._child = _Child(self._spawner, self._environment)
            self._child.send(sys.path)
            self._child.send(self._setup, pickled=True)
        return self._child

    def drop_child(self) -> None:
        """The next request starts a new one."""
        child, self._child = self._child, None
        if child:
            child.kill()

    def close(self) -> None:
        self._is_closed = True
        self.drop_child()

    def _running_child(self) -> _Child:
        for tries_left in reversed(range(_MAX_OUTSIDE_KILLS)):
            if (child := self.start()).is_ready:
                break
            try:
                child.receive(_START_SECONDS)
            except _ChildLostError as lost:
                self.drop_child()
                if lost.how != "killed" or not tries_left:
                    raise JobError(f"the decoder process does not start: {lost}") from None
            else:
                child.is_ready = True
                break
        return child

    def _receive(self, child: _Child) -> Any:
        answer = child.receive(self._timeout_seconds)
        self.seconds.update(answer.seconds)
        return answer.outcome

    def load(self, request: Request) -> Iterator[Any]:
        """One outcome per row, in order. A bad machine raises `JobError` or `GpuError`."""
        rows, done = request.rows, 0
        try:
            while done < len(rows):
                try:
                    child = self._running_child()
                    child.send(request._replace(rows=rows[done:]))
                    while done < len(rows):
                        outcome = self._receive(child)
                        done += 1
                        yield outcome
                except (_ChildLostError, GpuError):
                    # The child works ahead, so the row in hand is only a suspect.
                    self.drop_child()
                    outcome = self._load_alone(request._replace(rows=[rows[done]]))
                    done += 1
                    yield outcome
        finally:
            if done < len(rows):  # its later answers would pass for the next request's
                self.drop_child()

    def _load_alone(self, request: Request) -> Any:
        path = request.rows[0]["path"]
        for _ in range(_MAX_OUTSIDE_KILLS):
            child = self._running_child()
            child.send(request)
            try:
                return self._receive(child)
            except _ChildLostError as error:
                self.drop_child()
                lost = error
            if lost.how != "killed":
                break
            time.sleep(_POLL_SECONDS)
        if lost.how == "storage":
            raise JobError(f"reading {path} stalled: {lost}")
        self._check_machine()
        return DecodeError("timeout" if lost.how == "timeout" else "crashed", path, str(lost))

    def _check_machine(self) -> None:
        """A clip is blamed only if this machine can still decode a sound one."""
        for tries_left in reversed(range(_MAX_OUTSIDE_KILLS)):
            child = self._running_child()
            child.send(Request("self-test", [{}]))
            try:
                child.receive(max(self._timeout_seconds, 20))
                return
            except _ChildLostError as lost:
                self.drop_child()
                if lost.how != "killed" or not tries_left:
                    cause = f"{socket.gethostname()} cannot decode even a generated clip: {lost}"
                    raise JobError(cause) from None
