"""A large remote file, read by range requests."""

from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile

from raypipe.storage.retry import Retrying, read_exactly, with_retries

BLOCK_BYTES = 8 << 20  # a multiple of `checksums.BLOCK_BYTES`, so that each block can be checked
_CACHE = {"cache_type": "blockcache", "cache_options": {"maxblocks": 4}}


def _read_after_close(start: int, count: int) -> bytes:
    raise ValueError("I/O operation on closed file")


class RangedFile(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable file over `read_range(start, count)`, which keeps the latest blocks in memory."""

    def __init__(
        self,
        url: str,
        size_bytes: int,
        read_range: Callable[[int, int], bytes],
        block_bytes: int | None = None,
        retrying: Retrying = with_retries,
    ) -> None:
        super().__init__(
            None, url, block_size=block_bytes or BLOCK_BYTES, size=size_bytes, **_CACHE
        )
        self._read_range, self._retrying = read_range, retrying

    def read_uncached(self, start: int, count: int) -> bytes:
        """Fetch just this range, without the whole blocks around it."""
        return self._fetch_range(start, start + count)

    def close(self) -> None:
        # fsspec's cache refers to itself and to this file. Until the garbage collector came, it
        # would keep the remote file open, and with it any descriptors.
        self._read_range = _read_after_close
        super().close()

    def _fetch_range(self, start: int, end: int) -> bytes:
        count = min(end, self.size) - start
        return read_exactly(self.path, self._read_range, start, count, self._retrying)
