"""Manifests as people have them, read into rows. Reading one opens no video."""

import os
from collections.abc import Iterable
from typing import Any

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
    options: ManifestOptions | dict[str, Any] | None = None,
    *,
    audio_files: bool = False,
    file_columns: Iterable[str] = (),
) -> list[Row]:
    """Read a list of videos into rows. It opens no video, so a missing file is still a row.

    Args:
        path: A CSV, JSON, Parquet or text file, an archive, a pack, a folder or a glob, local or
            remote. It may also be a list of paths or dicts, a DataFrame or an Arrow table.
        root: The folder, archive or glob of archives in which relative paths start. The default
            is the manifest's folder, or the working folder for a list or a table in Python.
        options: How to read the manifest, where its contents do not say. A dict will do.
        audio_files: Whether audio files count too, in a folder or an archive and for a list of ids.
        file_columns: Columns that name further files of a row, such as a view's `path_column`.
            Like `path` and `audio_path`, they get full paths.

    Returns:
        A dict for each row, in the manifest's order. It has a unique `key`, an absolute `path`,
        and those of `label`, `start`, `end` and the other columns for which the row has a value.

    Raises:
        ConfigError: The manifest is absent, empty, malformed or ambiguous. Where one line is at
            fault, the message names it.
        StorageError: The server that holds the manifest still fails after retries.

    Example:
        ```python
        from raypipe import read_manifest

        rows = read_manifest("videos/list.csv")
        cats = [row for row in rows if row["label"] == "cat"]
        print(cats[0]["key"], cats[0]["path"])
        ```
    """
    options = ManifestOptions(**dict(options or {}))
    reader = ManifestReader(
        root, options, audio_files, file_columns=file_columns, may_list_root=False
    )
    return reader.read(path).rows()


def list_classes(
    path: ManifestLike,
    root: str | os.PathLike[str] | None = None,
    options: ManifestOptions | dict[str, Any] | None = None,
    *,
    audio_files: bool = False,
) -> list[str]:
    """Return a manifest's distinct labels in sorted order, to give as `read.classes`.

    Call it on the training manifest, and give the result to training and evaluation alike, so
    that both use the same class numbers. Each of a row's several labels counts as a class.

    Args:
        path: The manifest, as for `read_manifest`.
        root: Where relative paths start, as for `read_manifest`.
        options: How to read the manifest. Its `classes` is ignored.
        audio_files: Whether audio files count too, as for `read_manifest`.

    Returns:
        The names of the classes. If all of them are whole numbers, they are sorted as numbers.

    Raises:
        ConfigError: The manifest cannot be read, or it has no labels.
        StorageError: The server that holds the manifest still fails after retries.

    Example:
        ```python
        from raypipe import list_classes, read_manifest
        from raypipe.config import ManifestOptions

        classes = list_classes("videos/list.csv")
        for row in read_manifest("videos/list.csv", options=ManifestOptions(classes=classes)):
            assert classes[row["label"]] == row["label_name"]
        ```
    """
    rows = read_manifest(path, root, dict(options or {}, classes=None), audio_files=audio_files)
    labels = [row["label"] for row in rows if "label" in row]
    if not labels:
        raise ConfigError("the manifest has no labels; name their column in read.columns.label")
    names = {name for label in labels for name in names_in(label)}
    are_numbers = all(name.isdecimal() for name in names)
    return sorted(names, key=lambda name: (len(name) if are_numbers else 0, name))
