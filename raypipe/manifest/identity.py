"""The hash by which a job knows its manifest again."""

import hashlib
import json
from typing import Any

from raypipe.errors import warn
from raypipe.errors.redaction import cell_without_secrets, may_hold_secrets, without_secrets
from raypipe.manifest.columns import Manifest

_HASHED_ROWS = 10_000  # part of the format: another value gives other hashes


def hash_of(manifest: Manifest) -> str:
    """Hash the rows without their secrets, so that renewed links make no other job."""
    return _hash(manifest.columns, keep_secrets=False)


def released_hash_of(manifest: Manifest) -> str:
    """Return the hash that raypipe 0.1.0 gave, of the rows as it read them."""
    return _hash(manifest.columns | manifest.as_released, keep_secrets=True)


def warn_of_rows_named_by_secrets(manifest: Manifest) -> None:
    """Warn if only a secret tells two rows apart, as in `download?token=abc`.

    Such rows get the keys `download`, `download-2` and so on, whichever videos they name.
    """
    signed = {
        key: path
        for key, path in zip(manifest.columns["key"], manifest.columns["path"], strict=True)
        if may_hold_secrets(path)
    }
    for key, path in signed.items():
        other = signed.get(f"{key}-2", path)
        if other != path and without_secrets(other) == without_secrets(path):
            warn(
                f"the rows {key} and {key}-2 differ only in the secrets of their links to {path}, "
                "which are never stored. If they are different videos, give each row a `key`, or "
                "resuming and --append may take one for another"
            )
            return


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
