"""Manifests as people have them, read into rows. Reading one opens no video."""

import os

from raypipe.config import ManifestOptions
from raypipe.errors import ConfigError
from raypipe.manifest.classes import names_in
from raypipe.manifest.columns import Manifest
from raypipe.manifest.loading import ManifestLike, ManifestReader
from raypipe.sample import Row

__all__ = ["Manifest", "ManifestLike", "ManifestReader", "list_classes", "read_manifest"]


def read_manifest(
    path: ManifestLike,
    root: str | os.PathLike[str] | None = None,
    options: ManifestOptions | None = None,
    *,
    audio_files: bool = False,
) -> list[Row]:
    """Read a manifest file, or list the videos of a folder, a glob or archives.

    Args:
        path: A CSV, JSON, Parquet or text file, an archive, a folder or a glob, local or remote.
            It may also be a list of paths or rows, a DataFrame or an Arrow table.
        root: The folder or the archives in which relative paths start. The default is the
            manifest's folder.
        options: How to read the file, where its contents do not say.
        audio_files: Whether the audio files in a folder or an archive count too.

    Returns:
        A dict for each row, with `key`, an absolute `path`, and the manifest's other columns.

    Raises:
        ConfigError: The manifest cannot be read. The message names the line.
    """
    options = options or ManifestOptions()
    return ManifestReader(root, options, audio_files, may_list_root=False).read(path).rows()


def list_classes(
    path: ManifestLike,
    root: str | os.PathLike[str] | None = None,
    options: ManifestOptions | None = None,
) -> list[str]:
    """Return a manifest's distinct labels in sorted order, to give as `read.classes`.

    Call it on the training manifest, and give the result to training and evaluation alike.
    The arguments are those of `read_manifest`. Labels that are numbers are sorted as numbers.
    """
    options = options and options.model_copy(update={"classes": None})
    labels = [row["label"] for row in read_manifest(path, root, options) if "label" in row]
    if not labels:
        raise ConfigError("the manifest has no labels; name their column in read.columns.label")
    names = {name for label in labels for name in names_in(label)}
    are_numbers = all(name.isdecimal() for name in names)
    return sorted(names, key=lambda name: (len(name) if are_numbers else 0, name))
