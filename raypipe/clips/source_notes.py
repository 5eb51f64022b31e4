"""Notes which bytes each row's sample is made from, so that a later run can tell a change."""

import re
import threading
from collections import OrderedDict
from contextlib import ExitStack
from typing import NamedTuple

from raypipe.clips.opening import RowSources
from raypipe.decode.demux.source import Source
from raypipe.errors.redaction import split_link
from raypipe.storage import locations

_REMEMBERED_FILES = 256
_END_OF_A_FOLDER = re.compile(f"/|{locations.INSIDE}")
BETWEEN_FILES = "\0"
"""Parts what a note says of each of a row's files."""


class SourceNote(NamedTuple):
    file_name: str
    """The last part of the path, which stays the same when the videos are moved."""
    stamp: str
    """As `storage/stamps.py` describes it."""
    digest: str
    """What `Source.digest` gave."""


def file_name_of(path: str) -> str:
    bare = locations.split_options(split_link(path)[0])[0]
    return _END_OF_A_FOLDER.split(bare)[-1]


class SourceNotes:
    """Holds each row's note from the opening of its file until its answer. Threads may share it."""

    def __init__(self) -> None:
        self._by_key: dict[str, SourceNote] = {}
        # Many rows may be spans of one file.
        self._latest_digests: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, key: str, row: RowSources) -> None:
        """Note a row's files, which have just been opened. An error closes them."""
        with ExitStack() as stack:
            stack.callback(row.close)
            digests = list(map(self._digest_of, row.sources))
            stack.pop_all()
        names = [file_name_of(file.path) for file in row.files]
        stamps = [source.stamp for source in row.sources]
        self._by_key[key] = SourceNote(*map(BETWEEN_FILES.join, (names, stamps, digests)))

    def _digest_of(self, source: Source) -> str:
        file = source.name, source.stamp
        digest = self._latest_digests.get(file) if source.stamp else None
        if digest is None:
            digest = source.digest()
            with self._lock:
                self._latest_digests[file] = digest
                if len(self._latest_digests) > _REMEMBERED_FILES:
                    self._latest_digests.popitem(last=False)
        return digest

    def take(self, key: str) -> SourceNote | None:
        """Return a row's note, or None if its file could not be opened."""
        return self._by_key.pop(key, None)
