"""Stops and logs any outward connection before it is made, in every Python process."""

import os
import sys


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments[:1] if event == "socket.getaddrinfo" else arguments[1]
        host = str(address[0]) if isinstance(address, tuple) else "localhost"
        if host not in ("localhost", "::1", "None") and not host.startswith("127."):
            with open(os.environ["GUARD_LOG"], "a") as log:
                print(event, host, sys.argv[0], file=log)
            raise OSError("refused by the test")


sys.addaudithook(guard)
with open(os.environ["GUARD_LOG"] + ".guarded", "a") as log:
    print(*sys.orig_argv, file=log)
