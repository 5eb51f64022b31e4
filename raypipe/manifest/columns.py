"""`Manifest`: the rows of a job, in the compact form in which it keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raypipe.sample import Row


@dataclass(frozen=True)
class Manifest:
    """Rows stored by column, as a dict for each of millions of rows would take gigabytes.

    None stands where a row has no value. Every row has a `key` and a `path`.
    """

    columns: dict[str, list[Any]]
    as_released: dict[str, list[Any]] = field(default_factory=dict, compare=False)
    """The columns that raypipe 0.1.0 read otherwise, by which the jobs that it began are known."""

    def __len__(self) -> int:
        return len(self.columns["key"])

    def take(self, numbers: Sequence[int]) -> "Manifest":
        """Return a manifest of the rows with these numbers."""
        return Manifest({name: [each[at] for at in numbers] for name, each in self.columns.items()})

    def row(self, number: int) -> Row:
        return {name: c[number] for name, c in self.columns.items() if c[number] is not None}

    def rows(self) -> list[Row]:
        return [self.row(number) for number in range(len(self))]
