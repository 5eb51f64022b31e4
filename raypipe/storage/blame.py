"""Tells one video that always fails from a store that is down.

The answer alone cannot: a 500 or a 403 looks the same in both cases. So once a video's retries are
used up, its store is asked for a byte of other videos, the witnesses. If it serves one and still
fails this video, the row is blamed, and otherwise the machine.
"""

import random
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from raypipe import heartbeat
from raypipe.errors import DecodeError, StorageError
from raypipe.storage import locations, remote, web
from raypipe.storage.retry import RequestError, attempt_again, repeat

_Result = TypeVar("_Result")
Witnesses = Mapping[str, Sequence[str]]
"""Some of a manifest's videos, by the store that they vouch for."""

_WITNESSES = 16
_SAMPLED_ROWS = 2000
_MIN_SHARE_OF_ROWS = 0.01
_REMEMBERED_STORES = 1000
_REMEMBERED_REQUESTS = 256
_STORE = re.compile(r"([^/]*//)(?:[^/?#]*@)?([^/?#]*)")

_lock = threading.Lock()
_listed: dict[str, Sequence[str]] = {}
"""The witnesses from the manifests that this process knows."""
_expected: deque[str] = deque(maxlen=_REMEMBERED_REQUESTS)
"""The latest videos that this process has been asked to load."""
_served: dict[str, list[str]] = {}
"""The latest two videos that each store has given this process."""


def _store_of(url: str) -> str:
    """Return a URL's scheme with its host or bucket."""
    found = _STORE.match(url)
    return (found[1] + found[2]).lower() if found else url


def choose_witnesses(files: Sequence[str]) -> Witnesses:
    """Pick witnesses from all through a manifest's files.

    A list of links may name thousands of hosts, some of which are gone for good. So a store that
    holds a single video, or under 1% of them, has the whole manifest's videos as witnesses.
    """
    rows = Counter(_store_of(file) for file in files if "://" in file)
    if not rows:
        return {}
    # The draw is random, as a fixed step could fall in with a period of the rows.
    sample = list(dict.fromkeys(random.Random(0).sample(files, min(len(files), _SAMPLED_ROWS))))
    witnesses = dict.fromkeys(rows, sample[:_WITNESSES])
    by_store = defaultdict(list)
    for file in sample:
        by_store[_store_of(file)].append(file)
    for store, own in by_store.items():
        if len(own) > 1 and rows[store] >= _MIN_SHARE_OF_ROWS * len(files):
            witnesses[store] = own[:_WITNESSES]
    return witnesses


def add_witnesses(witnesses: Witnesses) -> Witnesses:
    """Let this process judge even its very first video, and return all that these stores have.

    A store with few witnesses keeps its earlier ones, so that a few appended rows are also judged
    by the rest of their manifest.
    """
    for store, files in witnesses.items():
        if len(files) < _WITNESSES:
            _listed[store] = list(dict.fromkeys([*files, *_listed.get(store, ())]))[:_WITNESSES]
        else:
            _listed[store] = files
    return {store: _listed[store] for store in witnesses}


def expect(urls: Iterable[str]) -> None:
    """Note videos that are about to be loaded. They are the witnesses if there is no manifest."""
    with _lock:
        _expected.extend(urls)


def request_video(url: str, request: Callable[[], _Result]) -> _Result:
    """Do as `with_retries` does, but raise `DecodeError` if this one video is at fault."""
    try:
        result = repeat(request)
    except RequestError as error:
        failure = error
    else:
        _remember(url)
        return result
    # Both errors are raised outside any `except`, as the request's own may quote a signed link.
    if not _others_are_served(url):
        raise StorageError(f"{url}: {failure}")
    with suppress(RequestError):  # An outage may have ended just before the witness was asked.
        return attempt_again(request, failure)
    hint = "it is absent or forbidden" if failure.is_denial else "it fails"
    raise DecodeError("unreadable", url, f"{hint}, while other files are served: {failure}")


def _remember(url: str) -> None:
    with _lock:
        earlier = _served.pop(store := _store_of(url), [])
        _served[store] = list(dict.fromkeys([url, *earlier]))[:2]
        if len(_served) > _REMEMBERED_STORES:
            del _served[next(iter(_served))]


def _others_are_served(url: str) -> bool:
    store = _store_of(url)
    # A recent video nearly always settles it with one request.
    if _any_is_served(_served.get(store, ()), url):
        return True
    return _any_is_served(_listed.get(store) or _expected_from(store), url)


def _expected_from(store: str) -> list[str]:
    with _lock:
        return [url for url in dict.fromkeys(_expected) if _store_of(url) == store][-_WITNESSES:]


def _any_is_served(witnesses: Iterable[str], suspect: str) -> bool:
    others = [each for each in witnesses if each != suspect]
    with ThreadPoolExecutor(_WITNESSES) as threads:
        return any(threads.map(_is_served, others))


def _is_served(location: str) -> bool:
    """Ask for contents, as a store that refuses them may still tell a file's size."""
    heartbeat.beat()
    if locations.local_path(location) is not None:
        return remote.exists(location)
    try:
        if locations.is_web(location):
            web.get(location, 0, 1).close()
            return True
        size_bytes, _, read = remote.open_ranges(location)
        return size_bytes > 0 and bool(read(0, 1))
    except (OSError, ValueError):
        return False
