"""A remote file as a seekable file object: fetched whole if small, by ranges if large."""

import errno
import functools
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TYPE_CHECKING

from raypipe import limits
from raypipe.errors import ConfigError, StorageError
from raypipe.errors.redaction import public_path
from raypipe.storage import buckets, hub, locations, web
from raypipe.storage.buckets import NoRangesError as NoRangesError
from raypipe.storage.retry import (
    RequestError,
    Retrying,
    attempt,
    read_exactly,
    repeat,
    with_retries,
)

if TYPE_CHECKING:
    import requests

WHOLE_FILE_BYTES = 32 << 20
_PARALLEL_REQUESTS = 16


def open_remote(
    url: str, max_download_bytes: int = limits.MAX_DOWNLOAD_BYTES, retrying: Retrying = with_retries
) -> IO[bytes]:
    """Open a URL for reading. `retrying` makes every request, now and when the file is read.

    A problem with this one file raises `FileNotFoundError`, `PermissionError` or
    `web.TooLargeError`. A failing server raises `StorageError`.
    """
    return open_with_version(url, max_download_bytes, retrying)[0]


def open_with_version(
    url: str, max_download_bytes: int = limits.MAX_DOWNLOAD_BYTES, retrying: Retrying = with_retries
) -> tuple[IO[bytes], str]:
    """Do as `open_remote` does, and also return the version that `look_at` would give."""
    if hub.serves(url):
        return _open_on_hub(url, retrying)
    if locations.is_web(url):
        return retrying(url, lambda: _open_web(url, max_download_bytes, retrying))
    try:
        return retrying(url, lambda: _open_object(url, retrying))
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "no such file", public_path(url)) from None


def _open_on_hub(url: str, retrying: Retrying) -> tuple[IO[bytes], str]:
    from raypipe.storage.ranges import RangedFile

    file = retrying(url, lambda: hub.HubFile(url))
    if file.size_bytes > WHOLE_FILE_BYTES:
        return RangedFile(url, file.size_bytes, file.read, retrying=retrying), file.version
    return io.BytesIO(read_exactly(url, file.read, 0, file.size_bytes, retrying)), file.version


def _open_web(url: str, max_bytes: int, retrying: Retrying) -> tuple[IO[bytes], str]:
    from raypipe.storage.ranges import RangedFile

    with web.get(url, 0, WHOLE_FILE_BYTES) as response:
        version = web.version(response)
        if response.status_code == web.PAST_THE_END:
            return io.BytesIO(), version
        size_bytes = web.file_bytes(response)
        if size_bytes is None or size_bytes <= WHOLE_FILE_BYTES:  # or the server has no ranges
            return web.download(url, response, max_bytes, WHOLE_FILE_BYTES), version
    # The servers behind a load balancer may each give one video an ETag of their own.
    opened = {"Last-Modified": web.validators(response)["Last-Modified"]}
    read_range = functools.partial(web.read_range, url, opened)
    return RangedFile(url, size_bytes, read_range, retrying=retrying), version


def _open_object(url: str, retrying: Retrying) -> tuple[IO[bytes], str]:
    from raypipe.storage.ranges import BLOCK_BYTES, RangedFile

    found, version = buckets.read_if_small(url, WHOLE_FILE_BYTES, BLOCK_BYTES)
    # A small file does without `RangedFile`, whose retries would keep to an outdated size.
    if isinstance(found, bytes):
        return io.BytesIO(found), version
    read_range = buckets.range_reader(url)
    if locations.scheme_of(url) in locations.GCS_SCHEMES:
        try:
            read_range(0, 0)
        except NoRangesError:
            return io.BytesIO(buckets.read_inflated(url, BLOCK_BYTES)), version
    return RangedFile(url, found, read_range, retrying=retrying), version


def look_at(url: str) -> tuple[int | None, str]:
    """Return a URL's size, and a text that changes when the file does, or "" if there is none.

    The size is None if a web server takes no range requests.
    """
    if hub.serves(url):
        return open_ranges(url)[:2]
    if not locations.is_web(url):
        return buckets.look_at(url)
    size_bytes, response = _first_byte(url)
    return size_bytes, web.version(response)


def _first_byte(url: str) -> tuple[int | None, "requests.Response"]:
    with web.get(url, 0, 1) as response:
        size_bytes = 0 if response.status_code == web.PAST_THE_END else web.file_bytes(response)
    return size_bytes, response


def open_ranges(url: str) -> tuple[int, str, Callable[[int, int], bytes]]:
    """Return what `look_at` does, and `read(start, count)`."""
    if hub.serves(url):
        file = hub.HubFile(url)
        return file.size_bytes, file.version, file.read
    if not locations.is_web(url):
        return *buckets.look_at(url), buckets.range_reader(url)
    size_bytes, response = _first_byte(url)
    if size_bytes is None:
        raise NoRangesError("its server takes no range requests; download it first")
    read_range = functools.partial(web.read_range, url, web.validators(response))
    return size_bytes, web.version(response), read_range


def notices_changes(url: str) -> bool:
    """Whether the `read` of `open_ranges` never gives the bytes of another version."""
    return locations.is_web(url) or hub.serves(url)


def _look_for(location: str, if_forbidden: bool = True) -> bool:
    if (path := locations.local_path(location)) is not None:
        return os.path.exists(path)
    try:
        if hub.serves(location):
            attempt(lambda: hub.HubFile(location))
            return True
        if locations.is_web(location):
            attempt(lambda: web.get(location, 0, 1).close())
            return True
        filesystem, path = attempt(lambda: buckets.object_filesystem(location))
        return bool(attempt(lambda: filesystem.get_file_info(path)).type.name != "NotFound")
    except ConfigError:
        raise
    except (FileNotFoundError, ValueError):
        return False
    except PermissionError:
        return if_forbidden


def exists(location: str) -> bool:
    """Whether there is anything at a path or URL. Fetches no contents."""
    if with_retries(location, lambda: _look_for(location)):
        return True
    if not (hub.serves(location) and locations.has_folders(location)):
        return False
    return bool(with_retries(location, lambda: hub.list_files(location, recursive=True)))


def is_absent_or_denied(location: str) -> bool:
    """Whether no file can be had here. A store that may not be listed denies an absent one."""

    def look() -> bool:
        try:
            return not _look_for(location, if_forbidden=False)
        except RequestError as error:
            if error.is_denial:
                return True
            raise

    return with_retries(location, look)


def first_existing(candidates: Sequence[str]) -> str | None:
    """Return one that exists, from the first few that hold any. Each takes a round trip.

    A candidate that fails or is denied counts as absent. Only if they all fail, and go on failing,
    or if their store is known to be at fault, does this raise `StorageError`.
    """

    def look_once(location: str) -> bool | None:
        try:
            return _look_for(location)
        except RequestError as error:
            if error.is_outage:
                return with_retries(location, lambda: _look_for(location))
            return False if error.is_denial else None

    def keep_looking(location: str) -> bool | RequestError:
        try:
            return repeat(lambda: _look_for(location))
        except RequestError as error:
            return False if error.is_denial else error

    failed = []
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        for start in range(0, len(candidates), _PARALLEL_REQUESTS):
            group = candidates[start : start + _PARALLEL_REQUESTS]
            if any(found := list(pool.map(look_once, group))):
                return group[found.index(True)]
            failed += [each for each, answer in zip(group, found, strict=True) if answer is None]
        answers = list(pool.map(keep_looking, failed[:_PARALLEL_REQUESTS]))
    if True in answers:
        return failed[answers.index(True)]
    if failed and len(failed) == len(candidates) and False not in answers:
        raise StorageError(f"{failed[0]}: {answers[0]}")
    return None
