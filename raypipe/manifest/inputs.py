"""Opens what the user has given as a manifest, and tells what kind of thing it is."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raypipe import limits
from raypipe.errors import ConfigError
from raypipe.manifest.formats import SPREADSHEET
from raypipe.manifest.listing import (
    MANIFEST_EXTENSIONS,
    Listing,
    list_files,
    names_an_archive,
)
from raypipe.manifest.table import (
    ManifestProblem,
)
from raypipe.storage import locations, remote
from raypipe.storage.archives.indexer import Indexer
from raypipe.storage.archives.kinds import ZIP_MAGIC, kind_by_name
from raypipe.storage.lookup import split_inside
from raypipe.storage.output_names import JOB_FILE, PACK_INDEX_FOLDER
from raypipe.storage.random_access import RandomAccessFile

IN_PYTHON = "the table"
"""What messages call a manifest that is not a file."""


def is_manifest(location: str) -> bool:
    """Whether a location stands for a set of videos, and not for one."""
    location, extension = locations.absolute(location), locations.extension_of(location)
    if split_inside(location):
        return False
    with naming_problems(location):
        if extension in MANIFEST_EXTENSIONS or names_an_archive(location) or list_files(location):
            return True
    is_local_file = os.path.isfile(location) and os.access(location, os.R_OK)
    return is_local_file and is_dataset(location, Indexer())


@contextmanager
def naming_problems(name: str) -> Iterator[None]:
    """Raise what is wrong with a manifest as a `ConfigError` that names it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        name = error.filename if name == IN_PYTHON and error.filename else name
        raise ConfigError(f"{name}: no such file or folder") from None
    except PermissionError as error:
        raise ConfigError(f"{error.filename or name}: {os.strerror(errno.EACCES)}") from None
    except (ManifestProblem, remote.NoRangesError) as problem:
        raise ConfigError(f"{name}: {problem}") from None


def job_of_pack(listing: Listing) -> dict[str, Any] | None:
    """Return what a folder's `_job.json` holds, if the folder is a pack."""
    if JOB_FILE not in listing.names:
        return None
    with suppress(ValueError, KeyError, TypeError):  # It is then some other program's file.
        job: dict[str, Any] = json.loads(read_whole(locations.join(listing.base, JOB_FILE)))
        parts = [job, *job.get("appended", ())]
        sizes = [each for part in parts for each in (part["rows"], part["settings"]["shard_size"])]
        if job["settings"]["format"] == "pack" and min(job["format_version"], *sizes) > 0:
            return job
    if any(name.startswith(f"{PACK_INDEX_FOLDER}/") for name in listing.names):
        raise ManifestProblem(f"it is a pack, and its {JOB_FILE} is damaged")
    return None


def is_named_like_a_dataset(item: object) -> bool:
    """Whether an item of a Python list is the path of an archive or of a Parquet file."""
    if not isinstance(item, str | os.PathLike):
        return False
    path = os.fspath(item)
    is_named = names_an_archive(path) or locations.extension_of(path) == "parquet"
    return is_named and locations.INSIDE not in path


def is_dataset(location: str, indexer: Indexer) -> bool:
    """Whether a file is an archive or Parquet, and can be read by ranges."""
    try:
        with RandomAccessFile(location) as file:
            head = file.read_at(0, 64)
    except (FileNotFoundError, ValueError):  # It may be a pipe, or on a server with no ranges.
        if kind_by_name(location):
            raise
        return False
    # Excel and LibreOffice save their files as zips.
    is_named_a_table = locations.extension_of(location) in ("csv", "xlsx", "xlsm", "ods")
    if head.startswith(ZIP_MAGIC) and (is_named_a_table or b"[Content_Types].xml" in head):
        raise ManifestProblem(SPREADSHEET)
    return head.startswith(b"PAR1") or bool(indexer.find([location]))


def read_whole(location: str) -> bytes:
    path, limit_bytes = locations.local_path(location), limits.MAX_MANIFEST_BYTES
    try:
        with open(path, "rb") if path else remote.open_remote(location, limit_bytes) as file:
            # A pipe or a device has no size, and is read only up to the limit.
            is_too_large = file.seekable() and file.seek(0, os.SEEK_END) > limit_bytes
            if file.seekable():
                file.seek(0)
            if is_too_large or len(data := file.read(limit_bytes + 1)) > limit_bytes:
                raise ManifestProblem(f"it is over the limit of {limit_bytes:,} bytes; split it up")
            return data
    except ValueError as error:
        raise ManifestProblem(str(error)) from None
