"""Forks the workers of a job's embedded Ray from one process, which has done their imports.

Importing Ray, Ray Data and raypipe is most of what an actor's start costs. Here it is done once for
all the actors, and while Ray itself starts. Ray asks for a worker through `worker_stub.py`. This
needs Linux.
"""

import fcntl
import gc
import importlib
import json
import marshal
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from raypipe.distributed import worker_stub

_PROGRAM = f"""# raypipe fork server
import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[1])
from {__name__} import main; main()"""
_CREDENTIALS = struct.Struct("iII")  # These are the ids of a process, its user and its group.


@contextmanager
def fork_server(modules: Sequence[str]) -> Iterator[list[str]]:
    """Run a server that has imported these modules. This does not wait for the imports.

    Yields:
        What to put between Python and a script's path, to run that script in a fork of the server.
    """
    name = f"raypipe-forks-{uuid.uuid4().hex}"
    search_path = json.dumps([os.fspath(each) for each in sys.path])
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        server = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, search_path, str(listener.fileno()), *modules],
            stdin=subprocess.PIPE,  # Its end tells the server that this process has died.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # If it fails, ordinary workers start, and report the cause.
            pass_fds=[listener.fileno()],
            process_group=0,  # This keeps Ctrl-C from it.
        )
    with server:
        try:
            yield ["-I", "-S", worker_stub.__file__, name]
        finally:
            server.kill()


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[2]))
    for module in sys.argv[3:]:
        importlib.import_module(module)
    gc.freeze()  # A collection would otherwise copy every page of the modules into each fork.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        with connection:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            stub_id, user_id, _ = _CREDENTIALS.unpack(peer)
            if user_id == os.geteuid() and os.fork() == 0:
                listener.close()
                _take_place_of_stub(connection, stub_id)
                runpy.run_path(sys.argv[0], run_name="__main__")
                return


def _take_place_of_stub(connection: socket.socket, stub_id: int) -> None:
    """Give this fork what it would have had if it had been started as the stub was."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, len(worker_stub.STANDARD_STREAMS))
    for number, stream in zip(worker_stub.STANDARD_STREAMS, streams, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile("rb") as request:
        arguments, environment, blocked_signals = marshal.load(request)
    sys.argv = arguments
    os.environ.update(environment)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
    # Ray ends a worker's whole process group, which must not be the server's.
    os.setpgid(0, os.getpgid(stub_id))
    with suppress(OSError):  # Ray has the kernel take its workers first when memory runs out.
        score = Path(f"/proc/{stub_id}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(score)
    # The stub sends no more, so the next event on this socket is its death. The kernel then kills
    # this process, even while the GIL is held.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.sendall(b"!")
