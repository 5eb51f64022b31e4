"""Turns labels into class numbers, by one stated list."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from raypipe.config.base import suggestion
from raypipe.manifest.table import ManifestProblem

_MAX_LISTED = 20


def class_name(label: Any) -> str:
    """Return the text by which a label is looked up, which no file format changes.

    A CSV file gives 7 where JSON may give "7" or "007", and Parquet 7.0.
    """
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label).strip()
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def names_in(label: Any) -> list[str]:
    """Return the classes that a label names, where no list of classes says what it means.

    A comma with no space after it parts names, as in AudioSet. VGGSound's names hold ", ".
    """
    if isinstance(label, list | tuple | np.ndarray):
        return list(map(class_name, label))
    return list(map(class_name, re.split(r",(?=\S)", class_name(label))))


class ClassList:
    """The names of the classes, in the order of their numbers.

    Args:
        names: The names.
        codes: Other ways in which labels may name the classes, such as a file's own numbers. Each
            has one code for each name. The first has the numbers, in ascending order.
    """

    def __init__(self, names: Sequence[str], codes: Sequence[Sequence[str]] = ()) -> None:
        self._names = list(names)
        self._own_numbers = codes[0] if codes else ()
        self._numbers: dict[str, int] = {}
        for number, name in enumerate(map(class_name, names)):
            if not name or name in self._numbers:
                problem = f"repeats {name!r:.100}" if name else "is empty"
                raise ManifestProblem(f"entry {number + 1} {problem}")
            self._numbers[name] = number
        self.has_only_numbers = all(name.isdecimal() for name in self._numbers)
        # Lists such as MMAction2's hold the numbers already, unless the names are numbers too.
        if not codes and not any(name.isdecimal() for name in self._numbers):
            codes = [list(map(str, range(len(names))))]
        for own in codes:
            for number, code in enumerate(own):
                self._numbers.setdefault(class_name(code), number)

    def columns(self, keys: Sequence[str], labels: Sequence[Any]) -> dict[str, list[Any]]:
        """Return `label` and `label_name`. If any row has several labels, all rows get lists."""
        found = [self._number(key, label) for key, label in zip(keys, labels, strict=True)]
        if not any(isinstance(each, list) for each in found):
            return {"label": found, "label_name": [self._names[each] for each in found]}
        lists = [each if isinstance(each, list) else [each] for each in found]
        return {"label": lists, "label_name": [[self._names[at] for at in each] for each in lists]}

    def _number(self, key: str, label: Any) -> Any:
        if label is None:
            raise ManifestProblem(f"row {key} has no label, and read.classes needs one")
        if isinstance(label, list | tuple | np.ndarray):
            return [self._one_number(key, each) for each in label]
        if (name := class_name(label)) not in self._numbers and "," in name:
            parts = [class_name(part) for part in name.split(",")]  # as in AudioSet's lists
            if all(part in self._numbers for part in parts):
                return [self._numbers[part] for part in parts]
        return self._one_number(key, label)

    def _one_number(self, key: str, label: Any) -> int:
        if (name := class_name(label)) in self._numbers:
            return self._numbers[name]
        hint = suggestion(name, self._names)
        if name.isdecimal() and self._own_numbers:
            hint = (
                f"the file numbers its classes from {self._own_numbers[0]} to "
                f"{self._own_numbers[-1]}. To count from 0 instead, give the names as a JSON list"
            )
        elif hint.startswith("choose") and len(self._names) > _MAX_LISTED:
            hint = (
                f"it has {len(self._names):,} names, of which the first is {self._names[0]!r:.100}"
            )
        raise ManifestProblem(f"row {key}: the label {name!r:.100} is not in read.classes; {hint}")
