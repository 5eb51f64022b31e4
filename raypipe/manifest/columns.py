"""`Manifest`: the rows that every entry point loads, stored by column."""

import itertools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raypipe.manifest.collector import collector_paused
from raypipe.sample import ClipRequest, Row

_BLOCK_BYTES = 8 << 10
_MAX_BLOCK_ROWS = 256
_MEASURED_ROWS = 16
_OTHER_KEYS = ("listed_keys", "keys_of_0_2", "listed_keys_of_0_2")


@dataclass(frozen=True)
class Manifest:
    """Rows stored by column, as a dict for each of millions of rows would take gigabytes.

    None stands where a row has no value. Every row has a safe, unique `key` and a full `path`.
    """

    columns: dict[str, list[Any]]
    as_released: dict[str, list[Any]] = field(default_factory=dict, compare=False)
    """The columns that raypipe 0.1.0 read otherwise. Its outputs and states hash these."""
    as_given: dict[str, dict[int, Any]] = field(default_factory=dict, compare=False)
    """By column and row: the cells of a Python list that reading has changed or left out.

    They are keys that had to be made safe, relative paths, and None. `ClipLoader` and `ClipDataset`
    put them back into their samples.
    """
    listed_keys: list[str] | None = field(default=None, compare=False)
    """A Python list's keys before they were made safe and unique, if that has changed any.

    A `ClipSampler`'s state hashes these. The unique ones may depend on where the files are.
    """

    keys_of_0_2: list[str] | None = field(default=None, compare=False)
    listed_keys_of_0_2: list[str] | None = field(default=None, compare=False)
    """If the rows have links, the keys that release 0.2.0 gave them. `take` leaves these out."""
    new_columns: frozenset[str] = field(default=frozenset(), compare=False)
    """The columns that release 0.2.0 did not give for the same input."""

    def __len__(self) -> int:
        return len(self.columns["key"])

    def as_in_0_2(self) -> "Manifest":
        """Return the rows under the keys by which that release's outputs and states know them."""
        if self.keys_of_0_2 is None:
            return self
        columns = self.columns | {"key": self.keys_of_0_2}
        return Manifest(columns, self.as_released, listed_keys=self.listed_keys_of_0_2)

    def without_new_columns(self) -> "Manifest":
        """Return the rows as an output of release 0.2.0 or earlier has them."""
        columns = {n: cells for n, cells in self.columns.items() if n not in self.new_columns}
        return replace(self, columns=columns, new_columns=frozenset())

    def take(self, numbers: Sequence[int]) -> "Manifest":
        """Return a manifest of the rows with these numbers."""
        columns = {}
        for name, cells in self.columns.items():
            columns[name] = [cells[number] for number in numbers]
        as_given = {}
        for name, given in self.as_given.items():
            as_given[name] = {new: given[old] for new, old in enumerate(numbers) if old in given}
        return Manifest(columns, as_given=as_given)

    def without_empty_columns(self) -> "Manifest":
        """Return the rows as a file that held only them would be read."""
        return Manifest(
            {
                name: cells
                for name, cells in self.columns.items()
                if name in ("key", "path") or any(cell is not None for cell in cells)
            }
        )

    def row(self, number: int) -> Row:
        row = {}
        for name, cells in self.columns.items():
            if cells[number] is not None:
                row[name] = cells[number]
        return row

    def rows(self) -> list[Row]:
        return [self.row(number) for number in range(len(self))]

    def request(self, number: int, epoch: int = 0) -> ClipRequest:
        """Return the request for a row's sample, as a job stores it."""
        return ClipRequest(self.row(number), epoch)

    def request_as_given(self, number: int, epoch: int = 0) -> ClipRequest:
        """Return a request with the same random draws, whose row has the caller's own cells."""
        row = self.row(number)
        safe_key = row["key"]
        for name, given in self.as_given.items():
            if number in given:
                row[name] = given[number]
        return ClipRequest(row, epoch, safe_key)


class FrozenManifest:
    """A manifest in a few buffers, which forked processes can share.

    A forked process copies every page on which it touches a Python object, so each of a
    DataLoader's workers would end up with its own copy of a `Manifest`.
    """

    @collector_paused()
    def __init__(self, manifest: Manifest) -> None:
        self._row_count = len(manifest)
        self._columns = {name: _FrozenColumn(cells) for name, cells in manifest.columns.items()}
        given_by_row: list[dict[str, Any] | None] = [None] * len(manifest)
        for name, given in manifest.as_given.items():
            for number, cell in given.items():
                given_by_row[number] = (given_by_row[number] or {}) | {name: cell}
        self._as_given = _FrozenColumn(given_by_row)
        self._other_keys = pickle.dumps({name: getattr(manifest, name) for name in _OTHER_KEYS})

    def __len__(self) -> int:
        return self._row_count

    def request_as_given(self, number: int, epoch: int = 0) -> ClipRequest:
        """Do as `Manifest.request_as_given` does. The row shares no object with another call's."""
        columns = {name: [column.cell(number)] for name, column in self._columns.items()}
        given = self._as_given.cell(number) or {}
        as_given = {name: {0: cell} for name, cell in given.items()}
        return Manifest(columns, as_given=as_given).request_as_given(0, epoch)

    @collector_paused()
    def to_manifest(self, with_paths: bool = True) -> Manifest:
        """Return the columns again, without the cells as they were given.

        The paths of a pack or an archive take longer to restore than all the other columns.
        """
        wanted = [name for name in self._columns if with_paths or name != "path"]
        columns = {name: self._columns[name].cells() for name in wanted}
        return Manifest(columns, **pickle.loads(self._other_keys))


class _FrozenColumn:
    """Cells that are pickled in short blocks, of which only the wanted cell's is unpickled."""

    def __init__(self, cells: list[Any]) -> None:
        self._block_rows = _rows_per_block(cells)
        starts = range(0, len(cells), self._block_rows)
        blocks = [pickle.dumps(cells[start : start + self._block_rows]) for start in starts]
        self._buffer = b"".join(blocks)
        self._offsets = np.cumsum([0, *map(len, blocks)])

    def cell(self, number: int) -> Any:
        block_number, number_in_block = divmod(number, self._block_rows)
        return self._block(block_number)[number_in_block]

    def cells(self) -> list[Any]:
        blocks = map(self._block, range(len(self._offsets) - 1))
        return list(itertools.chain.from_iterable(blocks))

    def _block(self, number: int) -> list[Any]:
        block: list[Any] = pickle.loads(
            self._buffer[self._offsets[number] : self._offsets[number + 1]]
        )
        return block


def _rows_per_block(cells: list[Any]) -> int:
    """Keep blocks small even if the cells are large, as when they hold their videos' bytes."""
    some_cells = cells[:: max(1, len(cells) // _MEASURED_ROWS)]
    bytes_per_cell = len(pickle.dumps(some_cells)) / max(1, len(some_cells))
    return max(1, min(_MAX_BLOCK_ROWS, int(_BLOCK_BYTES / bytes_per_cell)))
