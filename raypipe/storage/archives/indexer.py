"""Indexes many archives at once, with a progress bar."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from raypipe.errors import warn
from raypipe.storage import locations, remote
from raypipe.storage.archives.index import (
    ArchiveIndex,
    IndexFiles,
    UnreadableArchiveError,
    default_index_dir,
)
from raypipe.storage.archives.kinds import is_named_like_a_part, is_surely_a_part
from raypipe.storage.archives.split import series_of
from raypipe.storage.output_names import mark_name

_SHARD_OF_A_PACK = re.compile(r"/shard-(\d{5,})\.tar$")
_PARALLEL_REQUESTS = 16
_LOG_LINE_SECONDS = 30
_QUIET_SECONDS = 2

BuildElsewhere = Callable[[list[IndexFiles]], Iterable[IndexFiles]]
"""Builds indexes on a cluster, and yields each as it ends. This machine builds any others."""


@dataclass(frozen=True)
class Indexer:
    """Gives the indexes of archives, and makes those that are not in `index_dir` yet."""

    index_dir: str = field(default_factory=default_index_dir)
    progress: bool = True
    build_elsewhere: BuildElsewhere | None = None
    archives_read: set[str] = field(default_factory=set)
    """The locations of all the archives whose indexes it has given."""

    def find(self, files: Sequence[str]) -> list[IndexFiles]:
        """Return the archives that begin in these files.

        A split archive is returned once, with all its parts, whether they are among the files or
        not. A later part that belongs to none of the archives raises `UnreadableArchiveError`.
        """
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            looked_at = threads.map(lambda file: IndexFiles.of(file, self.index_dir), files)
            found = [each for each in looked_at if each]
        later_parts = {file for each in found for file in each.archive.files[1:]}
        archives = [each for each in found if each.archive.location not in later_parts]
        _check_no_part_is_left(files, archives)
        return archives

    def load(self, archives: list[IndexFiles]) -> Iterator[ArchiveIndex]:
        """Yield each archive's index, in order, and warn of its damage."""
        if unindexed := _without_index(archives):
            self._build(unindexed)
        for files in archives:
            self.archives_read.update(files.archive.files)
            index = files.load()
            _check_not_marked(index)
            for _, cause in index.contents.losses[:1]:
                warn(f"{files.archive.location}: {cause}")
            yield index

    def _build(self, archives: list[IndexFiles]) -> None:
        from tqdm import tqdm

        on_terminal = sys.stderr.isatty()
        with tqdm(
            desc=f"Indexing {len(archives):,} archive{'s' if len(archives) > 1 else ''}",
            total=sum(each.archive.size_bytes for each in archives),
            unit="B",
            unit_scale=True,
            disable=not self.progress,
            delay=_QUIET_SECONDS,
            mininterval=0.2 if on_terminal else _LOG_LINE_SECONDS,
            leave=not on_terminal,  # A bar that stays would garble the line of a job's stage.
        ) as bar:
            if self.build_elsewhere:
                names = set()
                for built in self.build_elsewhere(archives):
                    bar.update(built.archive.size_bytes)
                    names.add(built.name)
                # This machine may not see what another has built.
                archives = [e for e in archives if not (e.name in names and e.is_kept())]
            _build_here(archives, bar)


def _check_no_part_is_left(files: Sequence[str], archives: list[IndexFiles]) -> None:
    taken = {file for each in archives for file in each.archive.files}
    shortfalls = {series_of(e.archive.location): e.shortfall for e in archives if e.shortfall}
    for file in files:
        if file in taken or not is_named_like_a_part(file):
            continue
        shortfall = shortfalls.get(series_of(file))
        if shortfall or is_surely_a_part(file):
            cause = shortfall or "its first part is missing, damaged or not given"
            raise UnreadableArchiveError(file, f"it is a part of a split archive, and {cause}")


def _check_not_marked(index: ArchiveIndex) -> None:
    """Refuse a pack's shard that has failed `verify`, unless its clips can be checked singly."""
    location = index.archive.location
    found = _SHARD_OF_A_PACK.search(locations.split_options(location)[0])
    if not found or locations.is_web(location):
        return
    if any(entry.block_crc32s for entry in index.contents.entries):
        return
    if remote.exists(locations.join(locations.parent(location), mark_name(int(found[1])))):
        raise UnreadableArchiveError(location, "it failed verification; make it again")


def _without_index(archives: list[IndexFiles]) -> list[IndexFiles]:
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
        are_kept = threads.map(IndexFiles.is_current, archives)
        return [each for each, is_kept in zip(archives, are_kept, strict=True) if not is_kept]


def _build_here(archives: list[IndexFiles], bar: Any) -> None:
    """Use threads, as inflating and waiting for storage both release the GIL."""
    is_over, lock = threading.Event(), threading.Lock()

    def build(files: IndexFiles) -> None:
        shown = 0

        def report(position: int) -> None:
            nonlocal shown
            if is_over.is_set():
                raise CancelledError
            with lock:
                bar.update(max(0, position - shown))
            shown = max(shown, position)

        files.build(report)
        report(files.archive.size_bytes)

    is_remote = any(locations.scheme_of(each.archive.location) for each in archives)
    count = _PARALLEL_REQUESTS if is_remote else min(_PARALLEL_REQUESTS, os.cpu_count() or 1)
    with ThreadPoolExecutor(count) as threads:
        try:
            list(threads.map(build, archives))
        finally:
            is_over.set()  # After an error or Ctrl-C, the other scans stop too.
