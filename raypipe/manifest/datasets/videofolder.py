"""Hugging Face's `videofolder`, in which a file's place gives its split and perhaps its label."""

import posixpath
import re
from dataclasses import replace
from typing import Any

from raypipe.errors import warn
from raypipe.manifest.table import ManifestProblem, Table
from raypipe.sample import rename_reserved

_WORDS_BY_SPLIT = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")


def table_of_videos(names: list[str]) -> Table:
    """Describe a folder that has no metadata. Labels need several folders, all equally deep."""
    folders = [posixpath.dirname(name) for name in names]
    columns: dict[str, list[Any]] = {"path": names, "split": _splits(folders, names)}
    labels = [posixpath.basename(folder) for folder in folders]
    are_classes = len(set(labels)) > 1 and len({name.count("/") for name in names}) == 1
    if are_classes and not all(map(_only_holds_a_split, set(folders))):
        columns["label"] = labels
    return Table(columns, range(1, len(names) + 1), "file")


def _only_holds_a_split(folder: str) -> bool:
    """`data/train` names no class, while `train/dog_training` does."""
    above, _, name = folder.rpartition("/")
    return bool(_splits_in(name)) and not _splits_in(above)


def warn_of_undescribed(videos: list[str], lists: list[str]) -> None:
    """Warn of videos that have no metadata file in their folder or above it."""
    described = tuple(name.removesuffix(posixpath.basename(name)) for name in lists)
    others = [name for name in videos if not name.startswith(described)]
    if others:
        warn(f"left out {len(others):,} videos in folders with no metadata, such as {others[0]}")


def with_paths(table: Table, list_path: str, further: tuple[str, ...]) -> Table:
    """Make the names in one metadata file relative to the dataset's folder.

    Args:
        table: The file's rows.
        list_path: Where it lies within the dataset.
        further: The columns that the clip's settings take for further files of a row.
    """
    named = [name for name in table.columns if name == "file_name" or name.endswith("_file_name")]
    own = ["file_name"] if "file_name" in named else [e for e in named if e not in further]
    if len(own) != 1:
        found = f"several: {', '.join(own)}" if own else "none"
        raise ManifestProblem(
            f"one column should be called file_name or end in _file_name, and it has {found}"
        )
    folder = posixpath.dirname(list_path)
    columns = rename_reserved(table.columns, ["path"])
    for name in named:
        columns[name] = [_within(folder, cell) for cell in columns[name]]
    return replace(table, columns={"path": columns.pop(own[0]), **columns})


def with_splits(table: Table) -> Table:
    """Add the splits to the rows of all the metadata files, unless those have their own."""
    if "split" in table.columns or not table:
        return table
    names = [str(name) for name in table.columns["path"]]
    splits = _splits([posixpath.dirname(name) for name in names], [])
    return replace(
        table, columns=table.columns | {"split": splits}, new_columns=frozenset({"split"})
    )


def _within(folder: str, name: object) -> object:
    is_relative = isinstance(name, str) and name and "://" not in name
    return posixpath.join(folder, str(name)) if is_relative else name


def _splits_in(text: str) -> list[str]:
    words = set(_BETWEEN_WORDS.split(text))
    return [split for split, own in _WORDS_BY_SPLIT.items() if own & words]


def _splits(folders: list[str], names: list[str]) -> list[str | None]:
    """Go by the folders, or else by the files' names. Without either, all rows are for training.

    The outermost folder decides, as a class may be called something like `dog_training`.
    """
    for texts in (folders, names):
        splits: list[str | None] = []
        for text in texts:
            found = (split for part in text.split("/") for split in _splits_in(part))
            splits.append(next(found, None))
        if any(splits):
            return splits
    return ["train"] * len(folders)
