"""A video's stamp: a text that is known without reading it, and that changes when it does.

For a file this is its size and its time. The stamp is "" where a store tells too little.
"""

import os

from raypipe.errors import DecodeError
from raypipe.storage import locations, remote
from raypipe.storage.health import StoreHealth
from raypipe.storage.lookup import place_of


def local_stamp(facts: os.stat_result) -> str:
    return f"{facts.st_size} {facts.st_mtime_ns}"


def remote_stamp(size_bytes: int | None, version: str) -> str:
    return version and f"{size_bytes} {version}"


def stamp_of(path: str, store_health: StoreHealth) -> str | None:
    """Return the stamp that opening the video would give, or None if it is gone or forbidden."""
    try:
        if place := place_of(path):
            return place.stamp
        if (local := locations.local_path(path)) is not None:
            return local_stamp(os.stat(local))
        return remote_stamp(*store_health.request_video(path, lambda: remote.look_at(path)))
    except (FileNotFoundError, NotADirectoryError, PermissionError, DecodeError):
        return None
