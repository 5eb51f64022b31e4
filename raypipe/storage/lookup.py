"""Finds the places of paths such as `videos.tar::a.mp4` that have come as plain text."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from raypipe.errors import StorageError
from raypipe.storage import locations, remote
from raypipe.storage.archives.entries import member_name
from raypipe.storage.archives.index import ArchiveIndex, IndexFiles
from raypipe.storage.archives.indexer import Indexer
from raypipe.storage.archives.kinds import is_named_like_an_archive
from raypipe.storage.cells import Cell
from raypipe.storage.output_names import PACK_INDEX_FOLDER
from raypipe.storage.places import Place, Unavailable, VideoPath
from raypipe.storage.random_access import Listed, RandomAccessFile

PATH_IN_PACK = re.compile(r"(?P<shard>.*/(?P<stem>shard-\d+)\.tar(\?.*)?)::")
"""Matches the paths that a pack's rows have."""


def split_inside(path: str) -> tuple[str, str] | None:
    """Return the file and the name within it, or None if the path is an ordinary file's."""
    file, mark, name = path.partition(locations.INSIDE)
    if not mark:
        return None
    name = member_name(name)
    if (local := locations.local_path(file)) is not None:
        return (file, name) if os.path.isfile(local) and not os.path.exists(path) else None
    is_container = is_named_like_an_archive(file) or locations.extension_of(file) == "parquet"
    return (file, name) if is_container else None


def file_of(path: str) -> str:
    """Return the file that holds a video, which may be an archive, or "" if there is none."""
    if isinstance(path, VideoPath):
        return path.place.file
    inside = split_inside(path)
    return inside[0] if inside else path


def files_of(paths: Iterable[str]) -> list[str]:
    """Return the files that hold these videos, without those that are in none."""
    mark = locations.INSIDE
    files = [path if type(path) is str and mark not in path else file_of(path) for path in paths]
    return list(filter(None, files))


def with_places(paths: list[str], indexer: Indexer) -> list[str]:
    """Return the paths, with a `VideoPath` for each that leads into another file."""
    wanted: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for at, path in enumerate(paths):
        if locations.INSIDE in path and type(path) is str and (split := split_inside(path)):
            wanted[split[0]].append((at, split[1]))
    if not wanted:
        return paths
    paths, versions = list(paths), {file: _version_of(file) for file in wanted}
    for index in indexer.load(
        indexer.find([file for file in wanted if versions[file] is not None])
    ):
        places = _places_by_name(index)
        for at, name in wanted.pop(index.archive.location):
            paths[at] = VideoPath.of(paths[at], places.get(name) or absent_from([index]), name)
    for file, names in wanted.items():
        for at, name in names:
            paths[at] = VideoPath.of(
                paths[at], _cell(file, versions[file], name), name.replace("/", "_")
            )
    return paths


def place_of(path: str) -> Place | None:
    """Return the place of one path, or None if it is an ordinary file's."""
    if isinstance(path, VideoPath):
        return path.place
    if (split := split_inside(path)) is None:
        return None
    file, name = split
    if (version := _version_of(file)) is None:
        return _cell(file, version, name)
    indexed = _indexed(file, version, Indexer().index_dir)
    if indexed and _has_changed_later_part(indexed[0]):
        _indexed.cache_clear()
        indexed = _indexed(file, version, Indexer().index_dir)
    if indexed is None:
        return _cell(file, version, name)
    return indexed[1].get(name) or absent_from([indexed[0]])


def check_pack_has_shard(path: str) -> None:
    """Raise `StorageError` if a path leads into a shard that its pack has lost.

    This is for a pack's rows that were copied as plain text, as into a survey or a DataFrame.
    """
    found = PATH_IN_PACK.match(path)
    if not found or remote.exists(found["shard"]):
        return
    pack = locations.parent(locations.absolute(found["shard"]))
    if remote.exists(locations.join(pack, f"{PACK_INDEX_FOLDER}/{found['stem']}.parquet")):
        raise StorageError(f"{found['shard']} is gone; run `raypipe pack` again to rebuild it")


def absent_from(indexes: Sequence[ArchiveIndex]) -> Unavailable:
    """Explain why a name is in none of these archives, of which only the losses matter."""
    damaged = [index for index in indexes if index.contents.losses]
    if not damaged:
        return Unavailable("missing", "no such member")
    kind, cause = damaged[0].contents.losses[0]
    others = f" (and {len(damaged) - 1:,} more are damaged)" if len(damaged) > 1 else ""
    where = damaged[0].archive.location
    return Unavailable(kind, f"no such member, but it may be lost in {where}: {cause}{others}")


@functools.lru_cache(32)
def _indexed(
    file: str, version: str, index_dir: str
) -> tuple[ArchiveIndex, dict[str, Place]] | None:
    if (files := IndexFiles.of(file, index_dir)) is None:
        return None
    (index,) = Indexer(index_dir).load([files])
    return index, _places_by_name(index)


def _has_changed_later_part(index: ArchiveIndex) -> bool:
    later = index.archive.pieces[1:]
    return any(_version_of(each.location) != each.listed.version for each in later)


def _places_by_name(index: ArchiveIndex) -> dict[str, Place]:
    places: dict[str, Place] = {}
    repeated = Unavailable("ambiguous", "several members have this name", index.archive.location)
    for path in index.paths():
        places[path.name] = repeated if path.name in places else path.place
    return places


def _version_of(file: str) -> str | None:
    try:
        with RandomAccessFile(file) as opened:
            return opened.version
    except FileNotFoundError:
        return None


def _cell(file: str, version: str | None, name: str) -> Place:
    column, _, row = name.rpartition("/")
    if version is None or not (column and row.isdecimal()):
        return Unavailable("missing", "no such file")
    return Cell(file, Listed(version), column, int(row))
