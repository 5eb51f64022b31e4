"""Takes passwords and signatures out of URLs, before they are stored, hashed or shown.

Only a row's `path` keeps them, as they are needed to fetch its file. What is left of a link stays
the same when the link is renewed:

    https://me:pw@host/get?id=3&Expires=99&Signature=abc  ->  https://host/get?id=3
"""

import re
from typing import Any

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
    return "://" in text and ("@" in text or "?" in text)


def without_secrets(text: str) -> str:
    """Return a URL, or a message that quotes some, without passwords, tokens and signatures.

    A text that has none is returned as the same object.
    """
    return cause_without_secrets(text) if may_hold_secrets(text) else text


def cause_without_secrets(text: str) -> str:
    """Do the same for a request's error, which may quote a link without its scheme and host."""
    public = _QUERY.sub(_public_query, _CREDENTIALS.sub("", text))
    return text if public == text else public


def _public_query(query: re.Match[str]) -> str:
    fields = query[1].split("&")
    if not any(map(_SECRET.match, fields)):
        return query[0]
    dropped = [_SECRET, _PART_OF_A_SIGNATURE]
    if any(each.lower().startswith("sig=") for each in fields):
        dropped.append(_PART_OF_AN_AZURE_SIGNATURE)
    kept = [each for each in fields if not any(pattern.match(each) for pattern in dropped)]
    return "?" + "&".join(kept) if kept else ""


def cell_without_secrets(cell: Any) -> Any:
    """Do the same for a manifest's cell, which may hold links within lists, tuples and dicts."""
    if isinstance(cell, str):
        return without_secrets(cell)
    if isinstance(cell, dict):
        values = list(cell.values())
        public = cell_without_secrets(values)
        return cell if public is values else dict(zip(cell, public, strict=True))
    if isinstance(cell, list | tuple):  # Arrow gives a map as a list of tuples.
        public = list(map(cell_without_secrets, cell))
        if any(new is not old for new, old in zip(public, cell, strict=True)):
            return public if isinstance(cell, list) else tuple(public)
    return cell
