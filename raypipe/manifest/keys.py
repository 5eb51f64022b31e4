"""Keys that are unique, stable, and safe as file names in a tar."""

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from raypipe.errors.redaction import cell_without_secrets, split_link, without_known_secrets

_MAX_KEY_BYTES = 160
_WATCHED_KEYS = 10_000
_UNSAFE = re.compile(r"[^\w-]")
_SAFE_ASCII = {code: "_" for code in range(128) if _UNSAFE.match(chr(code)) and chr(code) != "\n"}


class LinkRule(NamedTuple):
    """How much of a link may go into a key."""

    split: Callable[[str], tuple[str, str]]
    """Gives the part of a path that may be shown, and a hash that stands for the rest, or ""."""
    own_key: Callable[[Any, str], Any]
    """Takes a key that the user has given, and the row's path."""


HASHED_LINKS = LinkRule(split_link, cell_without_secrets)
LINKS_OF_0_2 = LinkRule(
    lambda path: (without_known_secrets(path), ""), lambda key, _: cell_without_secrets(key)
)
"""The outputs and the saved states of that release know their rows by such keys."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def safe_key(given: object) -> str:
    """Keep to letters, digits, "_" and a "-" that is not first. WebDataset ends a key at a dot."""
    text = str(given)
    key = _UNSAFE.sub("_", text)
    if key[:1] in ("", "-"):
        key = f"_{key}"
    if len(key.encode()) > _MAX_KEY_BYTES:
        tail = key.encode()[9 - _MAX_KEY_BYTES :].decode(errors="ignore")
        key = f"{_digest(text)}_{tail}"
    return key


def safe_keys(texts: list[str]) -> list[str]:
    """Do as `safe_key` does for each. Most texts only need their characters replaced."""
    joined = "\n".join(texts)
    if not joined.isascii() or joined.count("\n") != len(texts) - 1:
        return list(map(safe_key, texts))
    keys = joined.translate(_SAFE_ASCII).split("\n")
    return [
        key if 0 < len(key) <= _MAX_KEY_BYTES and key[0] != "-" else safe_key(text)
        for key, text in zip(keys, texts, strict=True)
    ]


def member_stem(key: str, is_checked: bool) -> str:
    """Return what the names of a sample's members in a tar begin with.

    Hugging Face's `datasets` passes over members that begin with "__". So the first "_" becomes
    a "+", which no key has, and which `safe_key` turns back. An output from before the checked
    format goes on as it began.
    """
    if is_checked and key.startswith("__"):
        return f"+{key[1:]}"
    return key


def default_key(name: str, start: Any = None, end: Any = None, link_hash: str = "") -> str:
    """Make a key of a file's relative path without its extension, its span and its link's hash."""
    return safe_key(key_text(name, start, end, link_hash))


def key_text(name: str, start: Any, end: Any, link_hash: str) -> str:
    """Return a default key before it is made safe."""
    name = name.rpartition("://")[2].lstrip("/")
    text, _, extension = name.rpartition(".")
    if not text or "/" in extension:
        text = name
    if start is not None or end is not None:
        text += _span_text(float(start or 0), end if end is None else float(end))
    return f"{text}_{link_hash}" if link_hash else text


@functools.lru_cache(_WATCHED_KEYS)
def _span_text(start: float, end: float | None) -> str:
    return f"_{start:.10g}-" if end is None else f"_{start:.10g}-{end:.10g}"


def tell_apart(keys: list[str], identity_of: Callable[[int], str]) -> list[str]:
    """Return the keys, with a hash of its identity added to each that different things share.

    The result does not depend on the order. True repeats keep their one key.
    """
    counts = Counter(keys)
    identities = {at: identity_of(at) for at, key in enumerate(keys) if counts[key] > 1}
    firsts: dict[str, str] = {}
    shared = {keys[at] for at, own in identities.items() if firsts.setdefault(keys[at], own) != own}
    return [
        f"{key}-{_digest(identities[at])}" if key in shared else key for at, key in enumerate(keys)
    ]


def make_unique(keys: list[str], identity_of: Callable[[int], str]) -> None:
    """Tell different things apart, and number the true repeats. This changes `keys` in place."""
    if len(set(keys)) == len(keys):
        return
    counts = Counter(keys)
    clashing = [at for at, key in enumerate(keys) if counts[key] > 1]
    stems = tell_apart([keys[at] for at in clashing], lambda at: identity_of(clashing[at]))
    taken = {key for key, count in counts.items() if count == 1} if clashing else set()
    repeats: Counter[str] = Counter()
    for at, stem in zip(clashing, stems, strict=True):
        key = stem
        while key in taken:
            repeats[stem] += 1
            key = f"{stem}-{repeats[stem] + 1}"
        taken.add(key)
        keys[at] = key


class KeyWatch:
    """Notices two files under one default key, among rows that come one at a time."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}

    def other_path(self, key: str, path: str) -> str | None:
        """Return another recent path that had this key, if there is one."""
        if len(self._paths) >= _WATCHED_KEYS:
            self._paths = {}
        first = self._paths.setdefault(key, path)
        return None if first == path else first
