"""Has a GPU's process execute plans, and decides whether that process's death is a clip's fault."""

import errno
import hashlib
import os
import pickle
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from raypipe import __version__, heartbeat
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.plan import NvdecPlan
from raypipe.errors import GpuError, JobError
from raypipe.worker.gpu import messages
from raypipe.worker.gpu.messages import SharedBuffer
from raypipe.worker.messages import Failed
from raypipe.worker.process import (
    MAX_OUTSIDE_KILLS,
    POLL_SECONDS,
    START_SECONDS,
    ChildLostError,
    program_for,
)

_KEEPER = program_for("raypipe.worker.gpu.keeper", title="raypipe GPU")
_MAX_KEEPER_STARTS = 4


class _LostError(Exception):
    """The GPU's process has ended, with a connection open."""


class _Link:
    """One connection to the GPU's process, for one thread at a time."""

    def __init__(self, peer: socket.socket) -> None:
        self._connection = Connection(peer.detach())
        self._buffer = SharedBuffer(os.memfd_create("raypipe-frames"))
        self._keeper: psutil.Process | None = None

    def greet(self, timeout_seconds: float) -> None:
        with _loss_as_error():
            self._connection.send(messages.Connect(timeout_seconds))
            send_handle(self._connection, self._buffer.descriptor, 0)
            self.welcome: messages.Welcome = self.receive()
            self._keeper = psutil.Process(self.welcome.keeper_id)

    def is_lost(self) -> bool:
        """Tell this of an idle link, on which nothing but its end can arrive."""
        return self._connection.poll()

    def put_plan(self, plan: NvdecPlan) -> int:
        """Write a plan into the buffer, and return its size in bytes."""
        data = pickle.dumps(plan, pickle.HIGHEST_PROTOCOL)
        self._buffer.view(len(data))[:] = data
        return len(data)

    def take_frames(self, message: messages.FramesInBuffer) -> list[NDArray[np.uint8]]:
        return [array.copy() for array in self._buffer.arrays(message.shapes)]

    def send(self, message: object) -> None:
        with _loss_as_error():
            self._connection.send(message)

    def receive(self) -> Any:
        """Wait for a message. It is for the keeper to say how long a decoder may take."""
        waited_seconds = 0.0
        with _loss_as_error():
            while not self._connection.poll(POLL_SECONDS):
                heartbeat.beat()
                waited_seconds += POLL_SECONDS
                if self._keeper is None and waited_seconds > START_SECONDS:
                    raise JobError(f"the GPU's process did not start within {START_SECONDS} s")
                if self._keeper and self._keeper.status() == psutil.STATUS_ZOMBIE:
                    raise _LostError
            message = self._connection.recv()
        if isinstance(message, Failed):
            raise message.error
        if isinstance(message, messages.Refused):
            raise RefusedError(message.reason)
        return message

    def rest(self) -> None:
        self._buffer.release_if_large()

    def close(self) -> None:
        self._connection.close()
        self._buffer.close()


@contextmanager
def _loss_as_error() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError, psutil.NoSuchProcess):
        raise _LostError from None


class GpuClient:
    """Does what `decode/nvdec/backend.py` does, through the GPU's process. Threads may share it.

    The first client to need that process starts it, with its own environment and so with the GPU
    that CUDA_VISIBLE_DEVICES shows it. The process ends when its last client does.

    Args:
        name: Clients with the same name share a process.
        engines_per_gpu: How many engines that process is to feed. The default is all.
        timeout_seconds: How long a decoder may go without progress. Its clients' longest counts.

    Attributes:
        welcome: What that process has found out about its GPU.
    """

    def __init__(self, name: str, engines_per_gpu: int | None, timeout_seconds: float) -> None:
        # Jobs on one node may run different copies of raypipe, which must not talk to each other.
        identity = (name, engines_per_gpu, os.geteuid(), sys.executable, __file__, __version__)
        # An abstract address has no file to clean up, and binding it picks one of many starters.
        self._address = f"\0raypipe-gpu-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
        self._engines_per_gpu = engines_per_gpu
        self._timeout_seconds = timeout_seconds
        self._idle: deque[_Link] = deque()
        with self._link() as link:
            self.welcome = link.welcome

    def decode_frames(
        self, plan: NvdecPlan, channels_last: bool = False
    ) -> list[NDArray[np.uint8]]:
        """Give uint8 (T, 3, H, W) on the host for each output, always in that order of axes.

        Raises:
            RefusedError: The CPU has to decode this file.
            DecodeError: This file crashes or hangs the decoder.
        """
        plan = plan.detached()
        # After a loss, every clip that was in work is a suspect until it has been tried alone.
        is_suspect = False
        kills = 0
        while True:
            was_alone = False
            try:
                with self._link() as link:
                    link.send(messages.Decode(link.put_plan(plan), alone=is_suspect))
                    while isinstance(answer := link.receive(), messages.IsAlone):
                        was_alone = answer.is_alone
                    return link.take_frames(answer)
            except _LostError:
                is_suspect = True
            if was_alone:
                loss = self._loss_of(link.welcome.process_id)
                kills += 1
                if loss.how != "killed" or kills == MAX_OUTSIDE_KILLS:
                    raise loss.blamed_on(plan.name)

    def _loss_of(self, process_id: int) -> ChildLostError:
        """Ask the next process, which answers only once it has decoded a generated clip."""
        with self._link() as link:
            ending = link.welcome.endings.get(process_id)
        if ending is None:  # Its keeper has gone too, which no file can bring about.
            return ChildLostError("killed", "the decoder was killed, and so was its parent")
        return ChildLostError(ending.how, ending.cause)

    def stream_frames(self, plan: NvdecPlan) -> Generator[NDArray[np.uint8], None, None]:
        """Yield uint8 (T, 3, H, W) on the host. This ends early if the process is lost."""
        for run in plan.runs:  # They are sent one at a time, as all together may be very large.
            part = plan.only(run).detached()
            frames_left = len(part.targets)
            try:
                with closing(self._stream_run(part)) as batches:
                    for batch in batches:
                        frames_left -= len(batch)
                        yield batch
            except _LostError:
                return
            if frames_left:
                return

    def _stream_run(self, plan: NvdecPlan) -> Generator[NDArray[np.uint8], None, None]:
        with self._link() as link:
            link.send(messages.Stream(link.put_plan(plan)))
            is_wanted = True
            while isinstance(answer := link.receive(), messages.FramesInBuffer):
                (batch,) = link.take_frames(answer)
                # The next batch is decoded while the caller works on this one.
                link.send(messages.WantMore(is_wanted))
                try:
                    if is_wanted:
                        yield batch
                except GeneratorExit:
                    is_wanted = False

    @contextmanager
    def _link(self) -> Iterator[_Link]:
        link = self._idle_link() or self._connect()
        try:
            yield link
        except RefusedError:
            self._idle.append(link)
            raise
        except BaseException:
            link.close()
            raise
        link.rest()
        self._idle.append(link)

    def _idle_link(self) -> _Link | None:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return None
            if not link.is_lost():
                return link
            link.close()

    def _connect(self) -> _Link:
        starts = 0
        while True:
            with socket.socket(socket.AF_UNIX) as peer:
                try:
                    peer.connect(self._address)
                except ConnectionRefusedError:
                    if starts == _MAX_KEEPER_STARTS:
                        raise JobError("the GPU's process does not start") from None
                    starts += self._start_keeper()
                    continue
                if not messages.is_own_user(peer):
                    raise GpuError("another user's process holds the address of the GPU's process")
                link = _Link(peer)
            try:
                link.greet(self._timeout_seconds)
                return link
            except _LostError:
                link.close()
            except BaseException:
                link.close()
                raise

    def _start_keeper(self) -> bool:
        """Return False if another client is doing so."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                return False
            listener.listen(socket.SOMAXCONN)
            arguments = (listener.fileno(), self._engines_per_gpu or 0)
            # In a session of its own, it outlives the worker that happens to start it.
            subprocess.Popen(
                [sys.executable, "-c", _KEEPER, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        return True
