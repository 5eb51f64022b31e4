"""Notes which bytes each row's sample is made from, so that a later run can tell a change."""

import threading
from collections import OrderedDict
from contextlib import ExitStack
from typing import NamedTuple

from raypipe.decode.demux.source import Source

_REMEMBERED_FILES = 256


class SourceNote(NamedTuple):
    stamp: str
    """As `storage/stamps.py` describes it."""
    digest: str
    """What `Source.digest` gave."""


class SourceNotes:
    """Holds each row's note from the opening of its file until its answer. Threads may share it."""

    def __init__(self) -> None:
        self._by_key: dict[str, SourceNote] = {}
        # Many rows may be spans of one file.
        self._latest_digests: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, key: str, source: Source) -> None:
        """Note a file that has just been opened. An error closes it."""
        file = source.name, source.stamp
        digest = self._latest_digests.get(file) if source.stamp else None
        if digest is None:
            with ExitStack() as stack:
                stack.callback(source.close)
                digest = source.digest()
                stack.pop_all()
            with self._lock:
                self._latest_digests[file] = digest
                if len(self._latest_digests) > _REMEMBERED_FILES:
                    self._latest_digests.popitem(last=False)
        self._by_key[key] = SourceNote(source.stamp, digest)

    def take(self, key: str) -> SourceNote | None:
        """Return a row's note, or None if its file could not be opened."""
        return self._by_key.pop(key, None)
