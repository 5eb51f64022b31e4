"""Where a list's relative paths lead: into a folder, or into a set of archives."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from raypipe.errors import warn
from raypipe.manifest.folder_files import FolderFiles, namesakes
from raypipe.manifest.listing import (
    Listing,
    is_hidden,
    list_files,
    list_top_levels,
    names_an_archive,
)
from raypipe.manifest.table import ManifestProblem
from raypipe.storage import locations, remote
from raypipe.storage.archives.entries import Contents
from raypipe.storage.archives.index import ArchiveIndex, IndexFiles, UnreadableArchiveError
from raypipe.storage.archives.indexer import Indexer
from raypipe.storage.archives.kinds import is_named_like_an_archive, kind_by_name
from raypipe.storage.lookup import absent_from, with_places
from raypipe.storage.output_names import JOB_FILE
from raypipe.storage.places import Unavailable, VideoPath

_PROBED_ROWS = 32
_PARALLEL_REQUESTS = 16
# Every download lacks a few files. That is no reason to index the archives that it came in.
_USUALLY_ABSENT_SHARE = 0.05

LooseFiles = Literal["first", "last", "never"]
"""When a name is looked for in the folder itself: before its archives, after them, or not."""


class FolderRoot:
    """Finds names in a folder.

    Args:
        base: The folder.
        indexer: Gives the indexes of archives.
        may_hold_archives: Whether to look for archives in it, if videos are not there themselves.
    """

    def __init__(self, base: str, indexer: Indexer, may_hold_archives: bool = False) -> None:
        self.base = base
        self.indexer = indexer
        self.may_hold_archives = may_hold_archives
        self._files = FolderFiles(base)

    def has_any(self, names: Iterable[str]) -> bool:
        return remote.first_existing(locations.join_all(self.base, names)) is not None

    def count_present(self, names: list[str]) -> int:
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            return sum(threads.map(self.has_any, ([name] for name in names)))

    def find_each(self, names: list[str], extensions: Sequence[str]) -> list[str | None]:
        """Return each name if it is there, or else its namesake with one of these extensions."""
        return self._files.find_each(names, extensions)

    def locate(self, names: list[str]) -> list[str]:
        """Return each name's full path."""
        paths = locations.join_all(self.base, names)
        if VideoPath in set(map(type, names)):
            joined = zip(names, paths, strict=True)
            paths = [name if isinstance(name, VideoPath) else path for name, path in joined]
        return with_places(paths, self.indexer)

    def archives(self, prefer: str | None, loose_files: LooseFiles) -> "ArchiveRoot | None":
        """Open the folder's archives. The user has not named them, so a refusal only warns."""
        listing = _without_outputs(list_top_levels(self.base), has_videos=loose_files == "first")
        named = list(filter(is_named_like_an_archive, listing.possible_archives()))
        while named:
            try:
                archives = self.indexer.find(named)
                return ArchiveRoot(self, archives, prefer, loose_files) if archives else None
            except UnreadableArchiveError as error:
                warn(f"skipped {error}")
                named.remove(error.location)
        return None


class ArchiveRoot:
    """Matches a name to the member whose path ends with it, whatever folders lie above."""

    def __init__(
        self,
        folder: FolderRoot,
        archives: list[IndexFiles],
        prefer: str | None,
        loose_files: LooseFiles = "never",
    ) -> None:
        self.base = folder.base
        self._folder = folder
        self._prefer = prefer
        self._loose_files = loose_files
        self._by_stem: defaultdict[str, list[VideoPath]] = defaultdict(list)
        damaged: list[ArchiveIndex] = []
        for index in folder.indexer.load(archives):
            for path in index.paths():
                if not is_hidden(path.name):
                    self._by_stem[_stem(path.name)].append(path)
            damaged.append(ArchiveIndex(index.archive, Contents(losses=index.contents.losses), []))
        self._absent = absent_from(damaged)
        only = archives[0].archive.location
        self._any_archive = only if len(archives) == 1 else locations.join(self.base, "*")

    def has_member(self, names: Iterable[str]) -> bool:
        return any(map(self._matches, names))

    def has_any(self, names: Iterable[str]) -> bool:
        names = list(names)
        if self.has_member(names):
            return True
        return self._loose_files == "first" and self._folder.has_any(names)

    def find_each(self, names: list[str], extensions: Sequence[str]) -> list[str | None]:
        """Return each name if it is there, or else its namesake with one of these extensions."""
        found: list[str | None] = []
        for name, loose in zip(names, self._loose(names, extensions), strict=True):
            if loose == name or self._matches(name):
                found.append(name)
                continue
            alike = (each.name for each in self._by_stem.get(_stem(name), ()))
            found.append(next(filter(self._matches, namesakes(name, alike, extensions)), loose))
        return found

    def _loose(self, names: list[str], extensions: Sequence[str] = ()) -> list[str | None]:
        if self._loose_files == "never":
            return [None] * len(names)
        return self._folder.find_each(names, extensions)

    def locate(self, names: list[str]) -> list[str]:
        """Return each name's member or loose file. A name that is a full path stays one."""
        relative = [name for name in dict.fromkeys(names) if not _is_full(name)]
        if self._loose_files == "last":
            relative = [name for name in relative if not self._matches(name)]
        loose = set(self._loose(relative))
        paths = self._folder.locate(
            [each if each in loose or _is_full(each) else self._find(each) for each in names]
        )
        places = (path.place for path in paths if isinstance(path, VideoPath))
        unclear = [e for e in places if isinstance(e, Unavailable) and e.kind == "ambiguous"]
        if unclear:
            warn(f"{len(unclear):,} rows will fail as ambiguous. For the first, {unclear[0].cause}")
        return paths

    def _find(self, listed: str) -> VideoPath:
        name, matches = posixpath.normpath(listed), self._matches(listed)
        if len(matches) == 1:
            return VideoPath.of(matches[0], matches[0].place, name)
        place = self._absent
        if matches:
            cause = f"{len(matches):,} members match, such as {matches[0]} and {matches[1]}"
            remedy = "list more of its path, or set read.prefer to a part of the right one's"
            place = Unavailable("ambiguous", f"{cause}; {remedy}", matches[0].place.file)
        return VideoPath.of(f"{self._any_archive}{locations.INSIDE}{name}", place, name)

    def _matches(self, listed: str) -> list[VideoPath]:
        name = _comparable(posixpath.normpath(listed))
        alike = self._by_stem.get(_stem(name), ())
        matches = [each for each in alike if f"/{_comparable(each.name)}".endswith(f"/{name}")]
        if self._prefer:
            top = locations.split_options(self.base)[0]
            matches = [e for e in matches if self._prefer in e.removeprefix(top)] or matches
        # Within one archive, a member's whole path says more than the end of another's.
        if len(matches) > 1 and len({each.place.file for each in matches}) == 1:
            matches = [each for each in matches if _comparable(each.name) == name] or matches
        return matches


Root = FolderRoot | ArchiveRoot


def open_root(location: str, indexer: Indexer, prefer: str | None, may_list_remote: bool) -> Root:
    """Open what the user has given as the root: a folder, an archive, or a glob of archives."""
    is_remote = bool(locations.scheme_of(location))
    if is_remote:
        is_glob = "*" in locations.split_options(location)[0]
        is_folder = not (is_glob or names_an_archive(location))
    else:
        is_glob = not os.path.exists(location) and any(each in location for each in "*?[")
        is_folder = not (is_glob or os.path.isfile(location) or kind_by_name(location))
    if is_folder:
        can_list = not is_remote or (may_list_remote and locations.has_folders(location))
        return FolderRoot(location, indexer, can_list)
    listing = list_files(location) if is_glob else None
    try:
        archives = indexer.find(listing.possible_archives() if listing else [location])
    except FileNotFoundError:
        archives = []
    if not archives:
        raise ManifestProblem(f"the root {location} is no folder, and names no tar, tar.gz or zip")
    base = listing.base if listing else locations.parent(location)
    return ArchiveRoot(FolderRoot(base, indexer), archives, prefer)


def choose_root(root: Root, prefer: str | None, some_names: Callable[[Root], list[str]]) -> Root:
    """Add a folder's archives to it, if it lacks many of `some_names` and they have any."""
    if not (isinstance(root, FolderRoot) and root.may_hold_archives):
        return root
    relative = [name for name in dict.fromkeys(some_names(root)) if not _is_full(name)]
    present = root.count_present(relative)
    if len(relative) - present <= _USUALLY_ABSENT_SHARE * len(relative):
        return root
    archives = root.archives(prefer, "first" if present else "last")
    return archives if archives and archives.has_member(some_names(archives)) else root


def locate_from(root: Root, prefer: str | None, names: list[str]) -> list[str]:
    """Return the names' full paths, in the root's folder or in the archives that it holds."""
    some_names = names[:: max(1, len(names) // _PROBED_ROWS)]
    return choose_root(root, prefer, lambda _: some_names).locate(names)


def _without_outputs(listing: Listing, has_videos: bool) -> Listing:
    """Leave out the shards of raypipe's own jobs, whose packed copies have their videos' names.

    They stay if the folder itself is the output and has no videos, as it was then meant.
    """
    parts = [posixpath.split(name) for name in listing.names]
    outputs = {folder for folder, name in parts if name == JOB_FILE and (folder or has_videos)}
    names = [
        posixpath.join(folder, name)
        for folder, name in parts
        if not (folder in outputs and name.startswith("shard-"))
    ]
    return listing._replace(names=names)


def _is_full(name: str) -> bool:
    """Whether a name says by itself where its file is."""
    is_absolute = bool(locations.scheme_of(name)) or name.startswith(("/", "~/", "<bytes "))
    return is_absolute or is_named_like_an_archive(name.rpartition(locations.INSIDE)[0])


def _stem(name: str) -> str:
    return _comparable(posixpath.splitext(posixpath.basename(name))[0])


def _comparable(name: str) -> str:
    """macOS stores an accented letter as two characters, and a list usually has it as one."""
    return unicodedata.normalize("NFC", name)
