"""A pack's shards: WebDataset tars with `KEY.json` and `KEY.mp4` for each row, or more."""

import io
import json
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa

from raypipe.arrays import as_lists
from raypipe.manifest import Manifest, pack_index
from raypipe.manifest.keys import member_stem
from raypipe.manifest.pack_index import FACTS_COLUMN
from raypipe.sample import Row, plain_row
from raypipe.shards.formats.webdataset import as_text
from raypipe.shards.records import Record
from raypipe.storage import checksums
from raypipe.storage.folder import Folder
from raypipe.storage.output_names import MAIN_SUFFIX, PACK_INDEX_FOLDER, shard_stem

_PLACE = ("offset", "size_bytes", "header_crc32")


class Writer:
    """Takes records of a `row`, its facts, and `media`: an open file, or a path to move in.

    A row of several files also has `further_media` by the ends of their names, and `members`, which
    gives that end for each column that names a file.
    """

    def __init__(self, file: IO[bytes], schema: pa.Schema, is_checked: bool) -> None:
        self._is_checked = is_checked
        self.seal = ""  # The index has the clips' checksums.
        self._file, self._schema = file, schema
        self._tar = tarfile.TarFile(fileobj=file, mode="w", encoding="utf-8", copybufsize=1 << 20)
        self._rows: list[Row] = []

    def add(self, record: Record) -> None:
        row = {name: as_lists(cell) for name, cell in plain_row(record["row"]).items()}
        media = record["media"]
        facts = {name: record.get(name) for name in pack_index.FACT_TYPES if name not in _PLACE}
        # The decoder is left out of the tar, whose bytes depend only on what it holds.
        stated = {name: facts[name] for name in facts.keys() - {"decoder", "fallback_reason"}}
        members = record.get("members") or {}
        if members:
            stated["members"] = members
        text = json.dumps(row | {FACTS_COLUMN: stated}, default=as_text, sort_keys=True)
        stem = member_stem(row["key"], self._is_checked)
        self._add_member(f"{stem}.json", io.BytesIO(text.encode()))
        places = {}
        with ExitStack() as stack:
            files = {MAIN_SUFFIX: media, **record.get("further_media", {})}
            for suffix, file in files.items():
                if isinstance(file, str):
                    stack.callback(os.unlink, file)
                    files[suffix] = stack.enter_context(open(file, "rb"))
            for suffix, file in files.items():
                places[suffix] = self._add_member(f"{stem}.{suffix}", file)
        facts |= places[MAIN_SUFFIX]
        if members:
            listed = {column: places[each] | {"suffix": each} for column, each in members.items()}
            facts["members"] = json.dumps(listed)
        self._rows.append(row | {FACTS_COLUMN: facts})

    def _add_member(self, name: str, contents: IO[bytes]) -> dict[str, Any]:
        """Return the facts that only the index has: where the member lies, and its checksums."""
        member = tarfile.TarInfo(name)
        member.size = contents.seek(0, os.SEEK_END)
        contents.seek(0)
        place: dict[str, Any] = {"size_bytes": member.size}
        if self._is_checked:
            blocks_read = iter(lambda: contents.read(checksums.BLOCK_BYTES), b"")
            place["block_crc32s"] = checksums.block_crc32s(blocks_read)
            member.pax_headers = {"comment": checksums.to_tar_comment(place["block_crc32s"])}
            contents.seek(0)
        # A long name takes more blocks, and the header is the last of them.
        blocks = member.tobuf(self._tar.format, "utf-8", self._tar.errors)
        place["offset"] = self._file.tell() + len(blocks) - tarfile.BLOCKSIZE
        place["header_crc32"] = zlib.crc32(blocks[-tarfile.BLOCKSIZE :])
        self._tar.addfile(member, contents)
        return place

    def close(self) -> None:
        self._tar.close()

    def index(self, shard_bytes: int) -> bytes:
        return pack_index.encode_index(self._rows, self._schema, shard_bytes, self._is_checked)

    def totals(self) -> dict[str, Any]:
        """Return what the shard adds to the pack's report."""
        facts = [row[FACTS_COLUMN] for row in self._rows]
        measured = [each["psnr_db"] for each in facts if each["psnr_db"] is not None]
        return {
            "source_bytes": sum(each["source_bytes"] for each in facts),
            "measured": len(measured),
            "psnr_sum_db": sum(measured),
            "psnr_min_db": min(measured, default=None),
        }


def list_rows(folder: Folder, name: str) -> list[Row]:
    index_name = f"{PACK_INDEX_FOLDER}/{name.removesuffix('.tar')}.parquet"
    columns, _ = pack_index.decode_index(folder.read(index_name))
    return Manifest(columns).rows()


def read_back(folder: Folder, shard: int) -> Iterator[Record]:
    """Yield a finished shard's records, for a writer to take again."""
    rows = list_rows(folder, name := f"{shard_stem(shard)}.tar")
    with folder.open(name) as file, tarfile.TarFile(fileobj=file) as tar:
        members = {member.name: member for member in tar}
        for row in rows:
            facts = row.pop(FACTS_COLUMN)
            listed = json.loads(facts.get("members") or "{}")
            suffixes = {column: place["suffix"] for column, place in listed.items()}
            stem = member_stem(row["key"], is_checked="block_crc32s" in facts)
            files = {
                suffix: tar.extractfile(members[f"{stem}.{suffix}"])
                for suffix in [MAIN_SUFFIX, *suffixes.values()]
            }
            media = files.pop(MAIN_SUFFIX)
            own = {"media": media, "further_media": files, "members": suffixes}
            yield facts | own | {"key": row["key"], "row": row}
