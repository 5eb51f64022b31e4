"""The hash by which a job knows its manifest again."""

import hashlib
import json
from typing import Any

from raypipe.errors.redaction import cell_without_secrets, may_hold_secrets
from raypipe.manifest.columns import Manifest

_HASHED_ROWS = 10_000  # part of the format: another value gives other hashes


def hash_of(manifest: Manifest) -> str:
    """Hash the rows without their secrets, so that renewed links make no other job."""
    return _hash(manifest.columns, keep_secrets=False)


def released_hash_of(manifest: Manifest) -> str:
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
