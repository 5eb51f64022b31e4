"""Paths and URLs, handled alike.

Object-store URLs are literal, as in the `aws` and `gcloud` commands: nothing is percent-decoded.
They may end in pyarrow's options, such as `?endpoint_override=host:9000&scheme=http`.
"""

import os
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_OPTIONS = re.compile(
    r"\?(?:endpoint_override|region|scheme|project_id|retry_limit_seconds|allow_\w+|tls_\w+)=.*$"
)
_QUERY = re.compile(r"\?(?=[\w.%-]+=)")
_EXTENSION = re.compile(r"\.(?=\d*[a-z])[a-z\d]{2,5}$", re.IGNORECASE)
_needs_care = re.compile(r"^[/~.]|/[/.]|/$|[?#]").search
_HUB_PAGE = re.compile(
    r"/(?P<repository>datasets/[^/]+/[^/]+)/(?P<view>tree|blob)"
    r"/(?P<revision>[^/?#]+)(?P<path>[^?#]*).*"
)
HTTP_SCHEMES = ("http", "https")
GCS_SCHEMES = ("gs", "gcs")
OBJECT_SCHEMES = ("s3", *GCS_SCHEMES)
INSIDE = "::"
"""Stands between a file and the name of a video within it, as in `videos.tar::cats/1.mp4`."""


def scheme_of(location: str) -> str:
    """Return a URL's scheme in lower case, or "" for a path."""
    found = _SCHEME.match(location)
    return found[1].lower() if found else ""


def is_web(location: str) -> bool:
    return scheme_of(location) in HTTP_SCHEMES


def hub_endpoint() -> str:
    """Return the address of the Hugging Face Hub, or of its mirror, as huggingface_hub finds it."""
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def _past_hub_page(url: str) -> str:
    """Return the folder or the file that a page of the Hub shows. Other URLs stay as they are."""
    if "/tree/" not in url and "/blob/" not in url:
        return url
    endpoint = hub_endpoint()
    page = _HUB_PAGE.fullmatch(url.removeprefix(endpoint))
    if page is None:
        return url
    if page["view"] == "blob":
        return f"{endpoint}/{page['repository']}/resolve/{page['revision']}{page['path']}"
    return f"hf://{page['repository']}@{page['revision']}{unquote(page['path'])}"


def is_readable_scheme(scheme: str) -> bool:
    if scheme in ("", *HTTP_SCHEMES, *OBJECT_SCHEMES):
        return True
    import fsspec

    return scheme.removeprefix("fsspec+") in fsspec.available_protocols()


def has_folders(location: str) -> bool:
    """Whether this is a URL of a store that can list its files, as a web server cannot."""
    return scheme_of(location) not in ("", *HTTP_SCHEMES)


def extension_of(location: str) -> str:
    """Return the last extension in lower case, without its dot."""
    bare = split_options(location)[0] if scheme_of(location) else location
    return os.path.splitext(bare)[1][1:].lower()


def local_path(location: str) -> str | None:
    """The path on this machine, or None for a remote URL."""
    scheme = scheme_of(location)
    if scheme == "file":
        return unquote(urlsplit(location).path)
    return None if scheme else location


def split_options(url: str) -> tuple[str, str]:
    """Split a URL in two, before its query or its pyarrow options."""
    found = re.search(r"\?.*$", url) if is_web(url) else _OPTIONS.search(url)
    return (url[: found.start()], found[0]) if found else (url, "")


def absolute(location: str) -> str:
    if (path := local_path(location)) is None:
        return _past_hub_page(location)
    # A member's name is only text, so a ".." in it must not lead out of its archive.
    file, mark, member = path.partition(INSIDE)
    return os.path.abspath(os.path.expanduser(file + mark)) + member.rstrip("/")


def join(folder: str, name: str) -> str:
    """`name` inside an absolute `folder`, unless it is absolute itself."""
    if scheme_of(name) or name.startswith(("/", "~/")):
        return absolute(name)
    if INSIDE in name:
        file, _, member = name.partition(INSIDE)
        return join(folder, file + "\0").replace("\0", INSIDE + member)
    if not scheme_of(folder):
        # Collapsing ".." would be wrong behind a symbolic link.
        joined = os.path.join(folder, name)
        return joined if ".." in name.split("/") else os.path.normpath(joined)
    bare, options = split_options(folder)
    if is_web(folder):
        name, query = split_query(name)
        name = name.replace("?", "%3F").replace("#", "%23")
        options = f"{query}&{options[1:]}" if query[:1] == "?" and options else options + query
    scheme, _, rest = bare.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(rest, name))}{options}"


def split_query(name: str) -> tuple[str, str]:
    """Split a name under a web root into the file's own name, and its query or fragment.

    In `what?.mp4` and `take #2.mp4` the marks are part of the name, as its extension follows them.
    In `get?id=3`, `get?file=a.mp4`, `a.mp4?123` and `a.mp4#t=5` they are not.
    """
    file = _QUERY.split(name, maxsplit=1)[0]
    if not _EXTENSION.search(file.removesuffix("\0")):
        file = re.split(r"[?#]", file, maxsplit=1)[0]
    return file, name[len(file) :]


def join_all(folder: str, names: Iterable[str]) -> list[str]:
    """Join millions of names to one folder, quickly. Most need no normalising."""
    before, _, after = join(folder, "\0").partition("\0")
    names = list(names)
    # Between slashes, whatever `_needs_care` finds in a name shows as one of these marks.
    all_names = "/".join(["", *names, ""])
    if not any(mark in all_names for mark in ("//", "/.", "/~", "?", "#")):
        return [before + name + after for name in names]
    return [join(folder, name) if _needs_care(name) else before + name + after for name in names]


def parent(location: str) -> str:
    if not scheme_of(location):
        return os.path.dirname(location)
    bare, options = split_options(location)
    folder = bare.rstrip("/").rpartition("/")[0]
    return folder + options if has_folders(bare) else folder
