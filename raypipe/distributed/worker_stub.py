"""What a job's embedded Ray runs in place of a worker. It has the fork server make the worker.

    python -I -S worker_stub.py SOCKET_NAME WORKER_SCRIPT ARGUMENT...

It lives as long as that worker, and its own death ends the worker, so Ray can treat the two as one.
It imports only a little of the standard library, as every worker waits for it.
"""

import marshal
import os
import signal
import socket
import sys

STANDARD_STREAMS = [0, 1, 2]


def _ask_for_fork(connection: socket.socket, name: str, arguments: list[str]) -> bool:
    """Return whether the server has made a worker."""
    blocked_signals = [int(each) for each in signal.pthread_sigmask(signal.SIG_BLOCK, [])]
    try:
        connection.connect(f"\0{name}")
        socket.send_fds(connection, [b"?"], STANDARD_STREAMS)
        connection.sendall(marshal.dumps((arguments, dict(os.environ), blocked_signals)))
        return bool(connection.recv(1))
    except OSError:
        return False


def main() -> None:
    name, *arguments = sys.argv[1:]
    with socket.socket(socket.AF_UNIX) as connection:
        if _ask_for_fork(connection, name, arguments):
            connection.recv(1)  # This returns when the worker has ended.
            return
    # The server is gone, so this process becomes an ordinary worker.
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main()
