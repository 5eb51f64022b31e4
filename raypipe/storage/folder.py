"""A folder whose files appear whole or not at all, on a disk or in an object store."""

import mmap
import os
import re
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from raypipe.errors import ConfigError, naming_full_disk
from raypipe.errors.redaction import public_path
from raypipe.storage import buckets, hub, locations, remote
from raypipe.storage.random_access import RandomAccessFile
from raypipe.storage.retry import with_retries

SCRATCH = "_scratch"
_DRAFT_NAME = re.compile(r"[0-9a-f]{32}|raypipe-.*")
Draft = IO[bytes]


class FileFacts(NamedTuple):
    size_bytes: int
    modified_ns: int


class Folder(ABC):
    """A folder on a disk or in an object store. Names are relative, with "/" between parts."""

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return public_path(locations.split_options(self.location)[0])

    @abstractmethod
    def list(self, subfolder: str = "", recursive: bool = False) -> dict[str, FileFacts]:
        """Return the files by their names within `subfolder`, which need not exist."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """Open a file for reading, or raise `FileNotFoundError`."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if there is one."""

    @abstractmethod
    def draft(self) -> Draft:
        """Open a local file to fill and then to `publish`. `drafting` also cleans up after it."""

    @abstractmethod
    def publish(self, draft: Draft, name: str) -> None:
        """Make a draft appear under `name`, in one step, replacing what was there."""

    def clear_drafts(self) -> None:  # noqa: B027
        """Remove what killed writers left behind."""

    def scratch_folder(self) -> str | None:
        """Return a folder from which `clear_drafts` removes `raypipe-*`, if there is one."""
        return None

    def create_marker(self) -> str | None:
        """Create a file by which other machines can tell that they share this folder.

        Returns its path, or None where every machine sees the same folder. `clear_drafts` removes
        the file.
        """
        return None

    def open_ranges(self, name: str) -> RandomAccessFile:
        """Open a file of which only some parts are needed, so that nothing is read ahead."""
        return RandomAccessFile(locations.join(self.location, name))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        with self.drafting() as draft:
            draft.write(data)
            self.publish(draft, name)

    @contextmanager
    def drafting(self) -> Iterator[Draft]:
        with naming_full_disk(self._drafts_folder()):
            draft = self.draft()
            try:
                yield draft
            finally:
                with suppress(OSError):  # on a full disk, closing fails as the write did
                    draft.close()
                if isinstance(draft.name, str):
                    Path(draft.name).unlink(missing_ok=True)

    def _drafts_folder(self) -> str:
        return self.location if self.scratch_folder() else tempfile.gettempdir()


class LocalFolder(Folder):
    def list(self, subfolder: str = "", recursive: bool = False) -> dict[str, FileFacts]:
        top = Path(self.location, subfolder)
        found = {}
        for path in filter(Path.is_file, top.rglob("*") if recursive else top.glob("*")):
            with suppress(FileNotFoundError):  # A running job may have replaced or removed it.
                name, facts = path.relative_to(top).as_posix(), path.stat()
                found[name] = FileFacts(facts.st_size, facts.st_mtime_ns)
        return found

    def open(self, name: str) -> IO[bytes]:
        return Path(self.location, name).open("rb")

    def remove(self, name: str) -> None:
        Path(self.location, name).unlink(missing_ok=True)

    def draft(self) -> Draft:
        scratch = Path(self.location, SCRATCH)  # on the same file system, so that renaming works
        scratch.mkdir(exist_ok=True)
        return open(os.path.join(scratch, uuid.uuid4().hex), "w+b")

    def publish(self, draft: Draft, name: str) -> None:
        draft.flush()
        os.fsync(draft.fileno())  # or a power cut could leave the new name on empty contents
        target = Path(self.location, name)
        target.parent.mkdir(exist_ok=True)
        os.replace(draft.name, target)

    def scratch_folder(self) -> str | None:
        return os.path.join(self.location, SCRATCH)

    def create_marker(self) -> str | None:
        with self.draft() as marker:
            return marker.name

    def clear_drafts(self) -> None:
        scratch = Path(self.location, SCRATCH)
        with suppress(OSError):  # It is absent, or the user has a folder of that name.
            for path in scratch.iterdir():
                if _DRAFT_NAME.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            scratch.rmdir()


class ObjectFolder(Folder):
    def list(self, subfolder: str = "", recursive: bool = False) -> dict[str, FileFacts]:
        import pyarrow.fs

        url = locations.join(self.location, subfolder or ".")
        filesystem, top = _connect(url)
        selector = pyarrow.fs.FileSelector(top, allow_not_found=True, recursive=recursive)

        def look() -> Any:
            found = filesystem.get_file_info(selector)
            if not found and hasattr(filesystem, "handler"):
                # fsspec's `isdir` takes any failure for an absent folder, which this call does not.
                filesystem.get_file_info(top)
                found = filesystem.get_file_info(selector)
            return found

        return {
            each.path[len(top) + 1 :]: FileFacts(each.size, each.mtime_ns or 0)
            for each in with_retries(url, look)
            if each.is_file
        }

    def open(self, name: str) -> IO[bytes]:
        return remote.open_remote(locations.join(self.location, name))

    def remove(self, name: str) -> None:
        url = locations.join(self.location, name)
        filesystem, path = _connect(url)
        with suppress(FileNotFoundError):
            with_retries(url, lambda: filesystem.delete_file(path))

    def draft(self) -> Draft:
        return tempfile.TemporaryFile()  # nameless, so that a killed writer leaves nothing

    def publish(self, draft: Draft, name: str) -> None:
        import pyarrow

        draft.flush()
        size_bytes = os.fstat(draft.fileno()).st_size
        data = mmap.mmap(draft.fileno(), 0, access=mmap.ACCESS_READ) if size_bytes else b""
        url = locations.join(self.location, name)
        filesystem, path = _connect(url)

        def upload() -> None:
            # Closing a stream publishes whatever it holds, so all goes in with a single write.
            try:
                with filesystem.open_output_stream(path, compression=None) as stream:
                    stream.write(pyarrow.py_buffer(data))
            except FileNotFoundError as error:  # Cloud Storage has lost the upload, so begin anew.
                raise OSError(str(error)) from None
            if (stored := filesystem.get_file_info(path).size) != size_bytes:
                raise OSError(f"{stored} of {size_bytes} bytes were stored")

        with_retries(url, upload)


def _connect(url: str) -> tuple[Any, str]:
    return with_retries(url, lambda: buckets.object_filesystem(url))


def list_remote(url: str, recursive: bool) -> list[str]:
    """List the files under a URL of any store that has folders."""
    if hub.serves(url):
        return with_retries(url, lambda: hub.list_files(url, recursive))
    return list(ObjectFolder(url).list(recursive=recursive))


def open_folder(location: str | os.PathLike[str]) -> Folder:
    location = locations.absolute(os.fspath(location))
    scheme = locations.scheme_of(location)
    if scheme and scheme not in locations.OBJECT_SCHEMES:
        raise ConfigError(f"{location}: a folder must be local, or begin with s3:// or gs://")
    return ObjectFolder(location) if scheme else LocalFolder(location)
