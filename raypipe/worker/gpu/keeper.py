"""Supervises a GPU's process. It never uses the GPU itself.

The keeper holds the listening socket, so clients that connect while no process is running only
wait. It has imported torch by the time that it forks, so a new process is soon at work.
"""

import gc
import mmap
import multiprocessing
import os
import select
import socket
import sys
from ctypes import sizeof
from multiprocessing.process import BaseProcess

from raypipe.worker.gpu import server
from raypipe.worker.gpu.messages import Ending, Pulse
from raypipe.worker.process import POLL_SECONDS, loss_by_silence, loss_by_status

_LINGER_SECONDS = 2  # Within this time, the clients of a process that has died are back.
_START_SECONDS = 120
_DYING_SECONDS = 30


def main() -> None:
    listener_descriptor, engines_per_gpu = map(int, sys.argv[1:])
    listener = socket.socket(fileno=listener_descriptor)
    gc.freeze()
    gc.enable()
    endings: dict[int, Ending] = {}
    wait_seconds = _LINGER_SECONDS
    while select.select([listener], [], [], wait_seconds)[0]:
        pulse = Pulse.from_buffer(mmap.mmap(-1, sizeof(Pulse)))
        arguments = (listener, engines_per_gpu or None, pulse, endings)
        process = multiprocessing.get_context("fork").Process(target=server.serve, args=arguments)
        process.start()
        assert process.pid is not None
        endings[process.pid] = _watch(process, pulse)
        wait_seconds = 0 if process.exitcode == 0 else _LINGER_SECONDS
    os._exit(0)  # A client that connected while torch was being unloaded would wait for that.


def _watch(process: BaseProcess, pulse: Pulse) -> Ending:
    """Wait for the process to end, and end it if its pulse stops."""
    # Polls are counted, not seconds, so that a suspended machine times no clip out.
    beats = pulse.beats
    quiet_seconds = 0.0
    while process.exitcode is None:
        process.join(POLL_SECONDS)
        quiet_seconds += POLL_SECONDS
        if pulse.beats != beats:
            beats = pulse.beats
            quiet_seconds = 0
        limit_seconds = pulse.timeout_seconds + 2 * POLL_SECONDS
        if not pulse.is_ready:
            limit_seconds = max(limit_seconds, _START_SECONDS)
        if quiet_seconds > limit_seconds:
            process.kill()
            process.join(_DYING_SECONDS)
            if process.exitcode is None:
                os._exit(1)  # It is stuck in the driver. Its clients give up once this has gone.
            loss = loss_by_silence(quiet_seconds)
            return Ending(loss.how, str(loss), pulse.is_ready, pulse.is_making_decoders)
    loss = loss_by_status(process.exitcode, "the decoder")
    return Ending(loss.how, str(loss), pulse.is_ready, pulse.is_making_decoders)
