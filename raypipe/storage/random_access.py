"""A file of which only the bytes that are asked for are read, on a disk or at a URL."""

import errno
import functools
import io
import os
import resource
import socket
import stat
from typing import Any, NamedTuple

from raypipe.errors import StorageError
from raypipe.storage import locations, remote
from raypipe.storage.retry import attempt_on_known_file, has_changed, read_exactly, with_retries

HOST = socket.gethostname()
_MAX_OPEN_URLS = 4096


class SeekableFile(io.RawIOBase):
    """A file object over `read_at`."""

    location: str
    size_bytes: int
    _offset = 0

    def read_at(self, start: int, count: int) -> bytes:
        """Return `count` bytes from `start`, or as many as the file has."""
        raise NotImplementedError

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, count: int = -1) -> bytes:
        data = self.read_at(self._offset, self.size_bytes if count < 0 else count)
        self._offset += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, self.size_bytes)[whence])
        return self._offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class RandomAccessFile(SeekableFile):
    """Reads nothing ahead, and caches nothing. `read_at` is safe on several threads.

    Opening raises `FileNotFoundError`, `PermissionError` or `remote.NoRangesError` for a problem
    with this one file, and `StorageError` for a failing server.

    Args:
        location: A path or a URL.
        is_known: Whether the file has been read before, so that a denial of access may pass.

    Attributes:
        version: A text that changes when the file does. It is "" if its store gives none.
    """

    def __init__(self, location: str, is_known: bool = False) -> None:
        self.location = location
        self._local: io.FileIO | None = None
        if (path := locations.local_path(location)) is None:
            request = functools.partial(remote.open_ranges, location)
            if is_known:
                request = functools.partial(attempt_on_known_file, request)
            opened = with_retries(location, request)
            self.size_bytes, self.version, self._read_remote = opened
            return
        if not stat.S_ISREG((facts := os.stat(path)).st_mode):  # Opening a pipe could use it up.
            raise FileNotFoundError(errno.ENOENT, "it is not a file", location)
        self._local = io.FileIO(path)
        self.size_bytes, self.version = facts.st_size, _local_version(facts)

    def read_at(self, start: int, count: int) -> bytes:
        count = min(count, self.size_bytes - start)
        if count <= 0 or start < 0:
            return b""
        if self._local:
            return os.pread(self._local.fileno(), count, start)
        return read_exactly(self.location, self._read_remote, start, count)

    def check_unchanged(self, listed: "Listed") -> None:
        """Raise `StorageError` unless this is the file that was listed. Call it after reading."""
        version: str | None = self.version  # A web server's answers are compared with this.
        expected = listed.version
        if self._local:
            version = _local_version(os.fstat(self._local.fileno()))
            if listed.host != HOST:  # Each node may have a copy of its own, with other times.
                expected = _first_versions_seen.setdefault((self.location, listed), version)
            if _differ_only_in_attributes(version, expected):
                return
        elif not remote.notices_changes(self.location):
            version = _version_in_store(self.location)
        if version != expected:
            raise has_changed(self.location)

    def close(self) -> None:
        if self._local:
            self._local.close()
        super().close()


class Listed(NamedTuple):
    """The version that a file had when its contents were listed, and the machine that saw it."""

    version: str
    host: str = HOST


_first_versions_seen: dict[tuple[str, Listed], str] = {}


def _local_version(facts: os.stat_result) -> str:
    # Any program can set the modification time back, but not the time of the last change.
    attributes = f"{facts.st_nlink}:{facts.st_mode}:{facts.st_uid}:{facts.st_gid}"
    return f"{facts.st_ino}:{facts.st_mtime_ns} {facts.st_ctime_ns} {attributes}"


def _differ_only_in_attributes(version: str, earlier: str) -> bool:
    """`chmod`, `chown` and a new hard link also move the time of the last change."""
    contents, _, attributes = version.split()
    earlier_contents, _, earlier_attributes = earlier.split()
    return contents == earlier_contents and attributes != earlier_attributes


def _version_in_store(url: str) -> str | None:
    try:
        return with_retries(url, lambda: attempt_on_known_file(lambda: remote.look_at(url)))[1]
    except FileNotFoundError:
        return None


def open_shared(location: str, version: str) -> RandomAccessFile:
    """Open a file for `read_at` alone. A URL is opened once in a process, as that takes a request.

    The caller does not close it. `version` is the one that the caller expects.
    """
    if locations.local_path(location) is not None:
        return RandomAccessFile(location)
    if locations.scheme_of(location) in locations.GCS_SCHEMES:
        return _open_url_in_gcs(location, version, os.getpid())
    return _open_url(location, version, os.getpid())


def open_listed(location: str, version: str) -> RandomAccessFile:
    """Do as `open_shared` does, for an archive or a Parquet file whose videos were listed earlier.

    Raises:
        StorageError: The file can no longer be opened. That is no fault of any video in it.
    """
    try:
        return open_shared(location, version)
    except (FileNotFoundError, NotADirectoryError):
        problem = "is gone"
    except PermissionError:
        problem = "cannot be read, as permission is denied"
    raise StorageError(f"{location} {problem}, although it was read when its videos were listed")


def _open_known(url: str, version: str, process_id: int) -> RandomAccessFile:
    return RandomAccessFile(url, is_known=True)


def _max_open_in_gcs() -> int:
    """Each file there holds three descriptors. Together they get less than half of the limit."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if allowed == resource.RLIM_INFINITY:
        return _MAX_OPEN_URLS
    return min(_MAX_OPEN_URLS, allowed // 8)


_open_url = functools.lru_cache(_MAX_OPEN_URLS)(_open_known)
_open_url_in_gcs = functools.lru_cache(_max_open_in_gcs())(_open_known)
