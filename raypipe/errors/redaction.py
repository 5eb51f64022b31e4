"""Takes whatever may be secret out of URLs, before they are stored or shown.

Only a row's `path` keeps it, as it is needed to fetch the file. No list of secret fields can be
complete, so all of a web link's query and fragment gives way to a hash. The fields of a signature
are left out of that hash, which therefore stays the same when the link is renewed:

    https://me:pw@host/get?id=3&Expires=99&Signature=abc  ->  https://host/get?~HASH

A link that raypipe does not fetch, such as one in a column `youtube_url`, is the user's own data.
It loses only the fields that are known to be secret.
"""

import hashlib
import re
from typing import Any
from urllib.parse import unquote

HASH_DIGITS = 16
_HASH = re.compile(rf"\?~[0-9a-f]{{{HASH_DIGITS}}}")
# Parameters may also follow a semicolon, or lie in a link that is percent-encoded within the path.
_PRIVATE_START = r"""
    [?\#]
    | (?: ; | %(?:25)*3F | %(?:25)*23 ) [\w.-]+ (?: = | %(?:25)*3D )
    | (?<=%2F%2F) (?: (?!%2F) [^/] )* %40  # the login of such a link
"""
_WEB_LINK = re.compile(
    rf"""
    (?P<public> https?:// (?: \[ [^\]]* \] )? .*? )  # The host may be an IPv6 address.
    (?P<private> (?:{_PRIVATE_START}) .*? )?
    (?P<member> :: [^&=?\#]* (?: \.\w+ | /\d+ ) )?  # A query may hold "::" too.
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# In a sentence, a link ends at a space, unless further fields of its query follow.
_LINK_IN_TEXT = re.compile(
    r"""
    (?: https?:// | (?<=url:\ )/ )  # `requests` quotes a link without its host
    (?: [^?#\s]* \? [\w.%-]+= (?:(?!::|://)[^?#\n])* & (?=[\w.%-]+=) )?
    \S+? (?= [:;,.)'"]* (?:\s|$) )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CREDENTIALS = re.compile(
    r"""
    (?<=://) [^/?#\s]* : [^/?#\s]* @                  # user:password@
    | (?<=://) [^/?#:@\[\s]+ : (?!\d*[/?#]) [^@\s]* @  # a password with a slash, which is no port
    | (?:(?<=http://)|(?<=https://)) [^/?#\s]+ @      # a token alone; other schemes name a user so
    """,
    re.VERBOSE | re.IGNORECASE,
)
_QUERY = re.compile(
    r"""
    \? (
        (?: [\w.%-]+= (?:(?!::)[^?#\n])* & (?=[\w.%-]+=) )?  # Inner fields may hold spaces.
        [^\s"<>#]+?
    )
    # It ends at a member's name, at a sentence's punctuation, at a nested link's query, or with
    # the URL.
    (?= :: | [:;,.)']*\s | \?[\w.%-]+= | ["<>#] | $ )
    """,
    re.VERBOSE,
)
_SECRET = re.compile(
    r"""
    [^=]* (?: token | signature | secret | passw(?:or)?d | credentials?
            | (?:api|auth|secret|access)[_-]?key (?:[_-]?id)? | accessid ) _* =
    | (?: sig | sign | auth | authorization | jwt | hmac | pwd | hdnts ) =
    | key=AIza  # A plain `key` may name the file, but Google's API keys begin so.
    """,
    re.VERBOSE | re.IGNORECASE,
)
# These are no secrets, but they come with a signature and change with it.
_PART_OF_A_SIGNATURE = re.compile(
    r"""
    (?: x-(?:amz|goog|oss|tos)-[\w-]+ | q-[\w-]+       # S3, Cloud Storage and their likes
      | expires? | expiry | exp | nonce | policy | key-?pair-?id | keyname | urlprefix  # CDNs
    ) =
    """,
    re.VERBOSE | re.IGNORECASE,
)
# So are these, but only beside Azure's `sig`. Elsewhere `st=5` may well be a start time.
_PART_OF_AN_AZURE_SIGNATURE = re.compile(
    r"(?: s[eiprstv] | s[dr][dt] | s[ik]p | spr | ses | sk[estv] | s(?:[aku]o|kt|c)id ) =",
    re.VERBOSE | re.IGNORECASE,
)


def may_hold_secrets(text: str) -> bool:
    """A quick test, which spares nearly all paths and texts a closer look."""
    return "://" in text and any(mark in text for mark in "@?#;%")


def public_path(path: str) -> str:
    """Return the path or URL of a file that raypipe reads, as it may be stored and shown."""
    if not may_hold_secrets(path):
        return path
    link = _WEB_LINK.fullmatch(_CREDENTIALS.sub("", path))
    if link is None:  # The query of a bucket's URL holds pyarrow's options.
        return without_known_secrets(path)
    digest = _hash_of(link["private"] or "")
    public = link["public"] + (digest and f"?~{digest}") + (link["member"] or "")
    return path if public == path else public


def split_link(path: str) -> tuple[str, str]:
    """Return a path's public form without any hash, and then that hash or ""."""
    public = public_path(path)
    found = _HASH.search(public) if "://" in public else None
    if found is None:
        return public, ""
    return public[: found.start()] + public[found.end() :], found[0][-HASH_DIGITS:]


def is_hashed(path: str) -> bool:
    """Whether a link has been through `public_path`, and so can no longer be fetched."""
    return "://" in path and _HASH.search(path) is not None


def _hash_of(private: str) -> str:
    """Hash a link's query and fragment, or return "" if they hold only a signature."""
    if _HASH.fullmatch(private):
        return private[-HASH_DIGITS:]
    fields = re.split(r"[?#&;]", unquote(private, errors="surrogateescape"))
    kept = [each for each in _without_signature(fields) if each]
    if not kept:
        return ""
    text = "&".join(kept).encode(errors="surrogatepass")
    return hashlib.sha256(text).hexdigest()[:HASH_DIGITS]


def without_secrets(text: str) -> str:
    """Return a message in which every link is as `public_path` gives it.

    A text that has no secret is returned as the same object.
    """
    return cause_without_secrets(text) if may_hold_secrets(text) else text


def cause_without_secrets(text: str) -> str:
    """Do the same for a request's error, which may quote a link without its scheme and host."""

    def public_link(found: re.Match[str]) -> str:
        host = "http://host" if found[0].startswith("/") else ""
        return public_path(host + found[0]).removeprefix(host)

    public = _LINK_IN_TEXT.sub(public_link, _CREDENTIALS.sub("", text))
    public = _QUERY.sub(_public_query, public)
    return text if public == text else public


def without_known_secrets(text: str) -> str:
    """Remove only logins, and the query fields of a signature.

    Outputs of formats 1 to 3 have hashes and keys that are made from this, so it cannot change.
    """
    if "://" not in text or not ("@" in text or "?" in text):
        return text
    public = _QUERY.sub(_public_query, _CREDENTIALS.sub("", text))
    return text if public == text else public


def _public_query(query: re.Match[str]) -> str:
    fields = query[1].split("&")
    kept = _without_signature(fields)
    if kept == fields:
        return query[0]
    return "?" + "&".join(kept) if kept else ""


def _without_signature(fields: list[str]) -> list[str]:
    if not any(map(_SECRET.match, fields)):
        return fields
    dropped = [_SECRET, _PART_OF_A_SIGNATURE]
    if any(each.lower().startswith("sig=") for each in fields):
        dropped.append(_PART_OF_AN_AZURE_SIGNATURE)
    return [each for each in fields if not any(pattern.match(each) for pattern in dropped)]


def cell_without_secrets(cell: Any, fetched: str = "") -> Any:
    """Remove the known secrets from a cell, which may hold links within lists, tuples and dicts.

    Args:
        cell: One cell of a manifest.
        fetched: The row's `path`. Where the cell repeats its query or fragment, all of that goes.
    """
    if isinstance(cell, str):
        link = _WEB_LINK.fullmatch(fetched) if may_hold_secrets(fetched) else None
        private = link["private"] if link else None
        if private and len(private) > 1 and private in cell:
            digest = _hash_of(private)
            cell = cell.replace(private, digest and f"?~{digest}")
        return without_known_secrets(cell)
    if isinstance(cell, dict):
        values = list(cell.values())
        public = cell_without_secrets(values, fetched)
        return cell if public is values else dict(zip(cell, public, strict=True))
    if isinstance(cell, list | tuple):  # Arrow gives a map as a list of tuples.
        public = [cell_without_secrets(each, fetched) for each in cell]
        if any(new is not old for new, old in zip(public, cell, strict=True)):
            return public if isinstance(cell, list) else tuple(public)
    return cell
