"""Keeps what the scan of a remote archive has fetched, so that a stopped scan can go on.

A scan asks for the same things in the same order every time. So it simply begins again, and the
journal answers until the place where it had stopped. The journal is a series of files beside the
index, of which one is in memory at a time.
"""

import base64
import json
import time
import zlib
from collections.abc import Callable, Sequence

from raypipe.storage.folder import Folder
from raypipe.storage.joined import JoinedFile, Piece

_SAVE_SECONDS = 10
_MAX_KEPT_READ_BYTES = 1 << 20


class Journal:
    """`name` must change whenever the archive does."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._file_count = 0
        self._has_more_files = True
        self._earlier: dict[str, str] = {}
        self._unsaved: dict[str, str] = {}
        self._saved_at = time.monotonic()

    def recall(self, question: str, fetch: Callable[[], bytes]) -> bytes:
        """Return the answer that an earlier scan got, or else fetch it."""
        while question not in self._earlier and self._has_more_files:
            self._load_next_file()
        if question in self._earlier:
            return base64.b64decode(self._earlier[question])
        answer = fetch()
        self._unsaved[question] = base64.b64encode(answer).decode()
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()
        return answer

    def save(self) -> None:
        if self._unsaved:
            data = zlib.compress(json.dumps(self._unsaved).encode(), 1)
            self._folder.write(self._file_name(self._file_count), data)
            self._file_count += 1
            self._unsaved = {}
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        for number in reversed(range(self._file_count)):
            self._folder.remove(self._file_name(number))

    def _load_next_file(self) -> None:
        try:
            data = self._folder.read(self._file_name(self._file_count))
        except FileNotFoundError:
            self._has_more_files = False
            self._saved_at = time.monotonic()
            return
        self._file_count += 1
        try:
            self._earlier = json.loads(zlib.decompress(data))
        except zlib.error:  # The scan fetches the rest again.
            self._has_more_files = False

    def _file_name(self, number: int) -> str:
        return f"{self._name}.partial-{number}"


class JournalledFile(JoinedFile):
    """Keeps the reads of headers and sidecars. Larger ones, of videos, would fill the disk."""

    def __init__(self, pieces: Sequence[Piece], journal: Journal) -> None:
        super().__init__(pieces)
        self._journal = journal

    def read_at(self, start: int, count: int) -> bytes:
        fetch = super().read_at
        if count > _MAX_KEPT_READ_BYTES:
            return fetch(start, count)
        return self._journal.recall(f"{start}+{count}", lambda: fetch(start, count))

    def once(self, question: str, compute: Callable[[], bytes]) -> bytes:
        return self._journal.recall(question, compute)
