"""Keys that are unique, stable, and safe as file names in a tar."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

_MAX_KEY_BYTES = 160
_UNSAFE = re.compile(r"[^\w-]")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def safe_key(text: str) -> str:
    """Letters, digits, "_" and "-", with no dash in front. WebDataset ends a key at a dot."""
    key = _UNSAFE.sub("_", text)
    if key[:1] in ("", "-"):
        key = f"_{key}"
    if len(key.encode()) > _MAX_KEY_BYTES:
        tail = key.encode()[9 - _MAX_KEY_BYTES :].decode(errors="ignore")
        key = f"{_digest(text)}_{tail}"
    return key


def default_key(name: str, start: Any = None, end: Any = None) -> str:
    """From a file's relative path, without its extension, and the row's span."""
    name = name.rpartition("://")[2].lstrip("/")
    stem, _, extension = name.rpartition(".")
    if not stem or "/" in extension:
        stem = name
    if start is not None or end is not None:
        edges = ("" if edge is None else f"{float(edge):.10g}" for edge in (start or 0, end))
        stem += "_" + "-".join(edges)
    return safe_key(stem)


def make_unique(keys: list[str], identity_of: Callable[[int], str]) -> None:
    """Different things with one key each gain a hash of what they are, whatever their order.

    Only true repeats are numbered. Changes `keys` in place.
    """
    counts = Counter(keys)
    clashing = [at for at, key in enumerate(keys) if counts[key] > 1]
    first_identities: dict[str, str] = {}
    ambiguous = {
        keys[at]
        for at in clashing
        if first_identities.setdefault(keys[at], identity := identity_of(at)) != identity
    }
    taken = {key for key, count in counts.items() if count == 1} if clashing else set()
    repeats: Counter[str] = Counter()
    for at in clashing:
        key = stem = f"{keys[at]}-{_digest(identity_of(at))}" if keys[at] in ambiguous else keys[at]
        while key in taken:
            repeats[stem] += 1
            key = f"{stem}-{repeats[stem] + 1}"
        taken.add(key)
        keys[at] = key
