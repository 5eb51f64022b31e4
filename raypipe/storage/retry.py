"""Retries with back-off, for every remote request."""

import errno
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, TypeVar

from raypipe import heartbeat
from raypipe.errors import StorageError, warn
from raypipe.errors.redaction import cause_without_secrets
from raypipe.limits import seconds_from

if TYPE_CHECKING:
    import tenacity

_Result = TypeVar("_Result")
_jitter = random.SystemRandom()  # tenacity's own jitter would disturb the caller's seeded generator
_ABOUT_ONE_FILE = (FileNotFoundError, PermissionError)
_ABOUT_THIS_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM)
_MAX_UNANNOUNCED_PAUSE_SECONDS = 10
_WENT_AWAY = "it went away while it was being read"
# pyarrow tells the answers of S3 and Cloud Storage only in the text of its errors.
_DENIALS = ("ACCESS_DENIED", "PERMISSION_DENIED")
_FINAL_ANSWERS = (
    *(*_DENIALS, "INVALID_ACCESS_KEY", "NO_SUCH_BUCKET", "INVALID_ARGUMENT", _WENT_AWAY),
    *("INVALID_OBJECT_STATE", "InvalidObjectState"),  # The object is in Glacier.
)


class RequestError(OSError):
    """A request failed. The answer seldom tells whether the file or its store is at fault.

    Attributes:
        wait_seconds: How long the server has asked to be left alone.
        status: The HTTP status, if a web server has given one.
        is_final: Whether repeating the request would not help.
        is_outage: Whether the store is known to be at fault, so that no row may fail for it.
    """

    def __init__(
        self,
        cause: str,
        wait_seconds: float = 0,
        *,
        status: int | None = None,
        is_final: bool = False,
        is_outage: bool = False,
    ) -> None:
        super().__init__(cause_without_secrets(" ".join(cause.split())))
        self.wait_seconds = wait_seconds
        self.status = status
        self.is_final = is_final or any(answer in str(self) for answer in _FINAL_ANSWERS)
        self.is_outage = is_outage

    @property
    def is_denial(self) -> bool:
        """S3 also answers so for a key that is absent, unless the caller may list the bucket."""
        return any(answer in str(self) for answer in _DENIALS)


class RateLimitError(RequestError):
    """A quota of requests is used up, and the server has told when there will be a new one."""

    def __init__(self, cause: str, wait_seconds: float = 0) -> None:
        super().__init__(cause, wait_seconds, is_outage=True)


class Retrying(Protocol):
    """`with_retries`, or a function that gives another verdict when the retries are used up."""

    def __call__(self, url: str, request: Callable[[], _Result]) -> _Result: ...


def has_changed(location: str) -> StorageError:
    return StorageError(f"{location} has changed since it was opened or indexed; start again")


def retry_seconds() -> float:
    return seconds_from("RAYPIPE_RETRY_SECONDS", 60)


def attempt(request: Callable[[], _Result]) -> _Result:
    """Make a request once. A failure that may be the store's raises `RequestError`.

    `FileNotFoundError` and `PermissionError` are answers about one file, and pass through.
    """
    heartbeat.beat()
    try:
        return request()
    except (FileNotFoundError, RequestError, StorageError):
        raise
    except (OSError, ValueError) as error:
        # pyarrow raises Cloud Storage's 400 as a ValueError, and its 401 and 403 as a
        # PermissionError, although they may well be the answer for every file.
        if "google::cloud::Status" in str(error):
            raise RequestError(str(error).partition(" error_info=")[0]) from None
        if not isinstance(error, OSError) or isinstance(error, PermissionError):
            raise
        if error.errno in _ABOUT_THIS_MACHINE:
            raise
        raise RequestError(str(error)) from None


def repeat(request: Callable[[], _Result]) -> _Result:
    """Attempt a request for up to `retry_seconds`, and then raise its last `RequestError`.

    Waiting for a rate limit has a longer limit of its own, as it is no sign of a fault.
    """
    waited_seconds = 0.0
    while True:
        try:
            return _repeat_with_backoff(request)
        except RateLimitError as error:
            waited_seconds += error.wait_seconds
            if waited_seconds > seconds_from("RAYPIPE_RATE_LIMIT_SECONDS", 3600):
                raise
            _announce_pause(error)
            _sleep(error.wait_seconds)


_announced_until = 0.0


def _announce_pause(error: RateLimitError) -> None:
    """Warn once for all the threads that meet the same limit."""
    global _announced_until
    now = time.monotonic()
    if error.wait_seconds > _MAX_UNANNOUNCED_PAUSE_SECONDS and now >= _announced_until:
        _announced_until = now + error.wait_seconds
        warn(f"waiting for a server: {error}")


def _repeat_with_backoff(request: Callable[[], _Result]) -> _Result:
    import tenacity

    limit_seconds = retry_seconds()

    def may_pass(error: BaseException) -> bool:
        if not isinstance(error, RequestError) or isinstance(error, RateLimitError):
            return False
        return not error.is_final and error.wait_seconds <= limit_seconds

    def pause_seconds(state: "tenacity.RetryCallState") -> float:
        own = tenacity.wait_exponential(0.1, max=10)(state) * _jitter.uniform(0.5, 1)
        return max(own, _asked_seconds(state.outcome and state.outcome.exception()))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        stop=tenacity.stop_after_attempt(2) & tenacity.stop_after_delay(limit_seconds),
        wait=pause_seconds,
        sleep=_sleep,
        reraise=True,
    )
    return retrying(lambda: attempt(request))


def attempt_again(request: Callable[[], _Result], failure: RequestError) -> _Result:
    """Make one more attempt after `failure`, unless its server has asked for too long a pause."""
    if failure.wait_seconds > retry_seconds():
        raise failure
    _sleep(failure.wait_seconds)
    return attempt(request)


def attempt_on_known_file(request: Callable[[], _Result]) -> _Result:
    """Do as `attempt` does, for a file that has been read before.

    S3 sometimes denies access under load, so the denial of such a file is worth repeating.
    """
    try:
        return attempt(request)
    except RequestError as error:
        if error.is_denial:
            error.is_final = False
        raise


def _asked_seconds(error: object) -> float:
    return error.wait_seconds if isinstance(error, RequestError) else 0


def _sleep(seconds: float) -> None:
    """Keep the heartbeat going, so that a long wait is not taken for a stall."""
    deadline = time.monotonic() + seconds
    while (left_seconds := deadline - time.monotonic()) > 0:
        heartbeat.beat()
        time.sleep(min(left_seconds, 1))


def with_retries(url: str, request: Callable[[], _Result]) -> _Result:
    """Repeat a request, and raise `StorageError` if it never succeeds."""
    try:
        return repeat(request)
    except RequestError as error:
        failure = error
    if failure.is_denial and failure.is_final:  # Even this may be a single bad moment of S3's.
        with suppress(RequestError):
            return attempt_again(request, failure)
    # The error is not chained, as its own text may quote a signed link.
    raise StorageError(f"{url}: {failure}") from None


def read_exactly(
    url: str,
    read: Callable[[int, int], bytes],
    start: int,
    count: int,
    retrying: Retrying = with_retries,
) -> bytes:
    """Call `read(start, count)` with retries, on a file that is known to hold that range."""

    def request() -> bytes:
        try:
            data = attempt_on_known_file(lambda: read(start, count))
        except _ABOUT_ONE_FILE as error:  # It was removed, or its link has expired.
            raise RequestError(f"{_WENT_AWAY} ({error.strerror})") from None
        # A short answer would otherwise pass for a truncated video.
        if len(data) != count:
            raise RequestError(f"got {len(data)} of {count} bytes")
        return data

    heartbeat.beat()
    return retrying(url, request) if count > 0 else b""
