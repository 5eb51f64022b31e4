"""`mix`: several datasets as one manifest."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real

from raypipe.config import ManifestOptions
from raypipe.errors import ConfigError
from raypipe.manifest.classes import ClassList, names_in
from raypipe.manifest.inputs import naming_problems
from raypipe.manifest.keys import make_unique, safe_key
from raypipe.manifest.loading import ManifestLike, ManifestReader
from raypipe.sample import Row, rename_reserved

_OWN_COLUMNS = ("dataset", "weight")


def mix(
    datasets: Mapping[str, ManifestLike],
    weights: Mapping[str, float] | None = None,
    *,
    classes: Sequence[str] | range | str | os.PathLike[str] | None = None,
    audio_files: bool = False,
) -> list[Row]:
    """Join named datasets into one manifest. To draw by the weights, pass `weights="weight"`.

    Args:
        datasets: By name, anything that `read_manifest` takes, such as a pack. For a dataset that
            needs a root or options, give the rows that `read_manifest` returns.
        weights: Each dataset's share of the draws, whatever its size. They need not sum to 1. By
            default, every row is as likely as any other.
        classes: The mixture's one list of class names, or a file of them. Each `label` becomes its
            index in that, as with `read.classes`. Rows without a label stay without one.
        audio_files: Whether audio files count too, as for `read_manifest`.

    Returns:
        All the rows. Each `key` begins with its dataset's name. The column `dataset` holds that
        name, and `weight` the row's chance of being drawn.

    Raises:
        ConfigError: A dataset cannot be read, a weight is absent or invalid, or the class numbers
            of different datasets would merge.

    Example:
        ```python
        from raypipe import ClipDataset, ClipSampler, mix

        rows = mix({"listed": "videos/list.csv", "all": "videos"}, {"listed": 0.3, "all": 0.7})
        sampler = ClipSampler(ClipDataset(rows), batch_size=2, weights="weight")
        ```
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError("mix takes a dict of datasets by name, such as {'vgg': 'vgg_pack'}")
    reader = ManifestReader(None, ManifestOptions(), audio_files)
    sources = {}
    for name, manifest in datasets.items():
        try:
            sources[name] = reader.read(manifest).rows()
        except ConfigError as error:
            raise ConfigError(f"the dataset {name!r}: {error}") from None
    shares = _shares(weights or {name: len(rows) for name, rows in sources.items()}, sources)
    given = os.fspath(classes) if isinstance(classes, os.PathLike) else classes
    names = given if isinstance(given, str | None) else tuple(map(str, given))
    labels = [_label_of(row) for rows in sources.values() for row in rows if "label" in row]
    class_list = ManifestReader(None, ManifestOptions(classes=names)).read_classes(labels)
    _check_numbers_stay_apart(sources, class_list)

    mixed: list[Row] = []
    for name, rows in sources.items():
        own = {"dataset": str(name), "weight": shares[name] / len(rows)}
        for row in rows:
            key = safe_key(f"{name}_{row['key']}")
            mixed.append(rename_reserved(row, _OWN_COLUMNS) | own | {"key": key})
    keys = [row["key"] for row in mixed]
    make_unique(keys, lambda at: mixed[at]["dataset"])
    for row, key in zip(mixed, keys, strict=True):
        row["key"] = key
    if class_list:
        _number_labels([row for row in mixed if "label" in row], class_list)
    return mixed


def _shares(weights: Mapping[str, float], sources: Mapping[str, object]) -> dict[str, float]:
    if not isinstance(weights, Mapping) or weights.keys() != sources.keys():
        names = ", ".join(map(repr, sources))
        raise ConfigError(f"weights should be a dict with a number for each of {names}")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= weight < math.inf:
            raise ConfigError(f"the weight of {name!r} is {weight!r:.100}, not a number from 0 up")
    total = math.fsum(weights.values())
    if not total:
        raise ConfigError("weights: they are all 0")
    return {name: weight / total for name, weight in weights.items()}


def _label_of(row: Row) -> object:
    """A dataset that was read with its own list of classes still has the names."""
    return row.get("label_name", row["label"])


def _check_numbers_stay_apart(sources: Mapping[str, list[Row]], classes: ClassList | None) -> None:
    """Class 3 of one dataset is not class 3 of another, unless the user's list says so."""
    labelled = {name: [e for e in rows if "label" in e] for name, rows in sources.items()}
    labelled = {name: rows for name, rows in labelled.items() if rows}
    if len(labelled) < 2 or (classes and classes.has_only_numbers):
        return
    for name, rows in labelled.items():
        labels = (_label_of(row) if classes else row["label"] for row in rows)
        if not all(each.lstrip("-").isdecimal() for label in labels for each in names_in(label)):
            continue
        remedy = "give mix one list of names as `classes`"
        if "label_name" not in rows[0]:
            remedy = (
                f"read it with its own read.classes, and {remedy}. If the datasets share their "
                "numbers, pass classes=range(COUNT)"
            )
        raise ConfigError(
            f"the labels of {name!r} are class numbers, which another dataset's would merge with; "
            f"{remedy}"
        )


def _number_labels(rows: list[Row], classes: ClassList) -> None:
    with naming_problems("the mixture"):
        columns = classes.columns([row["key"] for row in rows], list(map(_label_of, rows)))
    for at, row in enumerate(rows):
        row.update({name: cells[at] for name, cells in columns.items()})
