"""Tells a node that cannot see the job's files from videos that are really missing."""

import os
import socket
import time
from typing import NamedTuple

from raypipe.errors import DecodeError, JobError, StorageError, printable
from raypipe.storage import locations, remote
from raypipe.storage.lookup import files_of
from raypipe.storage.places import InMemory

_REMEDY = "keep it on a file system that all nodes share, or in s3:// or gs://"
_SHARED_DISK_LAG_SECONDS = 65  # NFS may cache a folder's listing for a minute.
_PROBED_ROWS = 32
_MIN_ROWS_FOR_ROOT_CHECK = 4


class LocalVideos(NamedTuple):
    """What the driver has found of a job's videos, by which a node can tell that it is at fault."""

    folder: str
    """Holds all those on the driver's disk. If it vanishes, a mount has failed."""
    example: str
    """One that the driver has seen there."""

    def check_node(self) -> None:
        """Raise `JobError` if this node does not see them. Call it before the first clip."""
        if not os.path.exists(self.example):
            raise JobError(f"node {socket.gethostname()} does not see {self.example}; {_REMEDY}")

    def check_outcome(self, outcome: object) -> None:
        """Raise `JobError` if a clip has failed through the mount's fault."""
        if not isinstance(outcome, DecodeError):
            return
        is_local = not locations.scheme_of(outcome.path)
        if is_local and outcome.kind == "missing" and _is_empty(self.folder):
            raise JobError(f"{socket.gethostname()} cannot see the videos in {self.folder}")


def find_videos(
    paths: list[str], max_failed: float, root_setting: str = "--root"
) -> LocalVideos | None:
    """Look for some of the videos, and raise `JobError` if none is where the manifest says.

    Returns:
        Where the local ones are, or None if the one that was found is not local.
    """
    files = files_of(paths)
    step = max(1, len(files) // (2 * _PROBED_ROWS))
    probed = files[:_PROBED_ROWS] + files[_PROBED_ROWS::step]
    found = remote.first_existing(list(dict.fromkeys(probed)))
    if found and found.startswith("/"):
        local = [file for file in files if file.startswith("/")]
        # What the first and the last path in sorted order share, all of them share.
        ends = [os.path.dirname(min(local)), os.path.dirname(max(local))]
        return LocalVideos(os.path.commonpath(ends), found)
    if found or max_failed == 1 or len(paths) < _MIN_ROWS_FOR_ROOT_CHECK:
        return None
    if any(isinstance(getattr(path, "place", None), InMemory) for path in paths):
        return None
    remedy = f"set {root_setting} to the folder or the archives that the manifest's paths start at"
    remedy += ". If nearly all of them really are missing, set max_failed to 1"
    try:
        remote.exists(files[0] if files else "")
    except StorageError as error:  # S3 answers alike for a wrong name and for wrong credentials.
        cause = f"the first videos are all missing or forbidden, such as {error}"
        raise JobError(f"{cause}; check the credentials, or {remedy}") from None
    raise JobError(f"the first videos are all missing, such as {printable(paths[0])}; {remedy}")


def wait_for_marker(marker: str, folder: str) -> None:
    """Raise `JobError` unless this node sees the marker file that the driver made in `folder`."""
    deadline = time.monotonic() + _SHARED_DISK_LAG_SECONDS
    while not os.path.exists(marker):
        if time.monotonic() > deadline or not os.path.isdir(folder):
            cause = f"node {socket.gethostname()} does not see the driver's {folder}"
            raise JobError(f"{cause}; {_REMEDY}")
        time.sleep(1)


def _is_empty(folder: str) -> bool:
    """An unmounted mount point is an empty folder."""
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except FileNotFoundError:
        return True
    except PermissionError:
        return False
