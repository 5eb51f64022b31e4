"""Tells which of many names a folder holds, with a listing in place of a request for each."""

import functools
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from raypipe.errors import StorageError
from raypipe.storage import locations, remote
from raypipe.storage.folder import list_remote
from raypipe.storage.retry import RequestError

_MAX_REMOTE_LISTINGS = 64
_PARALLEL_REQUESTS = 16
_PROBED_NAMES = 32
_PROBED_EXTENSIONS = ("mp4", "mkv", "webm")


def namesakes(name: str, file_names: Iterable[str], extensions: Sequence[str]) -> list[str]:
    """Return `name` with each of `extensions` that one of `file_names` has, best first."""
    stem = posixpath.splitext(name)[0]
    found = {posixpath.splitext(each)[1][1:] for each in file_names}
    wanted = [extension for extension in found if extension.lower() in extensions]
    wanted.sort(key=lambda extension: (extensions.index(extension.lower()), extension))
    return [f"{stem}.{extension}" for extension in wanted]


def is_denial(error: StorageError) -> bool:
    return RequestError(str(error)).is_denial


def _stem(file_name: str) -> str:
    return file_name.rpartition(".")[0] or file_name


class _Listed:
    """The files of one folder."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)

    @functools.cached_property
    def by_stem(self) -> dict[str, list[str]]:
        by_stem: dict[str, list[str]] = {}
        for name in self.names:
            by_stem.setdefault(_stem(name), []).append(name)
        return by_stem


_NO_FILES = _Listed(())


class FolderFiles:
    """The files under one folder. Each subfolder is listed when it is first asked about."""

    def __init__(self, base: str) -> None:
        self._base = base
        self._folders: dict[str, _Listed | None] = {}
        """The names in each subfolder, or None for one that may not be listed."""
        self._is_complete = False

    def find_each(self, names: list[str], extensions: Sequence[str]) -> list[str | None]:
        """Return each name if it is there, or else its namesake with one of these extensions."""
        if locations.is_web(self._base):
            return self._probe_each(names, extensions)
        parts = [name.rpartition("/") for name in names]
        self._list({folder for folder, _, _ in parts})
        found: list[str | None] = []
        for name, (folder, _, file) in zip(names, parts, strict=True):
            listed = self._folders.get(folder, _NO_FILES)
            if listed is None:
                found.append(name if self._exists(name) else None)
            elif file in listed.names:
                found.append(name)
            elif alike := listed.by_stem.get(_stem(file)):
                found.append(next(iter(namesakes(name, alike, extensions)), None))
            else:
                found.append(None)
        return found

    def _exists(self, name: str) -> bool:
        """Asking a bucket for each file would take minutes, so there it is taken on trust."""
        return bool(locations.scheme_of(self._base)) or os.path.exists(f"{self._base}/{name}")

    def _list(self, folders: set[str]) -> None:
        folders -= self._folders.keys()
        if self._is_complete:
            return
        if len(folders) > _MAX_REMOTE_LISTINGS and locations.scheme_of(self._base):
            self._list_everything(folders)
            return
        for folder in folders:
            names = self._names_in(folder, recursive=False)
            self._folders[folder] = None if names is None else _Listed(names)

    def _list_everything(self, folders: set[str]) -> None:
        names = self._names_in("", recursive=True)
        if names is None:
            self._folders |= dict.fromkeys(folders)
            return
        by_folder = defaultdict(list)
        for name in names:
            folder, _, file = name.rpartition("/")
            by_folder[folder].append(file)
        self._folders = {folder: _Listed(files) for folder, files in by_folder.items()}
        self._is_complete = True

    def _names_in(self, folder: str, recursive: bool) -> list[str] | None:
        location = locations.join(self._base, folder or ".")
        try:
            if locations.is_web(location):
                return None
            return (
                list_remote(location, recursive)
                if locations.scheme_of(location)
                else os.listdir(location)
            )
        except PermissionError:
            return None
        except StorageError as error:
            if is_denial(error):  # Reading the files needs no right to list them.
                return None
            raise
        except (OSError, ValueError):  # There is no such folder, or none can have such a name.
            return []

    def _probe_each(self, names: list[str], extensions: Sequence[str]) -> list[str | None]:
        """A web server lists nothing. All names are asked for only if some need another ending."""
        endings = [each for each in _PROBED_EXTENSIONS if each in extensions]

        def probe(name: str) -> str | None:
            stem = posixpath.splitext(name)[0]
            for candidate in dict.fromkeys([name, *(f"{stem}.{each}" for each in endings)]):
                try:
                    if remote.first_existing([locations.join(self._base, candidate)]):
                        return candidate
                except StorageError:  # Loading the row tells a bad file from a bad server.
                    return name
            return None

        some = names[:: max(1, len(names) // _PROBED_NAMES)]
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            answers = list(threads.map(probe, some))
            if len(some) == len(names):
                return answers
            if all(found in (name, None) for name, found in zip(some, answers, strict=True)):
                return list(names)
            return list(threads.map(probe, names))
