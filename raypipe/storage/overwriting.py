"""Keeps a command from writing over anything that it reads."""

import os
import posixpath
from collections.abc import Hashable, Iterable

from raypipe.errors import ConfigError
from raypipe.storage import locations


def check_not_read(to_write: Iterable[str], read: Iterable[str], remedy: str) -> None:
    """Raise `ConfigError` if a file is in both, under any spelling or behind any link.

    Args:
        to_write: The files that the command may replace or remove.
        read: The files that it reads. This is not iterated unless some of the others exist.
        remedy: What the message tells the user to do.
    """
    targets = {_identity(location): location for location in to_write}
    targets.pop(None, None)
    if not targets:
        return
    for location in read:
        target = targets.get(_identity(location))
        if target is not None:
            what = "it" if target == location else f"it, as {location}"
            raise ConfigError(f"cannot write over {target}: this command reads {what}; {remedy}")


def _identity(location: str) -> Hashable:
    """Return what all spellings of a file have in common, or None if no such local file exists."""
    path = locations.local_path(location)
    if path is None:
        scheme, _, rest = locations.split_options(location)[0].partition("://")
        authority, _, key = rest.partition("/")
        scheme = scheme.lower().removeprefix("fsspec+").replace("gcs", "gs")
        return scheme, authority.rpartition("@")[2], posixpath.normpath(f"/{key}").lstrip("/")
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino
