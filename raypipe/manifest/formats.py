"""Tells a manifest's format from its contents, and reads Parquet, JSON and JSON Lines."""

import gzip
import json
import re
import zlib
from typing import Any

from raypipe.config import ManifestOptions
from raypipe.manifest.delimited import read_text_table
from raypipe.manifest.table import ManifestProblem, Record, Table, looks_like_media
from raypipe.text import decode_text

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
        text = decode_text(data)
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
    rows = table.select(names).to_pylist()
    return Table(names, [Record(number, row) for number, row in enumerate(rows, 1)], "row")


def _json(text: str) -> Table:
    """One document, or any number of them one after another, as in JSON Lines."""
    decoder, skip_space = json.JSONDecoder(), re.compile(r"[\s,]*").match
    items: list[tuple[int, Any]] = []
    line, counted, offset = 1, 0, 0
    while (gap := skip_space(text, offset)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            item, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = line if error.lineno == line + 1 and error.colno == 1 else error.lineno
            raise ManifestProblem(f"line {where}: not valid JSON: {error.msg}") from None
        items.append((line, item))

    unit = "line"
    if len(items) == 1 and (entries := _entries(items[0][1])) is not None:
        items, unit = list(enumerate(entries, 1)), "entry"
    records = []
    for number, item in items:
        if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
            item = {"path": item[0], "label": item[1]}
        elif isinstance(item, str):
            item = {"path": item}
        elif not isinstance(item, dict):
            raise ManifestProblem(
                f"{unit} {number}: expected an object or a path, not {item!r:.60}"
            )
        records.append(Record(number, item))
    names = dict.fromkeys(name for record in records for name in record.cells)
    return Table(list(names), records, unit)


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
    lists = [
        value
        for value in document.values()
        if isinstance(value, list)
        and value
        and (isinstance(value[0], dict) or looks_like_media(value[0]))
    ]
    if len(lists) > 1:
        raise ManifestProblem("it holds several lists; keep only the one of videos")
    return lists[0] if lists else None
