"""A pack's index: one Parquet file for each shard, with its rows and where their clips lie."""

import io
import json
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.errors import warn
from raypipe.manifest.arrow import field_for, to_array, to_columns
from raypipe.manifest.columns import Manifest
from raypipe.manifest.keys import member_stem
from raypipe.manifest.listing import Listing
from raypipe.manifest.table import AUDIO_PATH, ManifestProblem, Table, shared
from raypipe.sample import Row, rename_reserved
from raypipe.storage import locations
from raypipe.storage.archives.entries import Entry
from raypipe.storage.archives.members import Archive, PackedMember
from raypipe.storage.checked_parquet import CheckedParquet, fill_checksums, reserve_checksums
from raypipe.storage.checksums import DamagedError
from raypipe.storage.output_names import (
    FIRST_CHECKED_VERSION,
    FORMAT_VERSION,
    MAIN_SUFFIX,
    PACK_INDEX_FOLDER,
    RECEIPTS,
    index_name,
    mark_name,
    shard_stem,
)
from raypipe.storage.places import VideoPath
from raypipe.storage.random_access import Listed, RandomAccessFile

FACTS_COLUMN = "_pack"
"""Holds all that the pack itself records of a row. The other columns are the manifest's."""
FACT_TYPES = {
    **dict.fromkeys(("offset", "size_bytes", "header_crc32", "first_frame"), pa.int64()),
    **dict.fromkeys(("source_frames", "source_height", "source_width", "source_bytes"), pa.int64()),
    **dict.fromkeys(("first_seconds", "source_fps", "source_duration", "psnr_db"), pa.float64()),
    **dict.fromkeys(("source_codec", "decoder", "fallback_reason"), pa.string()),
    "source_has_audio": pa.bool_(),
}
_PLACE = ("offset", "size_bytes", "header_crc32", "block_crc32s")
_FACTS_FOR_LOADING = [
    f"{FACTS_COLUMN}.{name}" for name in (*_PLACE, "source_height", "source_width", "members")
]
_SHARD_BYTES = b"raypipe.shard_bytes"
_INDEX_NAME = re.compile(rf"{PACK_INDEX_FOLDER}/shard-(\d{{5,}})\.parquet")
_RECEIPT_NAME = re.compile(rf"{RECEIPTS}/shard-(\d{{5,}})\.json")
_PARALLEL_READS = 16
_REMEDY = "run `raypipe pack` again to rebuild it"


def schema_for(manifest: Manifest) -> pa.Schema:
    """Derive the schema from the whole manifest, so that all the files read as one table."""
    names = [name for name in manifest.columns if name != FACTS_COLUMN]
    fields = [field_for(name, manifest.columns[name]) for name in names]
    return pa.schema([*fields, (FACTS_COLUMN, pa.struct(FACT_TYPES))])


def encode_index(rows: list[Row], schema: pa.Schema, shard_bytes: int, is_checked: bool) -> bytes:
    """With `is_checked`, the index has checksums of itself, and of each clip's blocks."""
    if is_checked:
        facts = pa.struct(FACT_TYPES | {"block_crc32s": pa.string(), "members": pa.string()})
        schema = schema.set(schema.get_field_index(FACTS_COLUMN), pa.field(FACTS_COLUMN, facts))
    arrays = [to_array(field, [row.get(field.name) for row in rows]) for field in schema]
    table = pa.table(arrays, schema=schema.with_metadata({_SHARD_BYTES: str(shard_bytes)}))
    with pq.ParquetWriter(file := io.BytesIO(), table.schema, write_page_checksum=True) as writer:
        writer.write_table(table, row_group_size=max(1, len(table)))
        if is_checked:
            reserve_checksums(writer, row_groups=1)
    if is_checked:
        fill_checksums(file)
    return file.getvalue()


def decode_index(
    data: bytes, is_checked: bool = False, facts: Collection[str] | None = None
) -> tuple[dict[str, list[Any]], int]:
    """Return the columns and the size of the shard that they describe, or raise `DamagedError`.

    `facts` names the only facts to read, as in `_pack.offset`. Each then becomes a column.
    """
    file = CheckedParquet(io.BytesIO(data))
    if is_checked and not file.checksum:
        raise DamagedError("its checksums are gone")
    table = file.read_whole()
    try:
        if facts is not None:
            all_facts = table.select([FACTS_COLUMN]).flatten()
            table = table.drop_columns(FACTS_COLUMN)
            for name in sorted(set(facts).intersection(all_facts.column_names)):
                table = table.append_column(name, all_facts[name])
        return to_columns(table), int(file.metadata.metadata[_SHARD_BYTES])
    except (ValueError, KeyError, TypeError) as error:  # Older formats have unchecked bytes.
        raise DamagedError(str(error)) from None


def read_pack(listing: Listing, job: dict[str, Any]) -> Manifest:
    """Return a pack's rows. `job` is what its `_job.json` holds."""
    if job["format_version"] > FORMAT_VERSION:
        raise ManifestProblem("it was packed by a newer raypipe; upgrade to read it")
    is_checked = job["format_version"] >= FIRST_CHECKED_VERSION
    shards = sorted(_numbers_in(listing, _INDEX_NAME))
    for shard in sorted(_numbers_in(listing, _RECEIPT_NAME).difference(shards)):
        raise ManifestProblem(f"{index_name(shard)} is gone; {_REMEDY}")
    names = set(listing.names)

    def read_shard(shard: int) -> Table:
        # In a checked pack, only the damaged clips fail.
        if not is_checked and mark_name(shard) in names:
            raise ManifestProblem(f"{shard_stem(shard)}.tar failed verification; {_REMEDY}")
        return _read_shard(listing.base, shard, is_checked)

    with ThreadPoolExecutor(_PARALLEL_READS) as threads:
        table = Table.joined(threads.map(read_shard, shards))
    if not table:
        raise ManifestProblem("the pack holds no clip yet")
    parts = [job, *job.get("appended", ())]
    expected = sum(len(range(0, part["rows"], part["settings"]["shard_size"])) for part in parts)
    if missing := expected - len(shards):
        warn(f"the pack {listing.base} lacks {missing:,} shards; run `raypipe pack` to finish it")
    columns = table.columns
    if not is_checked and AUDIO_PATH in columns:
        warn(f"the pack {listing.base} has its videos' own sound; pack it again for {AUDIO_PATH}'s")
        columns = rename_reserved(columns, [AUDIO_PATH])
    return Manifest({name: shared(cells) for name, cells in columns.items()})


def _numbers_in(listing: Listing, pattern: re.Pattern[str]) -> set[int]:
    return {int(found[1]) for found in map(pattern.fullmatch, listing.names) if found}


def _read_shard(base: str, shard: int, is_checked: bool) -> Table:
    name = f"{shard_stem(shard)}.tar"
    try:
        with RandomAccessFile(locations.join(base, index_name(shard))) as file:
            data = file.read()
        with RandomAccessFile(locations.join(base, name)) as file:
            archive = Archive(file.location, "tar", file.size_bytes, Listed(file.version), "")
    except FileNotFoundError:
        raise ManifestProblem(f"{name} is gone; {_REMEDY}") from None
    try:
        columns, shard_bytes = decode_index(data, is_checked, _FACTS_FOR_LOADING)
    except DamagedError:
        remedy = f"run `raypipe verify`, and then {_REMEDY}"
        raise ManifestProblem(f"{index_name(shard)} is damaged; {remedy}") from None
    if shard_bytes != archive.size_bytes:
        raise ManifestProblem(
            f"{name} has {archive.size_bytes:,} bytes, not {shard_bytes:,}; {_REMEDY}"
        )
    keys = columns["key"]
    facts = [columns.pop(name, [None] * len(keys)) for name in _FACTS_FOR_LOADING]
    columns["path"] = []
    for at, (key, *place, height, width, members) in enumerate(zip(keys, *facts, strict=True)):
        shape = (height, width) if height else None
        stem = member_stem(key, is_checked)
        columns["path"].append(_path_of(archive, f"{stem}.{MAIN_SUFFIX}", place, shape))
        if not members:
            continue
        for column, member in json.loads(members).items():
            place = [member.get(name) for name in _PLACE]
            columns[column][at] = _path_of(archive, f"{stem}.{member['suffix']}", place, None)
    return Table(columns, range(len(keys)))


def _path_of(
    archive: Archive, name: str, place: list[Any], shape: tuple[int, int] | None
) -> VideoPath:
    offset, size_bytes, header_crc32, block_crc32s = place
    entry = Entry(name, offset, size_bytes, header_crc32, block_crc32s=block_crc32s or "")
    member = PackedMember(archive, entry, source_shape=shape)
    return VideoPath.of(f"{archive.location}{locations.INSIDE}{name}", member, name)
