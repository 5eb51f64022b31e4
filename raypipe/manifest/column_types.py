"""The types of a manifest's columns, by which every batch gets the same keys and types."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raypipe.arrays import as_lists
from raypipe.sample import Sample

ColumnTypes = Mapping[str, list[str]]
"""For each column, which of "bool", "int", "float", "other" and "none" its cells are.

Lists of numbers that all have one shape are named by their type and shape, as in "float32[16,7]".
Any other lists are "list".
"""

_NAMES: dict[str, Any] = {
    "none": type(None),
    "bool": bool | np.bool_,
    "int": int | np.integer,
    "float": float | np.floating,
    "list": list | tuple,
}
_LISTS_AT_ONCE = 4096


def type_names(cells: Iterable[Any]) -> list[str]:
    names = set()
    for kind in set(map(type, cells)):
        names.add(next((name for name, each in _NAMES.items() if issubclass(kind, each)), "other"))
    return sorted(names)


def as_numbers(lists: Sequence[Any]) -> NDArray[Any] | None:
    """Return lists of numbers as one array, or None if they hold other values or differ in shape.

    Python's floats have lost their width, so they become float32 where that changes no value.
    """
    try:
        numbers = np.array(lists)
    except ValueError:
        return None
    if numbers.ndim < 2 or not numbers.size or numbers.dtype.kind not in "bif":
        return None
    if numbers.dtype == np.float64:
        with np.errstate(over="ignore"):
            narrow = numbers.astype(np.float32)
        if np.array_equal(narrow, numbers, equal_nan=True):
            return narrow
    return numbers


def array_type(kinds: list[str]) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    """Return the type and shape that all of a column's lists share, if they are numbers."""
    parts = [kind.removesuffix("]").split("[") for kind in kinds]
    if not parts or any(len(each) != 2 for each in parts) or len({e[1] for e in parts}) > 1:
        return None
    shape = tuple(map(int, parts[0][1].split(",")))
    return np.result_type(*(each[0] for each in parts)), shape


def _kinds_of(name: str, cells: list[Any]) -> list[str]:
    kinds = type_names(cells)
    if kinds != ["list"]:
        return kinds
    found = set()
    for start in range(0, len(cells), _LISTS_AT_ONCE):
        numbers = as_numbers(cells[start : start + _LISTS_AT_ONCE])
        # Lists of class numbers are equally long only by chance.
        if numbers is None or (name == "label" and numbers.dtype.kind == "i"):
            return kinds
        found.add(f"{numbers.dtype}[{','.join(map(str, numbers.shape[1:]))}]")
    return sorted(found)


def types_of(columns: Mapping[str, list[Any]], computed: Container[str]) -> dict[str, list[str]]:
    """`computed` names the values that a sample has from its video, whatever its row says."""
    return {name: _kinds_of(name, cells) for name, cells in columns.items() if name not in computed}


def types_in_shards(
    columns: Mapping[str, list[Any]], computed: Container[str]
) -> dict[str, list[str]]:
    """Do as `types_of` does, for the cells as they are read back, with lists for arrays."""
    types = types_of(columns, computed)
    for name, kinds in types.items():
        if {"other", "list"}.intersection(kinds) and not set(map(type, columns[name])) <= {str}:
            types[name] = _kinds_of(name, list(map(as_lists, columns[name])))
    return types


def joined(parts: Iterable[ColumnTypes]) -> dict[str, list[str]]:
    """Return the types of several manifests' rows together."""
    parts = list(parts)
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: sorted({each for part in parts for each in part.get(name, ["none"])})
        for name in names
    }


def _is_plain(kinds: list[str]) -> bool:
    """Whether any few of a column's cells show what the whole column becomes in a batch."""
    return len(kinds) == 1 and kinds[0] in ("bool", "int", "float", "other", "none")


class TypedSample(dict[str, Any]):
    """A sample that tells `collate` the types of its manifest's columns."""

    column_types: ColumnTypes = {}  # noqa: RUF012 - it is replaced, and never changed

    @classmethod
    def of(cls, sample: Sample, column_types: ColumnTypes) -> Sample:
        """Return the sample itself where its own values tell all, as they mostly do."""
        if sample.get("ok", True) and all(map(_is_plain, column_types.values())):
            return sample
        typed = cls(sample)
        typed.column_types = column_types
        return typed

    def __or__(self, other: Any) -> Any:
        return self.of(dict(self) | other, self.column_types)

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, `torch.load` refuses this class, and even a call of `dict`.
        return OrderedDict, (), None, None, iter(self.items())
