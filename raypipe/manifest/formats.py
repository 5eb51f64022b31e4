"""Tells a manifest's format from its contents, and reads JSON and JSON Lines."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from raypipe import limits
from raypipe.config import ManifestOptions
from raypipe.manifest.delimited import read_text_table
from raypipe.manifest.table import ManifestProblem, Table, check_size, looks_like_media
from raypipe.storage import lfs
from raypipe.storage.archives.kinds import looks_like_archive
from raypipe.storage.text import decode_text

_JSON_OPENING = re.compile(r'\s*(\{\s*["}]|\[\s*["{\[\]])')
SPREADSHEET = "it is a spreadsheet; save it as CSV"
_TOO_DEEP = f"it is nested deeper than the limit of {limits.MAX_NESTING} levels"


def read_table(
    data: bytes,
    location: str,
    options: ManifestOptions,
    read_own_format: Callable[[str], Table | None],
) -> Table:
    """Read a file's rows. `read_own_format` sees any text first, and gives None to pass it on."""
    if lfs.is_lfs_pointer(data):
        raise ManifestProblem(lfs.POINTER_CAUSE)
    if data.startswith(b"\x1f\x8b"):
        data = _unpack(data)
    if data.startswith(b"PAR1"):
        from raypipe.manifest.parquet import read_whole_parquet  # This loads pyarrow.

        return read_whole_parquet(io.BytesIO(data))
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ManifestProblem(SPREADSHEET)
    if looks_like_archive(data[:512]):
        raise ManifestProblem("it is an archive, and that cannot be read from a pipe")
    check_size(max(data.count(b"\n"), data.count(b"\r")))
    try:
        text = decode_text(data, options.encoding, "set read.encoding, or save the file as UTF-8")
    except ValueError as error:
        raise ManifestProblem(str(error)) from None
    if not text.strip():
        raise ManifestProblem("it is empty")
    table = read_own_format(text)
    if table is not None:
        return table
    if begins_like_json(text) or re.search(r"\.(nd)?jsonl?(\.gz)?$", location, re.IGNORECASE):
        return _json(text)
    return read_text_table(text, options)


def begins_like_json(text: str) -> bool:
    return _JSON_OPENING.match(text) is not None


def _unpack(packed: bytes) -> bytes:
    limit_bytes = max(limits.GZIP_RATIO_APPLIES_ABOVE_BYTES, limits.MAX_GZIP_RATIO * len(packed))
    limit_bytes = min(limit_bytes, limits.MAX_MANIFEST_BYTES)
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limit_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ManifestProblem(f"cannot unpack it: {error}") from None
    if len(data) > limit_bytes:
        raise ManifestProblem(f"it unpacks to over {limit_bytes:,} bytes, the limit for its size")
    return data


def json_documents(text: str) -> Iterator[tuple[int, Any]]:
    """Yield (line, value) for any number of JSON documents one after another, as in JSON Lines."""
    decoder, skip_space = json.JSONDecoder(), re.compile(r"[\s,]*").match
    line, counted, offset = 1, 0, 0
    while (gap := skip_space(text, offset)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            document, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = line if error.lineno == line + 1 and error.colno == 1 else error.lineno
            raise ManifestProblem(f"line {where}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ManifestProblem(f"line {line}: {_TOO_DEEP}") from None
        except ValueError:  # Python refuses to convert thousands of digits.
            raise ManifestProblem(f"line {line}: a number is too long") from None
        if offset - start > 2 * limits.MAX_NESTING and is_too_deep(document):
            raise ManifestProblem(f"line {line}: {_TOO_DEEP}")
        yield line, document


def is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(limits.MAX_NESTING + 1):
        if not (level := [each for each in level if type(each) in (dict, list)]):
            return False
        level = [
            inner for each in level for inner in (each.values() if type(each) is dict else each)
        ]
    return True


def _json(text: str) -> Table:
    documents = json_documents(text)
    opening = list(itertools.islice(documents, 2))
    items: Iterator[tuple[int, Any]] = itertools.chain(opening, documents)
    unit = "line"
    if len(opening) == 1 and (entries := _entries(opening[0][1])) is not None:
        items, unit = enumerate(entries, 1), "entry"

    def cells(number: int, item: Any) -> tuple[int, dict[str, Any]]:
        if isinstance(item, dict):
            return number, item
        if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
            return number, {"path": item[0], "label": item[1]}
        if isinstance(item, str):
            return number, {"path": item}
        raise ManifestProblem(f"{unit} {number}: expected an object or a path, not {item!r:.60}")

    return Table.from_records(itertools.starmap(cells, items), unit=unit)


def _entries(document: Any) -> list[Any] | None:
    """Return the rows of a lone JSON document, or None if it is one row itself."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if document and all(map(looks_like_media, document)):
        return [
            {**value, "path": path} if isinstance(value, dict) else {"path": path, "label": value}
            for path, value in document.items()
        ]
    if any(map(looks_like_media, document.values())):
        return None
    filled = (value for value in document.values() if isinstance(value, list) and value)
    lists = [each for each in filled if isinstance(each[0], dict) or looks_like_media(each[0])]
    if len(lists) > 1:
        raise ManifestProblem(
            "it holds several lists; set read.dataset, or keep only the one of videos"
        )
    return lists[0] if lists else None
