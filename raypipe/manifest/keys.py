"""Keys that are unique, stable, and safe as file names in a tar."""

import hashlib
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

_MAX_KEY_BYTES = 160


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def safe_key(text: str) -> str:
    """Letters, digits, "_" and "-", with no dash in front. WebDataset ends a key at a dot."""
    key = re.sub(r"[^\w-]", "_", text)
    if key[:1] in ("", "-"):
        key = f"_{key}"
    if len(key.encode()) > _MAX_KEY_BYTES:
        tail = key.encode()[9 - _MAX_KEY_BYTES :].decode(errors="ignore")
        key = f"{_digest(text)}_{tail}"
    return key


def default_key(name: str, start: Any = None, end: Any = None) -> str:
    """From a file's relative path, without its extension, and the row's span."""
    stem = posixpath.splitext(name.split("://")[-1])[0].lstrip("/")
    if start is not None or end is not None:
        edges = ("" if edge is None else f"{float(edge):.10g}" for edge in (start or 0, end))
        stem += "_" + "-".join(edges)
    return safe_key(stem)


def make_unique(keys: Sequence[str], identities: Sequence[str]) -> list[str]:
    """Different things with one key each gain a hash of what they are, whatever their order.

    Only true repeats are numbered.
    """
    sharing = defaultdict(set)
    for key, identity in zip(keys, identities, strict=True):
        sharing[key].add(identity)
    distinct = [
        f"{key}-{_digest(identity)}" if len(sharing[key]) > 1 else key
        for key, identity in zip(keys, identities, strict=True)
    ]
    taken, unique = set(distinct), []
    seen: Counter[str] = Counter()
    for key in distinct:
        seen[key] += 1
        if seen[key] > 1:
            while f"{key}-{seen[key]}" in taken:
                seen[key] += 1
            key = f"{key}-{seen[key]}"
            taken.add(key)
        unique.append(key)
    return unique
