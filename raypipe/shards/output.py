"""What an output folder holds: which shards are finished, pending or damaged."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal, Self

from raypipe.errors import ConfigError
from raypipe.manifest import pack_index
from raypipe.shards.formats import BY_EXTENSION
from raypipe.shards.layout import JOB_FILE, ShardLayout
from raypipe.shards.receipts import RECEIPTS, Receipt, checksum, receipt_name, suspicion_name
from raypipe.storage.folder import FileFacts, Folder, open_folder

FAILURES_FILE = "_failures.jsonl"
INDEX_FOLDER = "_index"
KEYS_FOLDER = "_keys"
CARD_FILE = ".huggingface.yaml"
SHARD_NAME = re.compile(rf"shard-(\d{{5,}})\.({'|'.join(BY_EXTENSION)})")
_RECEIPT_NAME = re.compile(r"shard-\d{5,}\.(json|suspect)")
PARALLEL_READS = 16

Checksums = Literal["none", "suspect", "all"]


class Output:
    """A snapshot of a job's folder.

    Every shard's size is checked. `checksums` says which are also read whole: "suspect" takes
    those that changed after their receipt, or that `verify` has marked.
    """

    def __init__(self, folder: Folder, layout: ShardLayout, checksums: Checksums = "none") -> None:
        self.folder = folder
        self.layout = layout
        self._checksums = checksums
        self.finished: dict[int, Receipt] = {}
        self.damaged: dict[int, str] = {}
        # Receipts first: a running job publishes each after its shard.
        self._receipt_files = folder.list(RECEIPTS)
        self._files = folder.list()
        self._index_files = _index_files(folder) if layout.is_pack else set()
        listed = [at for at in range(layout.shard_count) if receipt_name(at) in self._receipt_files]
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            for shard, found in zip(listed, pool.map(self._examine, listed), strict=True):
                if isinstance(found, Receipt):
                    self.finished[shard] = found
                else:
                    self.damaged[shard] = found

    @classmethod
    def open(cls, out: str | os.PathLike[str], checksums: Checksums = "none") -> Self:
        folder = open_folder(out)
        if (layout := ShardLayout.read(folder)) is None:
            raise ConfigError(f"{os.fspath(out)} holds no raypipe job: it has no {JOB_FILE}")
        return cls(folder, layout, checksums)

    def _examine(self, shard: int) -> Receipt | str:
        name = self.layout.shard_name(shard)
        receipt = Receipt.from_json(self.folder.read(f"{RECEIPTS}/{receipt_name(shard)}"))
        facts: FileFacts | None = self._files.get(name)
        digest = self.layout.part_of(shard).digest
        if receipt is None or receipt.plan != digest or receipt.shard != shard:
            return "its receipt is damaged"
        if facts is None:
            return "it is gone"
        if facts.size_bytes != receipt.size_bytes:
            return f"it has {facts.size_bytes:,} bytes, not {receipt.size_bytes:,}"
        if receipt.pack and pack_index.index_name(shard) not in self._index_files:
            return "its index is gone"
        is_marked = suspicion_name(shard) in self._receipt_files
        if is_marked and self._checksums == "none":
            return "it failed verification"
        changed = facts.modified_ns > self._receipt_files[receipt_name(shard)].modified_ns
        if self._checksums == "all" or (self._checksums == "suspect" and (is_marked or changed)):
            with self.folder.open(name) as file:
                if checksum(file) != receipt.sha256:
                    return "its checksum differs"
        if receipt.pack and self._checksums != "none":
            with self.folder.open(pack_index.index_name(shard)) as file:
                if checksum(file) != receipt.pack["index_sha256"]:
                    return "the checksum of its index differs"
        return receipt

    @property
    def pending(self) -> list[int]:
        return [shard for shard in range(self.layout.shard_count) if shard not in self.finished]

    @property
    def pending_rows(self) -> int:
        return self.layout.total_rows - sum(receipt.rows for receipt in self.finished.values())

    @property
    def failures(self) -> list[dict[str, str]]:
        return [each for shard in sorted(self.finished) for each in self.finished[shard].failures]

    def mark_damaged(self) -> None:
        """Have the next run rebuild what this snapshot found, without reading every shard."""
        with suppress(PermissionError):  # a read-only copy can be verified, though not mended
            for shard in self.damaged:
                self.folder.write(f"{RECEIPTS}/{suspicion_name(shard)}", b"")

    def clear_marks(self, shards: list[int]) -> None:
        for shard in shards:
            if suspicion_name(shard) in self._receipt_files:
                self.folder.remove(f"{RECEIPTS}/{suspicion_name(shard)}")

    def forget(self, shards: list[int]) -> None:
        """Remove these shards' receipts, so that the shards count as pending."""
        for shard in shards:
            self.folder.remove(f"{RECEIPTS}/{receipt_name(shard)}")
        self.clear_marks(shards)

    def update_failures_file(self) -> None:
        """Derive the file from the receipts, so that it can neither miss a row nor repeat one."""
        data = "".join(json.dumps(failure) + "\n" for failure in self.failures).encode()
        if FAILURES_FILE not in self._files or self.folder.read(FAILURES_FILE) != data:
            self.folder.write(FAILURES_FILE, data)
            self._files[FAILURES_FILE] = FileFacts(len(data), 0)


def _index_files(folder: Folder) -> set[str]:
    names = filter(SHARD_NAME.fullmatch, folder.list(pack_index.INDEX_FOLDER))
    return {f"{pack_index.INDEX_FOLDER}/{name}" for name in names}


def own_files(folder: Folder) -> list[str]:
    """List the files that a job writes, in an order in which they can safely be removed."""
    files, receipt_files = folder.list(), folder.list(RECEIPTS)
    receipts = [f"{RECEIPTS}/{name}" for name in receipt_files if _RECEIPT_NAME.fullmatch(name)]
    shards = [name for name in files if SHARD_NAME.fullmatch(name)]
    shards += sorted(_index_files(folder))
    others = [name for name in (FAILURES_FILE, JOB_FILE) if name in files]
    if JOB_FILE in files:  # Anywhere else, these could be the user's own.
        keys = [f"{KEYS_FOLDER}/{name}" for name in folder.list(KEYS_FOLDER)]
        others = [name for name in (CARD_FILE,) if name in files] + keys + others
    return receipts + shards + others
