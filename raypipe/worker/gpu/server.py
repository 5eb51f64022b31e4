"""The GPU's process: it executes the plans that workers send, and does nothing else."""

import functools
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import torch

from raypipe.decode.nvdec import backend, driver
from raypipe.decode.nvdec.backend import GpuPixels
from raypipe.decode.nvdec.check import quick_check
from raypipe.decode.nvdec.damage import listen_for_damage
from raypipe.decode.nvdec.engines import DECODERS_PER_ENGINE, EngineThreads, engine_threads
from raypipe.decode.nvdec.plan import NvdecPlan
from raypipe.decode.nvdec.support import capability_table
from raypipe.errors import JobError, cuda_errors_as_gpu_errors
from raypipe.worker.gpu import messages
from raypipe.worker.gpu.messages import Ending, Pulse, SharedBuffer
from raypipe.worker.messages import Failed, portable
from raypipe.worker.process import MAX_OUTSIDE_KILLS, POLL_SECONDS, end_with_parent

_GPU = 0  # CUDA_VISIBLE_DEVICES shows this process only its own.


def serve(
    listener: socket.socket,
    engines_per_gpu: int | None,
    pulse: Pulse,
    endings: Mapping[int, Ending],
) -> None:
    """Answer clients, each connection on a thread of its own, until the last one has left."""
    end_with_parent()
    server = _Server(engines_per_gpu, pulse, endings)
    while True:
        server.add_client(listener.accept()[0])


class _Server:
    def __init__(
        self, engines_per_gpu: int | None, pulse: Pulse, endings: Mapping[int, Ending]
    ) -> None:
        self._engines_per_gpu = engines_per_gpu
        self._pulse = pulse
        self._endings = endings
        self._clients: set[socket.socket] = set()
        self._start_lock = threading.Lock()
        self._welcome: messages.Welcome | None = None
        self._warm_up_ticket = threading.Lock()

    def add_client(self, client: socket.socket) -> None:
        self._clients.add(client)
        threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()

    def _serve_client(self, client: socket.socket) -> None:
        with client, Connection(os.dup(client.fileno())) as connection:
            try:
                if messages.is_own_user(client):
                    self._converse(connection)
            except (EOFError, ConnectionError):
                pass  # The client has ended.
            except Exception as error:  # noqa: BLE001 - the client raises it again
                with suppress(ConnectionError):
                    connection.send(Failed(portable(error)))
                # A CUDA fault spoils the whole context. This signal gets no other clip blamed.
                os.kill(os.getpid(), signal.SIGKILL)
        self._clients.remove(client)
        if not self._clients:
            self._pulse.is_ready = True  # This ending must not count as a failed start.
            os._exit(0)

    def _converse(self, connection: Connection) -> None:
        connect: messages.Connect = connection.recv()
        self._pulse.timeout_seconds = max(self._pulse.timeout_seconds, connect.timeout_seconds)
        with closing(SharedBuffer(recv_handle(connection))) as buffer:
            with self._start_lock:
                self._welcome = self._welcome or self._start()
            connection.send(self._welcome)
            while True:
                request: messages.Decode | messages.Stream = connection.recv()
                plan: NvdecPlan = pickle.loads(buffer.view(request.plan_bytes))
                try:
                    if isinstance(request, messages.Stream):
                        self._stream(plan, connection, buffer)
                    else:
                        self._decode(plan, request.alone, connection, buffer)
                except driver.RefusedError as refusal:
                    connection.send(messages.Refused(str(refusal)))
                del plan  # It may be hundreds of megabytes, and the next may be long in coming.

    def _start(self) -> messages.Welcome:
        """Load the driver, and decode a generated clip. No clip is blamed until that works."""
        _check_earlier_starts(list(self._endings.values()))
        problem = driver.why_unavailable(_GPU)
        welcome = messages.Welcome(os.getpid(), os.getppid(), self._endings, problem)
        if not problem:
            welcome = welcome._replace(
                why_untrusted=quick_check(_GPU),
                table=capability_table(_GPU),
                engines=self._threads.count // DECODERS_PER_ENGINE,
            )
        progress = set if problem else self._threads.progress
        threading.Thread(target=_beat, args=(self._pulse, progress), daemon=True).start()
        return welcome

    @functools.cached_property
    def _threads(self) -> EngineThreads:
        return engine_threads(_GPU, self._engines_per_gpu)

    def _decode(
        self, plan: NvdecPlan, alone: bool, connection: Connection, buffer: SharedBuffer
    ) -> None:
        def decode() -> messages.FramesInBuffer:
            return _download(backend.decode_frames(plan), buffer)

        def decode_alone() -> messages.FramesInBuffer:
            with listen_for_damage(alone=True):
                connection.send(messages.IsAlone(True))
                try:
                    return decode()
                finally:  # This has to be sent before the next suspect can start.
                    connection.send(messages.IsAlone(False))

        work = decode_alone if alone else decode
        answer = self._threads.submit(plan.name, work).result()
        if plan.runs and self._warm_up_ticket.acquire(blocking=False):
            self._threads.submit(plan.name, functools.partial(self._warm_up, plan)).result()
        connection.send(answer)

    def _warm_up(self, plan: NvdecPlan) -> None:
        """Make all the decoders now. By the time that all are busy, a model may have the memory."""
        with suppress(driver.RefusedError), listen_for_damage(alone=True):
            self._pulse.is_making_decoders = True
            backend.make_decoders(plan, self._threads.count)
            self._pulse.is_making_decoders = False

    def _stream(self, plan: NvdecPlan, connection: Connection, buffer: SharedBuffer) -> None:
        # Each stream holds a decoder of its own, so a warm-up would make others beside those.
        self._warm_up_ticket.acquire(blocking=False)
        batches = backend.stream_frames(plan)
        try:
            while True:
                step = functools.partial(_download_next, batches, buffer)
                answer = self._threads.submit(plan.name, step).result()
                if answer is None:
                    break
                connection.send(answer)
                want_more: messages.WantMore = connection.recv()
                if not want_more.is_wanted:
                    break
        finally:
            self._threads.submit(plan.name, batches.close).result()
        connection.send(messages.StreamEnded())


def _check_earlier_starts(endings: Sequence[Ending]) -> None:
    """Raise `JobError` if the process keeps dying before it has answered anything."""
    if len(endings) > 1 and all(ending.was_making_decoders for ending in endings[-2:]):
        raise JobError(
            f"{socket.gethostname()} cannot make {DECODERS_PER_ENGINE} decoders for each engine: "
            f"{endings[-1].cause}; free some GPU memory, or lower engines_per_gpu"
        )
    if not endings or endings[-1].was_ready:
        return
    failed_starts = sum(not ending.was_ready for ending in endings[-MAX_OUTSIDE_KILLS:])
    if endings[-1].how != "killed" or failed_starts == MAX_OUTSIDE_KILLS:
        first = next(each for each in endings[-failed_starts:] if not each.was_ready)
        raise JobError(f"{socket.gethostname()} cannot decode even a generated clip: {first.cause}")


def _beat(pulse: Pulse, progress: Callable[[], set[Any]]) -> None:
    """Move the pulse whenever every thread that is at work has come further.

    It therefore stops if any one thread hangs, and also if a thread hangs with the GIL.
    """
    while True:
        pulse.beats += 1
        pulse.is_ready = True
        before = progress()
        time.sleep(POLL_SECONDS)
        while before & progress():
            time.sleep(POLL_SECONDS)


def _download_next(
    batches: Generator[GpuPixels, None, None], buffer: SharedBuffer
) -> messages.FramesInBuffer | None:
    batch = next(batches, None)
    if batch is None:
        return None
    return _download([batch], buffer)


@cuda_errors_as_gpu_errors()
def _download(outputs: Sequence[GpuPixels], buffer: SharedBuffer) -> messages.FramesInBuffer:
    shapes = [tuple(output.tensor.shape) for output in outputs]
    for output, array in zip(outputs, buffer.arrays(shapes), strict=True):
        output.download_to(torch.from_numpy(array))
    return messages.FramesInBuffer(shapes)
