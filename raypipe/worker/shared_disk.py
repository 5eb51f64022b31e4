"""Tells a node that cannot see the videos from videos that are missing."""

import os
import socket
from typing import NamedTuple

from raypipe.errors import DecodeError, JobError
from raypipe.storage import locations

SHARING_REMEDY = "keep it on a file system that all nodes share, or in s3:// or gs://"


class LocalVideos(NamedTuple):
    folder: str
    """Holds them all. If it vanishes, a mount has failed."""
    example: str
    """One that the driver has seen."""

    def check_node(self) -> None:
        """For a node to call before its first clip."""
        if not os.path.exists(self.example):
            cause = f"node {socket.gethostname()} does not see {self.example}"
            raise JobError(f"{cause}; {SHARING_REMEDY}")

    def check_failure(self, error: DecodeError) -> None:
        """Raises if it is the mount's fault, and not the clip's."""
        is_local = not locations.scheme_of(error.path)
        if is_local and error.kind == "missing" and _is_empty(self.folder):
            raise JobError(f"{socket.gethostname()} cannot see the videos in {self.folder}")


def _is_empty(folder: str) -> bool:
    """An unmounted mount point is an empty folder."""
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except FileNotFoundError:
        return True
    except PermissionError:
        return False
