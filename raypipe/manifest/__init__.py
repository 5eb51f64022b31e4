"""Manifests as people have them, read into rows. Reading one opens no video."""

import errno
import os

from raypipe.columns import Row
from raypipe.config import ManifestOptions
from raypipe.errors import ConfigError
from raypipe.manifest import listing
from raypipe.manifest.formats import read_table
from raypipe.manifest.rows import rows_from_table
from raypipe.manifest.table import ManifestProblem, Record, Table
from raypipe.storage import locations, remote

__all__ = ["read_manifest"]


def read_manifest(
    path: str | os.PathLike[str],
    root: str | os.PathLike[str] | None = None,
    options: ManifestOptions | None = None,
    *,
    audio_files: bool = False,
) -> list[Row]:
    """The rows of a file, a folder or a glob: `key`, `path`, and the manifest's other columns.

    Relative paths start at `root`, else at the manifest's folder, and come back absolute. With
    `audio_files`, a folder's sound files count too. Raises `ConfigError`, naming the line.
    """
    given, options = os.fspath(path), options or ManifestOptions()
    location = locations.absolute(given)
    try:
        if found := listing.list_media(location, audio_files):
            base, names = found
            table = Table(["path"], [Record(0, {"path": name}) for name in names])
        else:
            table = read_table(_read(location), location, options)
            base = (
                locations.parent(location) if root is None else locations.absolute(os.fspath(root))
            )
        return rows_from_table(table, base, options, listed=found is not None)
    except ManifestProblem as problem:
        raise ConfigError(f"{given}: {problem}") from None


def _read(location: str) -> bytes:
    path = locations.local_path(location)
    try:
        with remote.open_remote(location) if path is None else open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        raise ManifestProblem("no such file or folder") from None
    except PermissionError:
        raise ManifestProblem(os.strerror(errno.EACCES)) from None
    except ValueError as error:
        raise ManifestProblem(str(error)) from None
