"""Tells a manifest's format from its contents, and reads Parquet, JSON and JSON Lines."""

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from raypipe.config import ManifestOptions
from raypipe.manifest.delimited import read_text_table
from raypipe.manifest.table import ManifestProblem, Table, looks_like_media, shared
from raypipe.storage.text import decode_text

_JSON_OPENING = re.compile(r'\s*(\{\s*["}]|\[\s*["{\[\]])')


def read_table(data: bytes, location: str, options: ManifestOptions) -> Table:
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ManifestProblem(f"cannot unpack it: {error}") from None
    if data.startswith(b"PAR1"):
        return _parquet(data)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ManifestProblem("it is a spreadsheet or an archive; save it as CSV")
    try:
        text = decode_text(data, options.encoding, "set read.encoding, or save the file as UTF-8")
    except ValueError as error:
        raise ManifestProblem(str(error)) from None
    if not text.strip():
        raise ManifestProblem("it is empty")
    if _JSON_OPENING.match(text) or re.search(r"\.(nd)?jsonl?(\.gz)?$", location, re.IGNORECASE):
        return _json(text)
    return read_text_table(text, options)


def _parquet(data: bytes) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise ManifestProblem(f"cannot read it as Parquet: {error}") from None
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    columns = {name: shared(table[name].to_pylist()) for name in names}
    return Table(columns, range(1, table.num_rows + 1), "row")


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """(line, value) for any number of JSON documents one after another, as in JSON Lines."""
    decoder, skip_space = json.JSONDecoder(), re.compile(r"[\s,]*").match
    line, counted, offset = 1, 0, 0
    while (gap := skip_space(text, offset)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            document, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = line if error.lineno == line + 1 and error.colno == 1 else error.lineno
            raise ManifestProblem(f"line {where}: not valid JSON: {error.msg}") from None
        yield line, document


def _json(text: str) -> Table:
    documents = _documents(text)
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
    """The rows of a lone JSON document. None if it is one row itself."""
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
        raise ManifestProblem("it holds several lists; keep only the one of videos")
    return lists[0] if lists else None
