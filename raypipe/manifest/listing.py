"""Folders and globs as manifests."""

import glob
import os
import re
from collections.abc import Iterator

from raypipe.manifest.table import AUDIO_EXTENSIONS, VIDEO_EXTENSIONS, ManifestProblem
from raypipe.storage import locations, remote
from raypipe.storage.folder import open_folder

_WILDCARD = re.compile(r"[*?\[]")
_MANIFEST_EXTENSIONS = ("csv", "tsv", "txt", "json", "jsonl", "parquet", "gz")


def list_media(location: str, audio_files: bool) -> tuple[str, list[str]] | None:
    """A base folder and the sorted names of the media under it. None for a manifest file."""
    extensions = {*VIDEO_EXTENSIONS, *(AUDIO_EXTENSIONS if audio_files else ())}
    scheme = locations.scheme_of(location)
    bare, options = locations.split_options(location) if scheme else (location, "")
    is_folder = not scheme and os.path.isdir(location)
    wildcard = scheme not in locations.HTTP_SCHEMES and _WILDCARD.search(bare)

    if wildcard and not (is_folder or os.path.exists(location)):
        # A folder such as "clips [2024]" is meant as it is, where it exists.
        base = os.path.dirname(bare[: wildcard.start()])
        parts = bare[len(base) :].lstrip("/").split("/")
        while not scheme and len(parts) > 1 and os.path.isdir(os.path.join(base, parts[0])):
            base = os.path.join(base, parts.pop(0))
        if (named := _extension(parts[-1])).isalnum() and named not in _MANIFEST_EXTENSIONS:
            extensions = {named}
        if scheme:
            from fsspec.utils import glob_translate

            listed = open_folder(base + options).list(recursive=len(parts) > 1 or "**" in parts)
            names = list(filter(re.compile(glob_translate("/".join(parts))).match, listed))
        else:
            names = glob.glob("/".join(parts), root_dir=base, recursive=True)
            names = [name for name in names if not os.path.isdir(os.path.join(base, name))]
        base += options
    elif not is_folder and _extension(bare) in VIDEO_EXTENSIONS + AUDIO_EXTENSIONS:
        if not remote.exists(location):
            raise ManifestProblem("no such file or folder")
        return locations.parent(location), [location]
    elif is_folder:
        base, names = location, list(_walk(location, "", frozenset()))
    elif scheme in locations.OBJECT_SCHEMES and _extension(bare) not in _MANIFEST_EXTENSIONS:
        base, names = location, list(open_folder(location).list(recursive=True))
        if not names:
            return None
    else:
        return None

    visible = (name for name in names if not any(part[:1] == "." for part in name.split("/")))
    names = [name for name in visible if _extension(name) in extensions]
    if not names:
        raise ManifestProblem("no video files found")
    return base, sorted(names)


def _extension(name: str) -> str:
    return os.path.splitext(name)[1][1:].lower()


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    """Follows symbolic links, but not round in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = list(os.scandir(folder))
    except PermissionError:
        raise ManifestProblem(f"permission denied for {folder}") from None
    for entry in entries:
        if not entry.is_dir():
            yield prefix + entry.name
        elif entry.name[0] != "." and entry.name != "lost+found":
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
