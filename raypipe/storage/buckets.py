"""Single requests to S3, Cloud Storage and fsspec's stores. `remote` adds the retries."""

import errno
import functools
import os
from collections.abc import Callable
from typing import Any

from raypipe import heartbeat, limits
from raypipe.errors import ConfigError
from raypipe.errors.redaction import without_secrets
from raypipe.storage import locations
from raypipe.storage.retry import RequestError, retry_seconds
from raypipe.storage.web import TooLargeError

_MAX_GCS_RETRY_SECONDS = 10


class NoRangesError(ValueError):
    """A server gives only the whole of a file."""


def object_filesystem(url: str) -> tuple[Any, str]:
    """Return the `pyarrow.fs` file system for a URL, and the path within it.

    The first call for a bucket in S3 makes a request, to find its region.
    """
    bare, options = locations.split_options(url)
    scheme, _, rest = bare.partition("://")
    scheme = scheme.lower()
    authority, _, key = rest.partition("/")
    if scheme not in locations.OBJECT_SCHEMES:
        filesystem = _connect_fsspec(scheme, authority, os.getpid())
        return filesystem, filesystem.handler.fs._strip_protocol(url.removeprefix("fsspec+"))
    if scheme != "s3" and "retry_limit_seconds=" not in options:
        # Left alone, Google's client repeats each request for 15 minutes. It must have some time,
        # as it makes no attempt at all once that is over.
        seconds = min(max(1, retry_seconds()), _MAX_GCS_RETRY_SECONDS)
        options += f"{'&' if options else '?'}retry_limit_seconds={seconds:g}"
    filesystem = _connect(f"{scheme}://{authority}{options}", os.getpid())
    return filesystem, f"{authority.rpartition('@')[2]}/{key}".rstrip("/")


@functools.cache
def _connect(bucket_url: str, process_id: int) -> Any:
    import pyarrow.fs

    try:
        return pyarrow.fs.FileSystem.from_uri(bucket_url)[0]
    except pyarrow.ArrowInvalid as error:
        # pyarrow quotes what it cannot parse, which may be the first half of a secret key.
        is_unparsed = "Cannot parse URI" in str(error)
        cause = "it cannot be parsed; percent-encode any credentials" if is_unparsed else str(error)
        raise ValueError(without_secrets(cause)) from None


@functools.cache
def _connect_fsspec(scheme: str, authority: str, process_id: int) -> Any:
    import pyarrow.fs

    if not locations.is_readable_scheme(scheme):
        raise ValueError(f"{scheme}:// is not supported")
    protocol = scheme.removeprefix("fsspec+")
    try:
        return pyarrow.fs.FileSystem.from_uri(f"fsspec+{protocol}://{authority}")[0]
    except ImportError as error:
        raise ConfigError(f"{protocol}:// needs a package that is missing: {error}") from None


def facts_of(url: str) -> Any:
    """Return a file's `pyarrow.fs.FileInfo`, or raise `FileNotFoundError`."""
    filesystem, path = object_filesystem(url)
    if not (facts := filesystem.get_file_info(path)).is_file:
        raise FileNotFoundError(errno.ENOENT, "no such file", without_secrets(url))
    return facts


def look_at(url: str) -> tuple[int, str]:
    """Return a file's size, and a text that changes when it does, or "" if there is none."""
    filesystem, path = object_filesystem(url)
    if filesystem.type_name == "s3":
        with filesystem.open_input_file(path) as file:
            return int(file.size()), _version_in_s3(file)
    facts = facts_of(url)
    return int(facts.size), str(facts.mtime_ns or "")


def _version_in_s3(file: Any) -> str:
    """S3's times are whole seconds, in which a file can be written twice."""
    return str(file.metadata().get("ETag", b"").decode())


def read_if_small(url: str, max_bytes: int, block_bytes: int) -> tuple[bytes | int, str]:
    """Return a file's contents, or its size if that is over `max_bytes`, and then its version."""
    filesystem, path = object_filesystem(url)
    if filesystem.type_name == "gcs":
        # A file that is opened for random access starts a download of its own, beside each read's.
        size_bytes, version = look_at(url)
        if size_bytes > max_bytes:
            return size_bytes, version
        with filesystem.open_input_stream(path, compression=None) as stream:
            # A stream keeps to one version of the object, and the byte more shows a longer one.
            data = _read_blocks(stream, size_bytes + 1, block_bytes)
            # Asking about the encoding takes a request, so only a wrong size leads to that.
            if len(data) != size_bytes and _is_inflated_by_gcs(stream):
                return data + _read_inflated(stream, block_bytes), version
        latest_bytes = size_bytes
    elif hasattr(filesystem, "handler"):
        # pyarrow would ask fsspec's `isfile`, which takes any failure for an absent file.
        size_bytes, version = look_at(url)
        if size_bytes > max_bytes:
            return size_bytes, version
        data = filesystem.handler.fs.cat_file(path)
        latest_bytes = size_bytes
    else:
        with filesystem.open_input_file(path) as file:
            version = _version_in_s3(file)
            if (size_bytes := int(file.size())) > max_bytes:
                return size_bytes, version
            data = _read_blocks(file, size_bytes, block_bytes)
        # pyarrow keeps to the size it was told first. If the object has been replaced since, it
        # cuts the new one short, or fills it up with whatever was in memory.
        latest_bytes = filesystem.get_file_info(path).size
    if not len(data) == size_bytes == latest_bytes:
        raise RequestError("it changed while it was being read")
    return data, version


def _is_inflated_by_gcs(file: Any) -> bool:
    """Cloud Storage inflates an object that was stored so, but states its packed size."""
    return bool(file.metadata().get("Content-Encoding") == b"gzip")


def read_inflated(url: str, block_bytes: int) -> bytes:
    """Return all of a file for which a read by ranges raises `NoRangesError`."""
    filesystem, path = object_filesystem(url)
    with filesystem.open_input_stream(path, compression=None) as stream:
        return _read_inflated(stream, block_bytes)


def _read_inflated(stream: Any, block_bytes: int) -> bytes:
    data = bytearray()
    while block := stream.read(block_bytes):
        heartbeat.beat()
        data += block
        if len(data) > limits.MAX_UNSIZED_DOWNLOAD_BYTES:
            limit = f"the limit of {limits.MAX_UNSIZED_DOWNLOAD_BYTES:,} bytes"
            raise TooLargeError(f"it is stored with Content-Encoding: gzip, and is over {limit}")
    return bytes(data)


def _read_blocks(file: Any, count: int, block_bytes: int) -> bytes:
    blocks = []
    for start in range(0, count, block_bytes):
        heartbeat.beat()
        blocks.append(file.read(min(block_bytes, count - start)))
    return b"".join(blocks)


def range_reader(url: str) -> Callable[[int, int], bytes]:
    """Return `read(start, count)` for a file."""
    filesystem, path = object_filesystem(url)
    if hasattr(filesystem, "handler"):  # An open fsspec file would read megabytes ahead.
        fetch = functools.partial(filesystem.handler.fs.cat_file, path)
        return lambda start, count: fetch(start=start, end=start + count)
    read = _read_in_gcs if filesystem.type_name == "gcs" else _read_at
    return functools.partial(read, filesystem.open_input_file(path))


def _read_in_gcs(file: Any, start: int, count: int) -> bytes:
    """The checks wait for the first read, as they start a download, which opening does not."""
    if file.closed:  # It calls itself so for as long as its download fails to start.
        raise RequestError("its download does not start")
    if _is_inflated_by_gcs(file):
        cause = "it is stored with Content-Encoding: gzip, so it cannot be read in parts"
        raise NoRangesError(f"{cause}; upload it without that")
    return _read_at(file, start, count) if count else b""


def _read_at(file: Any, start: int, count: int) -> bytes:
    data: bytes = file.read_at(count, start)
    return data
