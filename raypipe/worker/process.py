"""A supervisor's handle on one child process."""

import ctypes
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Literal

from raypipe.errors import DecodeError
from raypipe.heartbeat import Heartbeat
from raypipe.sample import ClipRequest
from raypipe.worker import messages

How = Literal["crashed", "timeout", "killed", "storage"]
POLL_SECONDS = 0.2
START_SECONDS = 600  # Importing torch from a cold network disk can take minutes.
MAX_OUTSIDE_KILLS = 4
KEPT_BUFFER_BYTES = 64 << 20
_USER_CODE_TIMEOUTS = 10  # The user's code cannot beat, so it gets this many times as long.
_STORAGE_STALL_SECONDS = 300
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# glibc would return each clip's frames to the kernel, and fault them in again for the next.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_PR_SET_PDEATHSIG = 1


def program_for(module: str, title: str) -> str:
    """Return the code for `python -c` that calls a module's `main`. `ps` shows the title."""
    # Imports make many objects and no garbage, so the collector is off until `main` is ready.
    return f"""# {title}
import gc, sys; gc.disable(); sys.path.append({str(Path(__file__).parents[2])!r})
from {module} import main; main()"""


def end_with_parent() -> None:
    """Have the kernel end this process with its parent, even while a decoder holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class ChildLostError(Exception):
    """The child died or hung. `killed` means by a signal from outside, as when memory runs out."""

    def __init__(self, how: How, cause: str) -> None:
        super().__init__(cause)
        self.how = how
        self.user_code = ""
        """The name of the user's code that was running then, if any was."""

    def blamed_on(self, path: str) -> DecodeError:
        """Return the failure of a clip that has brought this about when it was tried alone."""
        return DecodeError("timeout" if self.how == "timeout" else "crashed", path, str(self))


def loss_by_status(status: int, process: str) -> ChildLostError:
    """Describe a death by its exit status, which is negative for a signal."""
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        return ChildLostError("killed", f"{process} was killed, perhaps for lack of memory")
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return ChildLostError("crashed", f"{process} crashed ({how})")


def loss_by_silence(quiet_seconds: float) -> ChildLostError:
    return ChildLostError("timeout", f"decoding made no progress for {quiet_seconds:.0f} s")


def _memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("raypipe"), "r+b")
    return tempfile.TemporaryFile()


class ChildProcess:
    """Starts a child, sends it requests, and waits for its answers as long as it makes progress."""

    def __init__(self, start: messages.Start, environment: Mapping[str, str]) -> None:
        # Messages go out on this thread, so that a hung child never blocks the supervisor. It also
        # starts the child, as the kernel ends a child when the thread that started it ends.
        self._sender = ThreadPoolExecutor(1, "raypipe-sender")
        self._buffers = [_memory_file() for _ in range(messages.ANSWER_BUFFERS)]
        self.is_ready = False
        self.unanswered: deque[ClipRequest] = deque()
        ours, theirs = socket.socketpair()
        with theirs, _memory_file() as shared:
            shared.truncate(ctypes.sizeof(Heartbeat))
            self._heartbeat = Heartbeat.from_buffer(mmap.mmap(shared.fileno(), 0))
            descriptors = [theirs.fileno(), *(each.fileno() for each in (shared, *self._buffers))]
            program = program_for("raypipe.worker.child", title="raypipe decoder")
            self._process = self._sender.submit(
                subprocess.Popen,
                [sys.executable, "-c", program, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_ALLOCATOR, **os.environ, **_ONE_THREAD, **environment},
            ).result()
        self._connection = Connection(ours.detach())
        self._send(start)

    def _send(self, message: object) -> None:
        """Queue a message. If the child has died, `receive` finds out how."""
        self._sender.submit(self._connection.send_bytes, pickle.dumps(message))

    def send_requests(self, requests: list[ClipRequest]) -> None:
        """Add to the requests that the child works through."""
        self.unanswered += requests
        self._send(messages.Requests(requests))

    def next_answer(self, timeout_seconds: float) -> messages.Answer:
        """Wait for the answer to the oldest request that has none."""
        message = self.receive(timeout_seconds)
        assert isinstance(message, messages.AnswerInBuffer)
        buffer = self._buffers[message.buffer_number]
        with mmap.mmap(buffer.fileno(), 0, access=mmap.ACCESS_READ) as data:
            answer: messages.Answer = pickle.loads(data)
            is_large = len(data) > KEPT_BUFFER_BYTES
        if is_large:
            buffer.truncate(0)
        self._send(messages.BufferIsFree())
        self.unanswered.popleft()
        return answer

    def receive(self, timeout_seconds: float) -> object:
        """Wait for a message, as long as the heartbeat moves at least every `timeout_seconds`."""
        # Polls are counted, not seconds, so that a suspended machine times no clip out.
        heartbeat = self._heartbeat
        beats = heartbeat.beats
        ticks = heartbeat.ticks
        quiet_seconds = frozen_seconds = 0.0
        while not self._connection.poll(POLL_SECONDS):
            quiet_seconds += POLL_SECONDS
            frozen_seconds = frozen_seconds + POLL_SECONDS if heartbeat.ticks == ticks else 0
            ticks = heartbeat.ticks
            if heartbeat.beats != beats:
                beats = heartbeat.beats
                quiet_seconds = 0
            if heartbeat.user_code_calls:
                if quiet_seconds > _USER_CODE_TIMEOUTS * timeout_seconds:
                    cause = f"it did not return within {quiet_seconds:.0f} s"
                    raise self._naming_user_code(ChildLostError("timeout", cause))
            elif heartbeat.storage_waits and frozen_seconds <= timeout_seconds:
                if quiet_seconds > max(timeout_seconds, _STORAGE_STALL_SECONDS):
                    raise ChildLostError("storage", f"no data came for {quiet_seconds:.0f} s")
            elif quiet_seconds > timeout_seconds + heartbeat.allowance_seconds:
                raise loss_by_silence(quiet_seconds)
        try:
            message: object = self._connection.recv()
        except (EOFError, OSError):
            raise self._cause_of_death() from None
        if isinstance(message, messages.Failed):
            raise message.error
        return message

    def _cause_of_death(self) -> ChildLostError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)  # Writing a core dump takes a while.
        process = "its process" if self._heartbeat.user_code_calls else "the decoder"
        return self._naming_user_code(loss_by_status(self._process.returncode or 0, process))

    def _naming_user_code(self, error: ChildLostError) -> ChildLostError:
        if self._heartbeat.user_code_calls:
            error.user_code = self._heartbeat.user_code_name.decode(errors="replace")
        return error

    def kill(self) -> None:
        self._process.kill()
        self._sender.submit(self._connection.close)  # after any send that is still using it
        for buffer in self._buffers:
            buffer.close()
        self._sender.shutdown(wait=False)
        with suppress(subprocess.TimeoutExpired):  # Stuck in a driver, it may not die at once.
            self._process.wait(10)
