"""The hashes by which a job knows its rows again."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from raypipe.errors.redaction import cell_without_secrets, may_hold_secrets
from raypipe.manifest.columns import Manifest
from raypipe.sample import Row

_HASHED_ROWS = 10_000  # part of the format: another value gives other hashes
# `manifest_key` comes to all the rows as soon as one of them has a key that is not safe.
_NAMES_OF_THE_ROW = ("key", "manifest_key", "path")


def hash_of_keys(keys: Iterable[str]) -> str:
    """Hash which rows a job has, and in what order."""
    return hashlib.sha256("\n".join(keys).encode()).hexdigest()


def digest_of_columns(row: Row, file_columns: Iterable[str] = ()) -> str:
    """Hash what a row says of its files. Where they are and the order of columns play no part."""
    skipped = {*_NAMES_OF_THE_ROW, *file_columns}
    path = row["path"]
    cells = [
        (str(name), _comparable(cell_without_secrets(cell, fetched=path)))
        for name, cell in row.items()
        # A CSV file that gains a column has empty cells in its earlier rows.
        if name not in skipped and not (isinstance(cell, str) and not cell)
    ]
    cells.sort(key=lambda pair: pair[0])
    return hashlib.sha256(_encode(cells).encode()).hexdigest()[:16]


def _comparable(cell: Any) -> Any:
    """One fraction or one empty cell in another row turns a whole column of numbers into floats."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _as_json(cell: Any) -> Any:
    """The text of a large array leaves most of it out."""
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


_encode = json.JSONEncoder(default=_as_json).encode


def hash_in_0_2(manifest: Manifest) -> str:
    """Return the hash that format versions 1 to 3 have: that of every cell, without secrets."""
    return _hash(manifest.columns, keep_secrets=False)


def hash_in_0_1(manifest: Manifest) -> str:
    """Return the hash that raypipe 0.1.0 gave, of the rows as it read them."""
    return _hash(manifest.columns | manifest.as_released, keep_secrets=True)


def _hash(columns: dict[str, list[Any]], keep_secrets: bool) -> str:
    digest = hashlib.sha256()
    for name, column in sorted(columns.items()):
        for start in range(0, len(column), _HASHED_ROWS):
            cells = column[start : start + _HASHED_ROWS]
            text = json.dumps([name, cells], default=str)
            if not keep_secrets and may_hold_secrets(text):
                text = json.dumps([name, cell_without_secrets(cells)], default=str)
            digest.update(text.encode())
    return digest.hexdigest()
