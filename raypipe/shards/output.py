"""What an output folder holds: which shards are finished, pending or damaged."""

import errno
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, Self

from raypipe.errors import ConfigError, warn
from raypipe.shards.formats import BY_EXTENSION
from raypipe.shards.layout import ShardLayout
from raypipe.shards.origins import ORIGINS_FOLDER
from raypipe.shards.receipts import Receipt, checksum
from raypipe.storage.folder import FileFacts, Folder, open_folder
from raypipe.storage.output_names import (
    JOB_FILE,
    PACK_INDEX_FOLDER,
    RECEIPTS,
    index_name,
    mark_name,
    receipt_name,
)

FAILURES_FILE = "_failures.jsonl"
INDEX_FOLDER = "_index"
KEYS_FOLDER = "_keys"
CARD_FILE = ".huggingface.yaml"
SHARD_NAME = re.compile(rf"shard-(\d{{5,}})\.({'|'.join(BY_EXTENSION)})")
_NAME_OF_A_RECORD = re.compile(r"shard-\d{5,}\.(json|suspect|parquet)")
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
        self._receipt_files = _records_in(folder, RECEIPTS)
        self._files = folder.list()
        self._index_files = _records_in(folder, PACK_INDEX_FOLDER) if layout.is_pack else {}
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
        receipt = Receipt.from_json(self.folder.read(receipt_name(shard)))
        facts: FileFacts | None = self._files.get(name)
        digest = self.layout.part_of(shard).digest
        if receipt is None or receipt.plan != digest or receipt.shard != shard:
            return "its receipt is damaged"
        if facts is None:
            return "it is gone"
        if facts.size_bytes != receipt.size_bytes:
            return f"it has {facts.size_bytes:,} bytes, not {receipt.size_bytes:,}"
        if receipt.pack and index_name(shard) not in self._index_files:
            return "its index is gone"
        is_marked = mark_name(shard) in self._receipt_files
        if is_marked and self._checksums == "none":
            return "it failed verification"
        changed = facts.modified_ns > self._receipt_files[receipt_name(shard)].modified_ns
        is_suspect = self._checksums == "suspect" and (is_marked or changed)
        is_read_whole = self._checksums == "all" or is_suspect
        if is_read_whole and not has_checksum(self.folder, name, receipt.sha256):
            return "its checksum differs"
        checks_index = receipt.pack is not None and self._checksums != "none"
        if checks_index and not has_intact_index(self.folder, receipt):
            return "the checksum of its index differs"
        return receipt

    def has_file_of(self, shard: int) -> bool:
        return self.layout.shard_name(shard) in self._files

    def finished_at_ns(self, shard: int) -> int:
        return self._receipt_files[receipt_name(shard)].modified_ns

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
        """Keep readers from what this snapshot found, and have the next run rebuild it."""
        for shard in self.damaged:
            try:
                self.folder.write(mark_name(shard), b"")
            except OSError as error:  # A read-only copy can be verified, though not mended.
                if not (isinstance(error, PermissionError) or error.errno == errno.EROFS):
                    raise
                warn(f"{self.folder} is read-only, so its damaged shards cannot be marked")
                return
            self._receipt_files[mark_name(shard)] = FileFacts(0, 0)

    def clear_marks(self, shards: list[int]) -> None:
        for shard in shards:
            if self._receipt_files.pop(mark_name(shard), None):
                self.folder.remove(mark_name(shard))

    def update_failures_file(self) -> None:
        """Derive the file from the receipts, so that it can neither miss a row nor repeat one."""
        data = "".join(json.dumps(failure) + "\n" for failure in self.failures).encode()
        if FAILURES_FILE not in self._files or self.folder.read(FAILURES_FILE) != data:
            self.folder.write(FAILURES_FILE, data)
            self._files[FAILURES_FILE] = FileFacts(len(data), 0)


def has_checksum(folder: Folder, name: str, sha256: str) -> bool:
    with folder.open(name) as file:
        return checksum(file) == sha256


def has_intact_index(folder: Folder, receipt: Receipt) -> bool:
    """This is True for any shard that is not a pack's."""
    if receipt.pack is None:
        return True
    return has_checksum(folder, index_name(receipt.shard), receipt.pack["index_sha256"])


def _records_in(folder: Folder, subfolder: str) -> dict[str, FileFacts]:
    """List the files that are named after a shard, by their names within `folder`."""
    return {
        f"{subfolder}/{name}": facts
        for name, facts in folder.list(subfolder).items()
        if _NAME_OF_A_RECORD.fullmatch(name)
    }


def own_files(folder: Folder) -> list[str]:
    """List the files that a job writes, in an order in which they can safely be removed."""
    files = folder.list()
    # A mark has to outlast its shard, which a reader may take even without a receipt.
    records = list(_records_in(folder, RECEIPTS))
    names = [name for name in records if name.endswith(".json")]
    names += [name for name in files if SHARD_NAME.fullmatch(name)]
    names += [name for name in records if not name.endswith(".json")]
    names += _records_in(folder, PACK_INDEX_FOLDER)
    names += _records_in(folder, ORIGINS_FOLDER)
    if JOB_FILE in files:  # Anywhere else, these could be the user's own.
        names += [name for name in (CARD_FILE,) if name in files]
        names += [f"{KEYS_FOLDER}/{name}" for name in folder.list(KEYS_FOLDER)]
    return names + [name for name in (FAILURES_FILE, JOB_FILE) if name in files]
