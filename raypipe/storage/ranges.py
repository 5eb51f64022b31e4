"""A large remote file, read by range requests."""

from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile

from raypipe import heartbeat
from raypipe.errors import StorageError
from raypipe.storage.retry import with_retries

BLOCK_BYTES = 8 << 20
_CACHE = {"cache_type": "blockcache", "cache_options": {"maxblocks": 4}}


class RangedFile(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable file over `read_range(start, count)`, which keeps the latest blocks in memory."""

    def __init__(self, url: str, size_bytes: int, read_range: Callable[[int, int], bytes]) -> None:
        super().__init__(None, url, block_size=BLOCK_BYTES, size=size_bytes, **_CACHE)
        self._read_range = read_range

    def _fetch_range(self, start: int, end: int) -> bytes:
        count = min(end, self.size) - start

        def request() -> bytes:
            # A short answer would otherwise pass for a truncated video.
            if len(data := self._read_range(start, count)) != count:
                raise OSError(f"got {len(data)} of {count} bytes")
            return data

        heartbeat.beat()
        try:
            return with_retries(self.path, request) if count > 0 else b""
        except (FileNotFoundError, PermissionError) as error:
            raise StorageError(f"{self.path}: it went away while it was being read") from error
