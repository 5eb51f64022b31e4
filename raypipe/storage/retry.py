"""Retries with back-off, for every remote request."""

import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from raypipe import heartbeat
from raypipe.errors import StorageError

_Result = TypeVar("_Result")
_jitter = random.SystemRandom()  # leaves the caller's seeded generator alone
_FINAL_ANSWERS = ("ACCESS_DENIED", "PERMISSION_DENIED", "INVALID_ACCESS_KEY", "NO_SUCH_BUCKET")


def with_retries(url: str, request: Callable[[], _Result]) -> _Result:
    """Repeat `request` for up to RAYPIPE_RETRY_SECONDS (60), then raise `StorageError`.

    `FileNotFoundError` and `PermissionError` are answers about one file, and pass through.
    """
    deadline = time.monotonic() + float(os.environ.get("RAYPIPE_RETRY_SECONDS", 60))
    pause_seconds, tries = 0.1, 0
    while True:
        try:
            return request()
        except (FileNotFoundError, PermissionError):
            raise
        except OSError as error:
            tries += 1
            final = any(answer in str(error) for answer in _FINAL_ANSWERS)
            if final or (tries > 1 and time.monotonic() > deadline):
                raise StorageError(f"{url}: {' '.join(str(error).split())}") from error
        heartbeat.beat()
        time.sleep(pause_seconds * _jitter.uniform(0.5, 1))
        pause_seconds = min(2 * pause_seconds, 10)
