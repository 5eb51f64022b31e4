"""Folders and globs as manifests."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from raypipe.errors import warn
from raypipe.manifest.table import ManifestProblem, media_extensions
from raypipe.storage import locations
from raypipe.storage.archives.kinds import is_surely_a_part, kind_by_name
from raypipe.storage.folder import list_remote

_WILDCARD = re.compile(r"[*?\[]")
MANIFEST_EXTENSIONS = ("csv", "tsv", "txt", "json", "jsonl", "parquet", "gz")
_DOCUMENT_EXTENSIONS = ("md", "pdf", "jpg", "jpeg", "png", "xlsx", "docx", "ods", "npz", "pt")
_MAX_KINDS_NAMED = 8


class Listing(NamedTuple):
    """The files in a folder, or those that match a glob."""

    base: str
    names: list[str]
    """Relative to `base`, and sorted."""
    extension: str = ""
    """The one that a glob names, unless it is a manifest's."""
    is_glob: bool = False

    def paths(self, extensions: Collection[str]) -> list[str]:
        """Return the full paths of the files with these extensions, without the hidden ones."""
        names = (name for name in self.names if is_wanted(name, extensions))
        return locations.join_all(self.base, names)

    def possible_archives(self) -> list[str]:
        """Return the files whose names do not rule out an archive."""
        ruled_out = {*MANIFEST_EXTENSIONS, *_DOCUMENT_EXTENSIONS} - {"gz"}
        paths = self.paths(set(map(_extension, self.names)) - ruled_out)
        # A name such as `list.csv.gz` has its kind in the last extension but one.
        return [path for path in paths if _extension(os.path.splitext(path)[0]) not in ruled_out]


def names_an_archive(location: str) -> bool:
    """Whether a name can only be that of an archive, or of a part of one."""
    return bool(kind_by_name(location)) or is_surely_a_part(location)


def list_files(location: str) -> Listing | None:
    """List a folder or a glob, or return None for a single file."""
    scheme = locations.scheme_of(location)
    bare, options = locations.split_options(location) if scheme else (location, "")
    if not scheme and os.path.isdir(location):
        return Listing(location, sorted(_walk(location)))
    wildcard = scheme not in locations.HTTP_SCHEMES and _WILDCARD.search(bare)
    if wildcard and not os.path.exists(location):
        # A folder such as "clips [2024]" is meant as it is, where it exists.
        base = os.path.dirname(bare[: wildcard.start()])
        parts = bare[len(base) :].lstrip("/").split("/")
        while not scheme and len(parts) > 1 and os.path.isdir(os.path.join(base, parts[0])):
            base = os.path.join(base, parts.pop(0))
        named = _extension(parts[-1])
        named = named if named.isalnum() and named not in MANIFEST_EXTENSIONS else ""
        return Listing(
            base + options, sorted(_matching(base + options, parts)), named, is_glob=True
        )
    is_file = _extension(bare) in {*MANIFEST_EXTENSIONS, *media_extensions(audio_files=True)}
    if locations.has_folders(location) and not is_file and not names_an_archive(location):
        names = list_remote(location, recursive=True)
        return Listing(location, sorted(names)) if names else None
    return None


def list_top_levels(folder: str) -> Listing:
    """List the files in a folder and in its subfolders. It may be a whole disk, so no deeper."""
    return Listing(folder, sorted(_matching(folder, ["*"]) + _matching(folder, ["*", "*"])))


def _matching(base: str, parts: list[str]) -> list[str]:
    from fsspec.utils import glob_translate

    pattern, is_deep = "/".join(parts), "**" in parts
    listed: Iterable[str]
    if locations.scheme_of(base):
        listed = list_remote(base, recursive=is_deep or len(parts) > 1)
    elif is_deep:  # `glob` would follow a looping link, and list each file dozens of times.
        listed = _walk(base) if os.path.isdir(base) else ()
    else:
        found = glob.glob(pattern, root_dir=base)
        return [name for name in found if not os.path.isdir(os.path.join(base, name))]
    # Within a name, "**" means no more than "*".
    simple = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in parts)
    return list(filter(re.compile(glob_translate(simple)).match, listed))


def is_hidden(name: str) -> bool:
    """Whether a file is hidden, or is litter that an operating system has left."""
    parts = name.split("/")
    return any(part == "__MACOSX" or (part[:1] == "." and part != "..") for part in parts)


def is_wanted(name: str, extensions: Collection[str]) -> bool:
    return _extension(name) in extensions and not is_hidden(name)


def keep_media(names: list[str], extensions: Collection[str], remedy: str) -> list[str]:
    """Return the media files, and say what else there was."""
    media, skipped = [], defaultdict(list)
    for name in names:
        if is_wanted(name, extensions):
            media.append(name)
        else:
            skipped["hidden" if is_hidden(name) else _extension(name)].append(name)
    kinds = sorted(skipped.values(), key=len, reverse=True)
    examples = [f"{len(each):,} like {each[0]!r}" for each in kinds[:_MAX_KINDS_NAMED]]
    summary = f"skipped {len(names) - len(media):,} of {len(names):,} files as hidden or not video"
    note = f"{summary} ({', '.join(examples)}); {remedy}"
    if not media:
        raise ManifestProblem("no video files found" + (f"; {note}" if skipped else ""))
    if skipped:
        warn(note)
    return media


def _extension(name: str) -> str:
    return os.path.splitext(name)[1][1:].lower()


def _walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the files under a folder. It follows symbolic links, but not round in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = list(os.scandir(folder))
    except PermissionError:
        raise ManifestProblem(f"permission denied for {folder}") from None
    for entry in entries:
        # `entry.is_dir` would raise for a link that leads back to itself.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            yield prefix + entry.name
        elif entry.name.startswith("."):
            yield f"{prefix}{entry.name}/"  # It is reported as skipped, and not entered.
        elif entry.name != "lost+found":
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
