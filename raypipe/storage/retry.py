"""Retries with back-off, for every remote request."""

import os
import random
from collections.abc import Callable
from typing import TypeVar

from raypipe import heartbeat
from raypipe.errors import StorageError

_Result = TypeVar("_Result")
_jitter = random.SystemRandom()  # tenacity's own jitter would disturb the caller's seeded generator
_ABOUT_ONE_FILE = (FileNotFoundError, PermissionError)
_FINAL_ANSWERS = ("ACCESS_DENIED", "PERMISSION_DENIED", "INVALID_ACCESS_KEY", "NO_SUCH_BUCKET")


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, (*_ABOUT_ONE_FILE, StorageError)):  # The latter has had its retries.
        return False
    is_final = any(answer in str(error) for answer in _FINAL_ANSWERS)
    return isinstance(error, OSError) and not is_final


def with_retries(url: str, request: Callable[[], _Result]) -> _Result:
    """Repeat `request` for up to RAYPIPE_RETRY_SECONDS (60), then raise `StorageError`.

    `FileNotFoundError` and `PermissionError` are answers about one file, and pass through.
    """
    import tenacity

    limit_seconds = float(os.environ.get("RAYPIPE_RETRY_SECONDS", 60))
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(2) & tenacity.stop_after_delay(limit_seconds),
        wait=lambda state: tenacity.wait_exponential(0.1, max=10)(state) * _jitter.uniform(0.5, 1),
        before_sleep=lambda _: heartbeat.beat(),
        reraise=True,
    )
    try:
        return retrying(request)
    except (*_ABOUT_ONE_FILE, StorageError):
        raise
    except OSError as error:
        raise StorageError(f"{url}: {' '.join(str(error).split())}") from error


def read_exactly(url: str, read: Callable[[int, int], bytes], start: int, count: int) -> bytes:
    """Call `read(start, count)` with retries, on a file that is known to hold that range."""

    def request() -> bytes:
        # A short answer would otherwise pass for a truncated video.
        if len(data := read(start, count)) != count:
            raise OSError(f"got {len(data)} of {count} bytes")
        return data

    heartbeat.beat()
    try:
        return with_retries(url, request) if count > 0 else b""
    except _ABOUT_ONE_FILE as error:
        raise StorageError(f"{url}: it went away while it was being read") from error
