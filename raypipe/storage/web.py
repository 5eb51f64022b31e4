"""Single requests to a web server. `remote` adds the retries."""

import email.utils
import errno
import functools
import http.client
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING

from raypipe import __version__, heartbeat, limits
from raypipe.errors import ConfigError, StorageError, naming_full_disk
from raypipe.errors.redaction import is_hashed, public_path, without_secrets
from raypipe.storage.retry import RateLimitError, RequestError, has_changed

if TYPE_CHECKING:
    import requests

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 18
# As in `"resolvers";r=0;t=55`: no request is left, and there will be more in 55 s.
_USED_UP_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
Headers = Mapping[str, str]
PAST_THE_END = 416
"""The status for a range that begins after the last byte, as any range of an empty file does."""


class TooLargeError(ValueError):
    """A download is past a limit. Trying again would not help."""


@functools.cache
def _session(process_id: int) -> "requests.Session":
    import requests

    session = requests.Session()
    # Some sites, such as Wikimedia's, refuse the name that `requests` gives itself.
    session.headers["User-Agent"] = f"raypipe/{__version__}"
    return session


def get(url: str, start: int, count: int, headers: Headers | None = None) -> "requests.Response":
    """Ask for a range. The answer may be all of it, its beginning, or the whole file."""
    import requests

    if is_hashed(url):  # A server might well answer it, with another video.
        raise ConfigError(
            f"{url} cannot be fetched, as raypipe has replaced its query with a hash; "
            "use the original manifest, or a survey that was saved with --keep-links"
        )
    wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    public_url = public_path(url)
    try:
        response = _session(os.getpid()).get(
            url, headers={**(headers or {}), **wanted}, stream=True, timeout=_TIMEOUT_SECONDS
        )
    except (requests.exceptions.InvalidURL, requests.TooManyRedirects) as error:
        if isinstance(error, requests.exceptions.InvalidURL) and _is_well_formed(url):
            raise RequestError("the address of the proxy, or of a redirect, is not valid") from None
        raise FileNotFoundError(errno.ENOENT, without_secrets(str(error)), public_url) from None
    status = response.status_code
    if status < 400 or status == PAST_THE_END:
        return response
    response.close()
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, f"HTTP {status}", public_url)
    if status < 500 and status not in (401, 407, 408, 425, 429):
        raise PermissionError(errno.EACCES, f"HTTP {status}", public_url)
    raise failure_of(status, response.headers)


def failure_of(status: int, headers: Headers) -> RequestError:
    """Return the error for an answer that may be different the next time."""
    cause = f"HTTP {status} {http.client.responses.get(status, '')}".strip()
    used_up = _USED_UP_QUOTA.search(headers.get("RateLimit", ""))
    if status == 429 and used_up:
        reset_seconds = int(used_up[1]) + 1  # The server rounds down.
        return RateLimitError(
            f"{cause}, as its rate limit is used up for {reset_seconds} s", reset_seconds
        )
    wait_seconds = _retry_after_seconds(headers)
    if wait_seconds:
        cause += f", and the server asks for a pause of {wait_seconds:.0f} s"
    return RequestError(cause, wait_seconds, status=status)


def _is_well_formed(url: str) -> bool:
    import requests

    try:
        requests.PreparedRequest().prepare_url(url, None)
    except requests.exceptions.InvalidURL:
        return False
    return True


def _retry_after_seconds(headers: Headers) -> float:
    """Read the header, which holds seconds or a date. Return 0 if it is absent or malformed."""
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return float(text)
    if (until := email.utils.parsedate_tz(text)) is None:
        return 0
    # The server's own clock counts, as this machine's may differ.
    now = email.utils.parsedate_tz(headers.get("Date", ""))
    now_seconds = email.utils.mktime_tz(now) if now else time.time()
    return max(0, email.utils.mktime_tz(until) - now_seconds)


def file_bytes(response: "requests.Response") -> int | None:
    """Return the whole file's size, if this is a range of it and the server tells."""
    stated = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
    return int(stated[1]) if stated and response.status_code == 206 else None


def validators(response: "requests.Response") -> dict[str, str | None]:
    return {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}


def version(response: "requests.Response") -> str:
    """Return a text that changes when the file does, or "" if the server gives none."""
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _range_chunks(
    url: str, first: "requests.Response", start: int, end: int, headers: Headers | None = None
) -> Iterator[bytes]:
    """Yield the bytes from `start` to `end`, or to the file's end.

    A server may send less than was asked for, and say so. It is then asked for the rest.
    """
    response = first
    while response.status_code != PAST_THE_END:
        with response:
            stated = re.match(rf"bytes {start}-(\d+)/", response.headers.get("Content-Range", ""))
            if not stated or (part_end := int(stated[1]) + 1) <= start:
                raise RequestError("the server did not honour a range request")
            if (file_bytes(response), version(response)) != (file_bytes(first), version(first)):
                raise RequestError("it changed while it was being read")
            _keep_stored_encoding(response, part_end - start)
            for chunk in response.iter_content(_CHUNK_BYTES):
                heartbeat.beat()
                if (start := start + len(chunk)) > min(part_end, end):  # It need not ever end.
                    raise RequestError("the server sent more than the range that was asked for")
                yield chunk
        if start < part_end:
            raise RequestError(f"its answer ended {part_end - start} bytes early")
        if start in (end, file_bytes(first)):
            return
        response = get(url, start, end - start, headers)
    response.close()


def _keep_stored_encoding(response: "requests.Response", range_bytes: int) -> None:
    """Some servers label a .tar.gz as `Content-Encoding: gzip`, and `requests` would inflate it.

    A body of just the range's length is that of the stored file, and was not packed for the trip.
    """
    if response.headers.get("Content-Length") == str(range_bytes):
        response.raw.headers.discard("Content-Encoding")


def read_range(
    url: str,
    opened: Mapping[str, str | None],
    start: int,
    count: int,
    headers: Headers | None = None,
) -> bytes:
    """Raise `StorageError` if the answer's `validators` are not those that it was `opened` with."""
    first = get(url, start, count, headers)
    if first.status_code != PAST_THE_END and not opened.items() <= validators(first).items():
        first.close()
        raise has_changed(url)
    return b"".join(_range_chunks(url, first, start, start + count, headers))


def _write_temporary(file: IO[bytes], chunk: bytes) -> None:
    try:
        file.write(chunk)
    except (FileNotFoundError, PermissionError) as error:  # These would pass for the URL's own.
        cause = f"cannot save a download in {tempfile.gettempdir()}: {error.strerror}"
        raise StorageError(f"{cause}; set TMPDIR") from None


def download(url: str, first: "requests.Response", max_bytes: int, memory_bytes: int) -> IO[bytes]:
    """Save the file of which `first` is the whole or the beginning, in memory if it is small."""
    is_range = first.status_code == 206
    stated_bytes = file_bytes(first) if is_range else int(first.headers.get("Content-Length", 0))
    deadline = math.inf
    if not stated_bytes or "Content-Encoding" in first.headers:
        max_bytes = min(max_bytes, limits.MAX_UNSIZED_DOWNLOAD_BYTES)
        deadline = time.monotonic() + limits.MAX_UNSIZED_DOWNLOAD_SECONDS
    elif stated_bytes <= max_bytes:
        max_bytes = stated_bytes
    too_large = TooLargeError(f"the download is over the limit of {max_bytes:,} bytes")
    if stated_bytes and stated_bytes > max_bytes:
        raise too_large
    chunks = first.iter_content(_CHUNK_BYTES)
    # The ranges of an encoded answer count other bytes than those that `requests` gives.
    if is_range and "Content-Encoding" not in first.headers:
        chunks = _range_chunks(url, first, 0, stated_bytes or limits.MAX_DOWNLOAD_BYTES)
    with naming_full_disk(tempfile.gettempdir()), ExitStack() as stack:
        file = stack.enter_context(tempfile.SpooledTemporaryFile(memory_bytes))
        for chunk in chunks:
            _write_temporary(file, chunk)
            heartbeat.beat()
            if file.tell() > max_bytes:
                raise too_large
            if time.monotonic() > deadline:
                limit = f"the limit of {limits.MAX_UNSIZED_DOWNLOAD_SECONDS} s"
                raise TooLargeError(f"it states no length, and did not end within {limit}")
        if file.tell() < (stated_bytes or 0):
            raise RequestError(f"got {file.tell()} of {stated_bytes} bytes")
        file.seek(0)
        stack.pop_all()
    return file
