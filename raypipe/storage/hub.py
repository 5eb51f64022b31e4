"""Single requests to the Hugging Face Hub. `remote` adds the retries.

huggingface_hub finds the token, resolves paths and lists folders. Its own files are not used, as
they read megabytes ahead, and each of their reads counts against the Hub's rate limit. Here the Hub
is asked once where a file is, and `web` reads from that link for as long as it lasts.
"""

import errno
import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

from raypipe import __version__
from raypipe.errors import ConfigError, StorageError
from raypipe.errors.redaction import is_hashed, public_path
from raypipe.storage import locations, web
from raypipe.storage.retry import RateLimitError, RequestError, has_changed

_SCHEMES = ("hf", "fsspec+hf")
_SIGN_IN = "set HF_TOKEN on every node, or run `hf auth login`"


def serves(url: str) -> bool:
    """Whether this is an `hf://` URL, or a link to a file on the Hub.

    Without huggingface_hub, such a link is read as that of any web server.
    """
    if locations.scheme_of(url) in _SCHEMES:
        return True
    is_file_link = url.startswith(f"{locations.hub_endpoint()}/") and "/resolve/" in url
    return is_file_link and not is_hashed(url) and _has_library()


@functools.cache
def _has_library() -> bool:
    return importlib.util.find_spec("huggingface_hub") is not None


class _Link(NamedTuple):
    url: str
    headers: dict[str, str]
    size_bytes: int
    version: str
    is_pinned: bool
    """Whether the link names the contents, and so can never give those of a later commit."""


class HubFile:
    """A file as it was when it was opened. `read` is safe on several threads.

    Attributes:
        version: The hash of its contents, or "" if a mirror gives none.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._link = _find_link(url)
        self.size_bytes = self._link.size_bytes
        self.version = self._link.version

    def read(self, start: int, count: int) -> bytes:
        try:
            data = self._read_from_link(start, count)
        except (FileNotFoundError, PermissionError):  # A link expires, usually after an hour.
            self._renew_link()
            data = self._read_from_new_link(start, count)
        if not self._link.is_pinned:
            self._renew_link()
        return data

    def _read_from_link(self, start: int, count: int) -> bytes:
        link = self._link
        with _hub_errors(self._url):
            return web.read_range(link.url, {}, start, count, link.headers)

    def _read_from_new_link(self, start: int, count: int) -> bytes:
        try:
            return self._read_from_link(start, count)
        except (FileNotFoundError, PermissionError) as error:
            cause = f"the Hub has the file, but its link gives {error.strerror}"
            raise RequestError(cause, is_outage=True) from None

    def _renew_link(self) -> None:
        link = _find_link(self._url)
        if (link.size_bytes, link.version) != (self.size_bytes, self.version):
            raise has_changed(self._url)
        self._link = link


def _find_link(url: str) -> _Link:
    filesystem = _filesystem()
    from huggingface_hub import get_hf_file_metadata
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers(
        token=filesystem.token, library_name="raypipe", library_version=__version__
    )
    with _hub_errors(url):
        file_url = url if locations.is_web(url) else _file_url(filesystem, url)
        # Left to itself, the library asks for a description in Xet's terms instead of a link.
        facts = get_hf_file_metadata(file_url, headers=headers | {"Accept": "*/*"})
    if facts.size is None:
        raise RequestError("the Hub did not tell its size")
    version = facts.etag or ""
    if not facts.location.startswith(f"{filesystem.endpoint}/"):
        # The link is signed, and its server must not see the token.
        return _Link(facts.location, {}, facts.size, version, is_pinned=True)
    is_pinned = facts.commit_hash is not None and facts.commit_hash in facts.location
    return _Link(facts.location, headers, facts.size, version, is_pinned)


def _file_url(filesystem: Any, url: str) -> str:
    from huggingface_hub import hf_hub_url

    found = filesystem.resolve_path(url.partition("://")[2])
    if hasattr(found, "bucket_id"):
        name = quote(found.path, safe="")
        return f"{filesystem.endpoint}/buckets/{found.bucket_id}/resolve/{name}"
    return hf_hub_url(
        found.repo_id,
        found.path_in_repo,
        repo_type=found.repo_type,
        revision=found.revision,
        endpoint=filesystem.endpoint,
    )


def list_files(url: str, recursive: bool) -> list[str]:
    """Return the names of the files in a folder. There are none if it is absent, or is a file."""
    filesystem = _filesystem()
    with _hub_errors(url):
        top = filesystem.resolve_path(url.partition("://")[2]).unresolve() + "/"
        paths = filesystem.find(top, maxdepth=None if recursive else 1)
    return [path.removeprefix(top) for path in paths if path.startswith(top)]


def _filesystem() -> Any:
    if not _has_library():
        raise ConfigError("hf:// needs a package that is missing: pip install 'raypipe[hf]'")
    return _connect(locations.hub_endpoint(), os.getpid())


@functools.cache
def _connect(endpoint: str, process_id: int) -> Any:
    """All threads share one, as each instance makes a request of its own about a repository."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=endpoint, skip_instance_cache=True)


@contextmanager
def _hub_errors(url: str) -> Iterator[None]:
    """Turn the library's errors into those of `web`, and mark the failures that are the Hub's."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _refusal(url, error) from None
    except errors.OfflineModeIsEnabled:
        raise ConfigError(f"{url} cannot be fetched, as HF_HUB_OFFLINE is set") from None
    except FileNotFoundError as error:
        # This is how the library reports a repository that it may not see.
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _refusal(url, error.__cause__) from None
        raise
    except (PermissionError, StorageError):
        raise
    except RequestError as error:
        error.is_outage = error.is_outage or _is_outage(error.status)
        raise
    # The first is the base class of the library's HTTP client, which differs between its versions.
    except (errors.HTTPError, OSError) as error:  # type: ignore[attr-defined]
        raise RequestError(f"{type(error).__name__}: {error}", is_outage=True) from None


def _refusal(url: str, error: Any) -> OSError:
    from huggingface_hub import errors

    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        cause = f"its repository is gated; accept its terms on the Hub, and {_SIGN_IN}"
    elif isinstance(error, errors.RepositoryNotFoundError):
        cause = f"its repository does not exist, or is private; if so, {_SIGN_IN}"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = "its repository has no such revision"
    elif status == 404:
        return FileNotFoundError(errno.ENOENT, "no such file", public_path(url))
    elif status in (400, 401, 403):
        said = error.response.headers.get("X-Error-Message", "it gives no reason")
        cause = f"the Hub refuses with HTTP {status}: {said}"
    else:
        failure = web.failure_of(status, error.response.headers)
        if status == 429 and failure.wait_seconds:
            return RateLimitError(f"{failure}; with HF_TOKEN it is higher", failure.wait_seconds)
        failure.is_outage = _is_outage(status)
        return failure
    return RequestError(cause, is_final=True)


def _is_outage(status: int | None) -> bool:
    """A broken connection has no status. A 500 may be about one file, so it is not listed."""
    return status in (None, 408, 429, 502, 503, 504)
