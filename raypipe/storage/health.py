"""Tells one video that always fails from a store that is down.

The answer alone cannot: a 500 or a 403 looks the same in both cases. So once a video's retries are
used up, its store gets a health check: it is asked for a byte of some other videos. If it serves
one and still fails this video, the row has failed. Otherwise the storage has.
"""

import random
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from raypipe import heartbeat
from raypipe.errors import DecodeError, StorageError
from raypipe.storage import hub, locations, remote, web
from raypipe.storage.lookup import file_of, files_of
from raypipe.storage.retry import RequestError, attempt_again, repeat

_Result = TypeVar("_Result")

_FILES_PER_CHECK = 16
_SAMPLED_ROWS = 2000
_MIN_SHARE_OF_ROWS = 0.01
_REMEMBERED_STORES = 1000
_REMEMBERED_REQUESTS = 256
_STORE = re.compile(r"([^/]*//)(?:[^/?#]*@)?([^/?#]*)")


class StoreHealth:
    """Knows which files to ask each store for, to see whether it is up.

    A loader, a dataset and a job each have their own. It is safe on several threads, and a pickled
    copy keeps `check_files`.

    Args:
        check_files: By store, the files for its health check. A store is a URL's scheme and host.
    """

    def __init__(self, check_files: Mapping[str, Sequence[str]] | None = None) -> None:
        self.check_files = dict(check_files or {})
        self._lock = threading.Lock()
        self._expected: deque[str] = deque(maxlen=_REMEMBERED_REQUESTS)
        """The latest videos that were announced with `expect`."""
        self._served: dict[str, list[str]] = {}
        """The latest two videos that each store has given."""

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreHealth, (self.check_files,)

    @classmethod
    def of(cls, paths: Iterable[str]) -> Self:
        """Pick the files for the health checks from all through a manifest's paths.

        A list of links may name thousands of hosts, some of which are gone for good. So a store
        that holds a single video, or under 1% of them, counts as up if the manifest's others are.
        """
        files = files_of(paths)
        rows_by_store = Counter(store_of(file) for file in files if "://" in file)
        if not rows_by_store:
            return cls()
        # The draw is random, as a fixed step could fall in with a period of the rows.
        drawn = random.Random(0).sample(files, min(len(files), _SAMPLED_ROWS))
        sample = list(dict.fromkeys(drawn))
        check_files = dict.fromkeys(rows_by_store, sample[:_FILES_PER_CHECK])
        sample_by_store = defaultdict(list)
        for file in sample:
            sample_by_store[store_of(file)].append(file)
        for store, own in sample_by_store.items():
            if len(own) > 1 and rows_by_store[store] >= _MIN_SHARE_OF_ROWS * len(files):
                check_files[store] = own[:_FILES_PER_CHECK]
        return cls(check_files)

    def expect(self, paths: Iterable[str]) -> None:
        """Note videos that are about to be loaded. They serve the check if there is no manifest."""
        urls = [file_of(path) for path in paths if "://" in path]
        with self._lock:
            self._expected.extend(urls)

    def request_video(self, url: str, request: Callable[[], _Result]) -> _Result:
        """Do as `with_retries` does, but raise `DecodeError` if this one video is at fault."""
        try:
            result = repeat(request)
        except RequestError as error:
            failure = error
        else:
            self._remember(url)
            return result
        # Both errors are raised outside any `except`, as the request's own may quote a signed link.
        if failure.is_outage or not self._serves_others(url):
            raise StorageError(f"{url}: {failure}")
        try:  # An outage may have ended just before the health check.
            return attempt_again(request, failure)
        except RequestError as error:
            latest = error
        if latest.is_outage:
            raise StorageError(f"{url}: {latest}")
        hint = "it is absent or forbidden" if failure.is_denial else "it fails"
        raise DecodeError("unreadable", url, f"{hint}, while other files are served: {failure}")

    def _remember(self, url: str) -> None:
        store = store_of(url)
        with self._lock:
            # Putting the store back at the end keeps the one that was used longest ago first.
            earlier = self._served.pop(store, [])
            self._served[store] = list(dict.fromkeys([url, *earlier]))[:2]
            if len(self._served) > _REMEMBERED_STORES:
                del self._served[next(iter(self._served))]

    def _serves_others(self, url: str) -> bool:
        store = store_of(url)
        # A recent video nearly always settles it with one request.
        if _any_is_served(self._served.get(store, ()), url):
            return True
        files = self.check_files.get(store) or self._expected_from(store)
        return _any_is_served(files, url)

    def _expected_from(self, store: str) -> list[str]:
        with self._lock:
            urls = list(dict.fromkeys(self._expected))
        own = [url for url in urls if store_of(url) == store]
        return own[-_FILES_PER_CHECK:]


def store_of(url: str) -> str:
    """Return a URL's scheme with its host or bucket."""
    found = _STORE.match(url)
    if not found:
        return url
    return (found[1] + found[2]).lower()


def _any_is_served(files: Iterable[str], failing_url: str) -> bool:
    others = [file for file in files if file != failing_url]
    with ThreadPoolExecutor(_FILES_PER_CHECK) as threads:
        return any(threads.map(_is_served, others))


def _is_served(location: str) -> bool:
    """Ask for contents, as a store that refuses them may still tell a file's size."""
    heartbeat.beat()
    if locations.local_path(location) is not None:
        return remote.exists(location)
    try:
        if locations.is_web(location) and not hub.serves(location):
            web.get(location, 0, 1).close()
            return True
        size_bytes, _, read = remote.open_ranges(location)
        return size_bytes > 0 and bool(read(0, 1))
    except (OSError, ValueError):
        return False
