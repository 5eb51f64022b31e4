"""A remote file as a seekable file object: fetched whole if small, by ranges if large."""

import errno
import functools
import io
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any

from raypipe import heartbeat, limits
from raypipe.errors import ConfigError
from raypipe.storage import locations
from raypipe.storage.retry import with_retries

if TYPE_CHECKING:
    import requests

WHOLE_FILE_BYTES = 32 << 20
_PARALLEL_REQUESTS = 16
_HTTP_TIMEOUT_SECONDS = 30


class TooLargeError(ValueError):
    """A download is past a limit. Trying again would not help."""


class NoRangesError(ValueError):
    """A web server gives only whole files."""


def object_filesystem(url: str) -> tuple[Any, str]:
    """The `pyarrow.fs` file system for an object-store URL, and the path within it."""
    bare, options = locations.split_options(url)
    scheme, _, rest = bare.partition("://")
    if scheme.lower() not in locations.OBJECT_SCHEMES:
        filesystem = _connect_fsspec(scheme.lower(), rest.partition("/")[0], os.getpid())
        return filesystem, filesystem.handler.fs._strip_protocol(url.removeprefix("fsspec+"))
    authority, _, key = rest.partition("/")
    filesystem = _connect(f"{scheme.lower()}://{authority}{options}", os.getpid())
    return filesystem, f"{authority.rpartition('@')[2]}/{key}".rstrip("/")


@functools.cache
def _connect(bucket_url: str, process_id: int) -> Any:
    import pyarrow.fs

    return with_retries(bucket_url, lambda: pyarrow.fs.FileSystem.from_uri(bucket_url)[0])


@functools.cache
def _connect_fsspec(scheme: str, authority: str, process_id: int) -> Any:
    import pyarrow.fs

    if not locations.is_readable_scheme(scheme):
        raise ValueError(f"{scheme}:// is not supported")
    protocol = scheme.removeprefix("fsspec+")
    try:
        return pyarrow.fs.FileSystem.from_uri(f"fsspec+{protocol}://{authority}")[0]
    except ImportError as error:
        remedy = "pip install 'raypipe[hf]'" if protocol == "hf" else error
        raise ConfigError(f"{protocol}:// needs a package that is missing: {remedy}") from None


def open_remote(url: str, max_download_bytes: int = limits.MAX_DOWNLOAD_BYTES) -> IO[bytes]:
    """Open a URL for reading.

    A problem with this one file raises `FileNotFoundError`, `PermissionError` or `TooLargeError`. A
    failing server raises `StorageError`.
    """
    if locations.scheme_of(url) in locations.HTTP_SCHEMES:
        return with_retries(url, lambda: _open_http(url, max_download_bytes))
    filesystem, path = object_filesystem(url)
    try:
        return with_retries(url, lambda: _open_object(url, filesystem, path))
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "no such file", url) from None


def _open_object(url: str, filesystem: Any, path: str) -> IO[bytes]:
    from raypipe.storage.ranges import BLOCK_BYTES, RangedFile

    file = filesystem.open_input_file(path)
    size_bytes = file.size()
    if size_bytes > WHOLE_FILE_BYTES:
        return RangedFile(url, size_bytes, lambda at, count: file.read_at(count, at))
    # `RangedFile` is not used here, as its retries would keep to a size that no longer holds.
    blocks = []
    for start in range(0, size_bytes, BLOCK_BYTES):
        heartbeat.beat()
        blocks.append(file.read_at(min(BLOCK_BYTES, size_bytes - start), start))
    # pyarrow keeps to the size it was told first. If the object has been replaced since, it cuts
    # the new one short, or fills it up with whatever was in memory.
    if not len(data := b"".join(blocks)) == size_bytes == filesystem.get_file_info(path).size:
        raise OSError("it changed while it was being read")
    return io.BytesIO(data)


def exists(location: str) -> bool:
    """Whether there is anything at a path or URL. Fetches no contents."""
    if (path := locations.local_path(location)) is not None:
        return os.path.exists(path)
    try:
        if locations.scheme_of(location) in locations.HTTP_SCHEMES:
            with_retries(location, lambda: _get(location, 0, 1).close())
            return True
        filesystem, path = object_filesystem(location)
        found = with_retries(location, lambda: filesystem.get_file_info(path))
        return bool(found.type.name != "NotFound")
    except ConfigError:
        raise
    except (FileNotFoundError, ValueError):
        return False
    except PermissionError:
        return True


def first_existing(candidates: Sequence[str]) -> str | None:
    """Return the first that exists. Several are tried at once, as each takes a round trip."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        for start in range(0, len(candidates), _PARALLEL_REQUESTS):
            group = candidates[start : start + _PARALLEL_REQUESTS]
            if any(found := list(pool.map(exists, group))):
                return group[found.index(True)]
    return None


@functools.cache
def _session(process_id: int) -> "requests.Session":
    import requests

    return requests.Session()


def _get(url: str, start: int, count: int) -> "requests.Response":
    import requests

    headers = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    try:
        response = _session(os.getpid()).get(
            url, headers=headers, stream=True, timeout=_HTTP_TIMEOUT_SECONDS
        )
    except (requests.exceptions.InvalidURL, requests.TooManyRedirects) as error:
        raise FileNotFoundError(errno.ENOENT, str(error), url) from None
    status = response.status_code
    if status < 400 or status == 416:  # 416 answers any range of an empty file
        return response
    response.close()
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, f"HTTP {status}", url)
    if status >= 500 or status in (401, 407, 408, 425, 429):
        raise OSError(f"HTTP {status} {response.reason}")
    raise PermissionError(errno.EACCES, f"HTTP {status}", url)


def _open_http(url: str, max_bytes: int) -> IO[bytes]:
    from raypipe.storage.ranges import RangedFile

    with _get(url, 0, WHOLE_FILE_BYTES) as response:
        if response.status_code == 416:
            return io.BytesIO()
        stated = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
        size_bytes = int(stated[1]) if stated and response.status_code == 206 else None
        if size_bytes is None or size_bytes <= WHOLE_FILE_BYTES:  # or the server has no ranges
            stated_bytes = size_bytes or int(response.headers.get("Content-Length", 0))
            return _download(response, stated_bytes, max_bytes)
    return RangedFile(url, size_bytes, functools.partial(_read_http_range, url))


def _read_http_range(url: str, start: int, count: int) -> bytes:
    with _get(url, start, count) as part:
        if not part.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise OSError("the server did not honour a range request")
        data = bytearray()
        for chunk in part.iter_content(count):
            data += chunk
            if len(data) > count:  # The answer need not ever end.
                break
        return bytes(data)


def open_ranges(url: str) -> tuple[int, str, Callable[[int, int], bytes]]:
    """Return a URL's size, a text that changes when the file does, and `read(start, count)`."""
    if locations.scheme_of(url) in locations.HTTP_SCHEMES:
        with _get(url, 0, 1) as response:
            headers, is_empty = response.headers, response.status_code == 416
        if not (stated := re.search(r"/(\d+)$", headers.get("Content-Range", ""))) and not is_empty:
            raise NoRangesError("its server takes no range requests; download it first")
        version = headers.get("ETag") or headers.get("Last-Modified", "")
        return int(stated[1]) if stated else 0, version, functools.partial(_read_http_range, url)
    filesystem, path = object_filesystem(url)
    if not (facts := filesystem.get_file_info(path)).is_file:
        raise FileNotFoundError(errno.ENOENT, "no such file", url)
    if hasattr(filesystem, "handler"):  # An open fsspec file would read megabytes ahead.
        fetch = functools.partial(filesystem.handler.fs.cat_file, path)
        return facts.size, str(facts.mtime_ns), lambda at, count: fetch(start=at, end=at + count)
    file = filesystem.open_input_file(path)
    return facts.size, str(facts.mtime_ns), lambda at, count: file.read_at(count, at)


def _download(response: "requests.Response", stated_bytes: int, max_bytes: int) -> IO[bytes]:
    """Save a whole answer. `stated_bytes` is 0 if the server has not said how long it is."""
    deadline = math.inf
    if not stated_bytes or "Content-Encoding" in response.headers:
        max_bytes = min(max_bytes, limits.MAX_UNSIZED_DOWNLOAD_BYTES)
        deadline = time.monotonic() + limits.MAX_UNSIZED_DOWNLOAD_SECONDS
    elif stated_bytes <= max_bytes:
        max_bytes = stated_bytes
    too_large = TooLargeError(f"the download is over the limit of {max_bytes:,} bytes")
    if stated_bytes > max_bytes:
        raise too_large
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.SpooledTemporaryFile(WHOLE_FILE_BYTES))
        for chunk in response.iter_content(1 << 18):
            file.write(chunk)
            heartbeat.beat()
            if file.tell() > max_bytes:
                raise too_large
            if time.monotonic() > deadline:
                limit = f"the limit of {limits.MAX_UNSIZED_DOWNLOAD_SECONDS} s"
                raise TooLargeError(f"it states no length, and did not end within {limit}")
        if file.tell() < stated_bytes:
            raise OSError(f"got {file.tell()} of {stated_bytes} bytes")
        stack.pop_all()
    file.seek(0)
    return file
