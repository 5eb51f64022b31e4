"""Manifests as people have them, read into rows. Reading one opens no video."""

import errno
import os

from raypipe import limits
from raypipe.config import ManifestOptions
from raypipe.errors import ConfigError
from raypipe.manifest import listing
from raypipe.manifest.columns import Manifest
from raypipe.manifest.formats import read_table
from raypipe.manifest.rows import manifest_from_listing, manifest_from_table
from raypipe.manifest.table import ManifestProblem
from raypipe.sample import Row
from raypipe.storage import locations, remote

__all__ = ["Manifest", "load_manifest", "read_manifest"]


def read_manifest(
    path: str | os.PathLike[str],
    root: str | os.PathLike[str] | None = None,
    options: ManifestOptions | None = None,
    *,
    audio_files: bool = False,
) -> list[Row]:
    """Read a manifest file, or list the videos of a folder or a glob.

    Args:
        path: A CSV, JSON, Parquet or text file, a folder or a glob, local or remote.
        root: Where relative paths start. The default is the manifest's folder.
        options: How to read the file, where its contents do not say.
        audio_files: Whether a folder's audio files count too.

    Returns:
        A dict for each row, with `key`, an absolute `path`, and the manifest's other columns.

    Raises:
        ConfigError: The manifest cannot be read. The message names the line.
    """
    return load_manifest(path, root, options or ManifestOptions(), audio_files).rows()


def load_manifest(
    path: str | os.PathLike[str],
    root: str | os.PathLike[str] | None,
    options: ManifestOptions,
    audio_files: bool,
) -> Manifest:
    """Read a manifest as `read_manifest` does, into the compact form that a job keeps."""
    location = locations.absolute(os.fspath(path))
    try:
        if found := listing.list_media(location, audio_files):
            return manifest_from_listing(*found)
        base = locations.parent(location) if root is None else locations.absolute(os.fspath(root))
        return manifest_from_table(read_table(_read(location), location, options), base, options)
    except ManifestProblem as problem:
        raise ConfigError(f"{os.fspath(path)}: {problem}") from None


def _read(location: str) -> bytes:
    path, limit_bytes = locations.local_path(location), limits.MAX_MANIFEST_BYTES
    try:
        with open(path, "rb") if path else remote.open_remote(location, limit_bytes) as file:
            # A pipe or a device has no size, and is read only up to the limit.
            is_too_large = file.seekable() and file.seek(0, os.SEEK_END) > limit_bytes
            if file.seekable():
                file.seek(0)
            if is_too_large or len(data := file.read(limit_bytes + 1)) > limit_bytes:
                raise ManifestProblem(f"it is over the limit of {limit_bytes:,} bytes; split it up")
            return data
    except (FileNotFoundError, NotADirectoryError):
        raise ManifestProblem("no such file or folder") from None
    except PermissionError:
        raise ManifestProblem(os.strerror(errno.EACCES)) from None
    except ValueError as error:
        raise ManifestProblem(str(error)) from None
