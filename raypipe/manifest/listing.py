"""Folders and globs as manifests."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from raypipe.errors import warn
from raypipe.manifest.table import AUDIO_EXTENSIONS, VIDEO_EXTENSIONS, ManifestProblem
from raypipe.storage import locations, remote
from raypipe.storage.folder import open_folder

_WILDCARD = re.compile(r"[*?\[]")
_MANIFEST_EXTENSIONS = ("csv", "tsv", "txt", "json", "jsonl", "parquet", "gz")
_MAX_KINDS_NAMED = 8


def list_media(location: str, audio_files: bool) -> tuple[str, list[str]] | None:
    """Return a base folder and the sorted names of the media under it, or None for a manifest."""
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
        base += options
        names = _matching(base, parts)
    elif not is_folder and _extension(bare) in VIDEO_EXTENSIONS + AUDIO_EXTENSIONS:
        if not remote.exists(location):
            raise ManifestProblem("no such file or folder")
        return locations.parent(location), [location]
    elif is_folder:
        base, names = location, list(_walk(location))
    elif scheme in locations.OBJECT_SCHEMES and _extension(bare) not in _MANIFEST_EXTENSIONS:
        base, names = location, list(open_folder(location).list(recursive=True))
        if not names:
            return None
    else:
        return None
    return base, _keep_media(names, extensions)


def _matching(base: str, parts: list[str]) -> list[str]:
    from fsspec.utils import glob_translate

    pattern, is_deep = "/".join(parts), "**" in parts
    listed: Iterable[str]
    if locations.scheme_of(base):
        listed = open_folder(base).list(recursive=is_deep or len(parts) > 1)
    elif is_deep:  # `glob` would follow a looping link, and list each file dozens of times.
        listed = _walk(base) if os.path.isdir(base) else ()
    else:
        found = glob.glob(pattern, root_dir=base)
        return [name for name in found if not os.path.isdir(os.path.join(base, name))]
    # Within a name, "**" means no more than "*".
    simple = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in parts)
    return list(filter(re.compile(glob_translate(simple)).match, listed))


def _keep_media(names: list[str], extensions: Collection[str]) -> list[str]:
    """Return the media files in order, and say what else there was."""
    media, skipped = [], defaultdict(list)
    for name in sorted(names):
        is_hidden = any(part.startswith(".") for part in name.split("/"))
        if _extension(name) in extensions and not is_hidden:
            media.append(name)
        else:
            skipped["hidden" if is_hidden else _extension(name)].append(name)
    kinds = sorted(skipped.values(), key=len, reverse=True)
    examples = [f"{len(each):,} like {each[0]!r}" for each in kinds[:_MAX_KINDS_NAMED]]
    summary = f"skipped {len(names) - len(media):,} of {len(names):,} files as hidden or not video"
    remedy = "to take such files, list them in a manifest, or give a glob such as 'DIR/**/*.EXT'"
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
