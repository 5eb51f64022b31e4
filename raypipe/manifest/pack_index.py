"""A pack's index: one Parquet file for each shard, with its rows and where their clips lie."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.errors import warn
from raypipe.manifest.arrow import field_for, to_array, to_columns
from raypipe.manifest.columns import Manifest
from raypipe.manifest.listing import Listing
from raypipe.manifest.table import ManifestProblem, Table, shared
from raypipe.sample import Row
from raypipe.storage import locations
from raypipe.storage.archives.entries import Entry
from raypipe.storage.archives.members import Archive, PackedMember
from raypipe.storage.lookup import PACK_INDEX_FOLDER
from raypipe.storage.places import VideoPath
from raypipe.storage.random_access import RandomAccessFile

PACK_FORMAT_VERSION = 2
NEWEST_FORMAT_VERSION = 3
"""That of any output which has been appended to, or which has typed columns."""
INDEX_FOLDER = PACK_INDEX_FOLDER
FACTS_COLUMN = "_pack"
"""Holds all that the pack itself records of a row. The other columns are the manifest's."""
FACT_TYPES = {
    **dict.fromkeys(("offset", "size_bytes", "header_crc32", "first_frame"), pa.int64()),
    **dict.fromkeys(("source_frames", "source_height", "source_width", "source_bytes"), pa.int64()),
    **dict.fromkeys(("first_seconds", "source_fps", "source_duration", "psnr_db"), pa.float64()),
    **dict.fromkeys(("source_codec", "decoder", "fallback_reason"), pa.string()),
    "source_has_audio": pa.bool_(),
}
_SHARD_BYTES = b"raypipe.shard_bytes"
_INDEX_NAME = re.compile(rf"{INDEX_FOLDER}/shard-(\d{{5,}})\.parquet")
_PARALLEL_READS = 16
_REMEDY = "run `raypipe pack` again to rebuild it"


def index_name(shard: int) -> str:
    return f"{INDEX_FOLDER}/shard-{shard:05d}.parquet"


def schema_for(manifest: Manifest) -> pa.Schema:
    """Derive the schema from the whole manifest, so that all the files read as one table."""
    names = [name for name in manifest.columns if name != FACTS_COLUMN]
    fields = [field_for(name, manifest.columns[name]) for name in names]
    return pa.schema([*fields, (FACTS_COLUMN, pa.struct(FACT_TYPES))])


def encode_index(rows: list[Row], schema: pa.Schema, shard_bytes: int) -> bytes:
    arrays = [to_array(field, [row.get(field.name) for row in rows]) for field in schema]
    table = pa.table(arrays, schema=schema.with_metadata({_SHARD_BYTES: str(shard_bytes)}))
    pq.write_table(table, sink := pa.BufferOutputStream(), write_page_checksum=True)
    return bytes(sink.getvalue())


def decode_index(data: bytes) -> tuple[dict[str, list[Any]], int]:
    """Return the columns, and the size of the shard that they describe."""
    file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    return to_columns(file.read(use_threads=False)), int(file.schema_arrow.metadata[_SHARD_BYTES])


def read_pack(listing: Listing, job: dict[str, Any]) -> Manifest:
    """Return a pack's rows. `job` is what its `_job.json` holds."""
    if job["format_version"] > NEWEST_FORMAT_VERSION:
        raise ManifestProblem("it was packed by a newer raypipe; upgrade to read it")
    shards = sorted(int(found[1]) for found in map(_INDEX_NAME.fullmatch, listing.names) if found)
    with ThreadPoolExecutor(_PARALLEL_READS) as threads:
        table = Table.joined(threads.map(lambda shard: _read_shard(listing.base, shard), shards))
    if not table:
        raise ManifestProblem("the pack holds no clip yet")
    parts = [job, *job.get("appended", ())]
    expected = sum(len(range(0, part["rows"], part["settings"]["shard_size"])) for part in parts)
    if missing := expected - len(shards):
        warn(f"the pack {listing.base} lacks {missing:,} shards; run `raypipe pack` to finish it")
    return Manifest({name: shared(cells) for name, cells in table.columns.items()})


def _read_shard(base: str, shard: int) -> Table:
    name = f"shard-{shard:05d}.tar"
    try:
        with RandomAccessFile(locations.join(base, index_name(shard))) as file:
            data = file.read()
        with RandomAccessFile(locations.join(base, name)) as file:
            archive = Archive(file.location, "tar", file.size_bytes, file.version, "")
    except FileNotFoundError:
        raise ManifestProblem(f"{name} is gone; {_REMEDY}") from None
    try:
        columns, shard_bytes = decode_index(data)
    except (pa.ArrowException, OSError, json.JSONDecodeError):
        remedy = f"run `raypipe verify`, and then {_REMEDY}"
        raise ManifestProblem(f"{index_name(shard)} is damaged; {remedy}") from None
    if shard_bytes != archive.size_bytes:
        raise ManifestProblem(
            f"{name} has {archive.size_bytes:,} bytes, not {shard_bytes:,}; {_REMEDY}"
        )
    columns["path"] = []
    for key, facts in zip(columns["key"], columns.pop(FACTS_COLUMN), strict=True):
        entry = Entry(f"{key}.mp4", facts["offset"], facts["size_bytes"], facts["header_crc32"])
        text = f"{archive.location}{locations.INSIDE}{entry.name}"
        shape = (facts["source_height"], facts["source_width"]) if facts["source_height"] else None
        member = PackedMember(archive, entry, source_shape=shape)
        columns["path"].append(VideoPath.of(text, member, entry.name))
    return Table(columns, range(len(columns["key"])))
