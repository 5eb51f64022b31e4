"""The types of a manifest's columns, by which every batch gets the same keys and types."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from raypipe.sample import Sample

ColumnTypes = Mapping[str, list[str]]
"""For each column, which of "bool", "int", "float", "other" and "none" its cells are."""

_NAMES: dict[str, Any] = {
    "none": type(None),
    "bool": bool | np.bool_,
    "int": int | np.integer,
    "float": float | np.floating,
}


def type_names(cells: Iterable[Any]) -> list[str]:
    names = set()
    for kind in set(map(type, cells)):
        names.add(next((name for name, each in _NAMES.items() if issubclass(kind, each)), "other"))
    return sorted(names)


def types_of(columns: Mapping[str, list[Any]], computed: Container[str]) -> dict[str, list[str]]:
    """`computed` names the values that a sample has from its video, whatever its row says."""
    return {name: type_names(cells) for name, cells in columns.items() if name not in computed}


def joined(parts: Iterable[ColumnTypes]) -> dict[str, list[str]]:
    """Return the types of several manifests' rows together."""
    parts = list(parts)
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: sorted({each for part in parts for each in part.get(name, ["none"])})
        for name in names
    }


class TypedSample(dict[str, Any]):
    """A sample that tells `collate` the types of its manifest's columns."""

    column_types: ColumnTypes = {}  # noqa: RUF012 - it is replaced, and never changed

    @classmethod
    def of(cls, sample: Sample, column_types: ColumnTypes) -> Sample:
        """Return the sample itself where its own values tell all, as they mostly do."""
        if sample.get("ok", True) and all(len(kinds) == 1 for kinds in column_types.values()):
            return sample
        typed = cls(sample)
        typed.column_types = column_types
        return typed

    def __or__(self, other: Any) -> Any:
        return self.of(dict(self) | other, self.column_types)

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, `torch.load` refuses this class, and even a call of `dict`.
        return OrderedDict, (), None, None, iter(self.items())
