"""What an output folder holds: which shards are finished, pending or damaged."""

import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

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


@dataclass(frozen=True)
class Report:
    """A job's totals over all its runs, as `run` returns them and `raypipe status` shows them.

    Attributes:
        output: The output folder.
        rows: All rows, which is `ok + failed + dropped + pending`. Each chunk of a long video that
            was split is a row.
        ok: The rows that are stored as samples.
        failed: The rows that are listed in `_failures.jsonl`.
        pending: The rows whose shards are not finished.
        shards: The number of shards in the whole job.
        finished_shards: The number of shards that are finished and whole.
        size_bytes: The size of the finished shards.
        failures_by_kind: The number of failed rows of each kind, such as `missing`.
        clips_by_decoder: The number of samples from `cpu` and from `nvdec`.
        fallbacks: The number of clips that NVDEC left to the CPU, by reason.
        shards_by_actor: The number of shards that each actor wrote.
        seconds: The time in each stage, such as `decode` or `write`, summed over the actors.
        damaged: What is wrong with each damaged shard, by its name. Its rows count as pending.
        dropped: The rows for which your transform returned None.

    Example:
        ```python
        from raypipe import Job, run

        report = run(Job(manifest="videos", output="default-samples"))
        print(f"{report.ok} of {report.rows} rows", report.failures_by_kind)
        ```
    """

    output: str
    rows: int
    ok: int
    failed: int
    pending: int
    shards: int
    finished_shards: int
    size_bytes: int
    failures_by_kind: dict[str, int]
    clips_by_decoder: dict[str, int]
    fallbacks: dict[str, int]
    shards_by_actor: dict[str, int]
    seconds: dict[str, float]
    damaged: dict[str, str]
    dropped: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class PackReport(Report):
    """The `Report` that `pack` returns, which also says how much the pack saves and loses.

    Attributes:
        source_bytes: The size of what was packed: whole files, and the packets within spans.
        psnr_db: The mean PSNR of the clips, each measured on a few frames at the pack's own size.
            It is None if no frames were measured.
        min_psnr_db: The PSNR of the worst clip, or None.

    Example:
        ```python
        from raypipe import Job, pack

        report = pack(Job(manifest="videos", output="packed"))
        print(report.size_bytes / report.source_bytes, report.min_psnr_db)
        ```
    """

    source_bytes: int
    psnr_db: float | None
    min_psnr_db: float | None


Checksums = Literal["none", "suspect", "all"]


class Output:
    """A snapshot of a job's folder.

    Every shard's size is checked. `checksums` says which are also read whole: "suspect" takes
    those that changed after their receipt, or that `verify` has marked.
    """

    def __init__(self, folder: Folder, layout: ShardLayout, checksums: Checksums = "none") -> None:
        self.folder, self.layout, self._checksums = folder, layout, checksums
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

    def report(self) -> Report:
        receipts = self.finished.values()

        def total(name: str) -> dict[str, Any]:
            sums: Counter[str] = Counter()
            for receipt in receipts:
                sums.update(getattr(receipt, name))
            return dict(sums.most_common())

        kinds = Counter(failure["kind"] for failure in self.failures)
        report = Report(
            output=str(self.folder),
            rows=self.layout.total_rows,
            ok=sum(receipt.ok for receipt in receipts),
            failed=kinds.total(),
            dropped=sum(len(receipt.dropped or ()) for receipt in receipts),
            pending=self.layout.total_rows - sum(receipt.rows for receipt in receipts),
            shards=self.layout.shard_count,
            finished_shards=len(receipts),
            size_bytes=sum(receipt.size_bytes for receipt in receipts),
            failures_by_kind=dict(kinds.most_common()),
            clips_by_decoder=total("decoders"),
            fallbacks=total("fallbacks"),
            shards_by_actor=dict(Counter(receipt.actor for receipt in receipts)),
            seconds={name: round(seconds, 3) for name, seconds in total("seconds").items()},
            damaged={self.layout.shard_name(at): cause for at, cause in self.damaged.items()},
        )
        packs = [receipt.pack for receipt in receipts if receipt.pack]
        return _pack_report(report, packs) if self.layout.is_pack else report


def _pack_report(report: Report, totals: list[dict[str, Any]]) -> PackReport:
    measured = [each for each in totals if each["measured"]]
    clips = sum(each["measured"] for each in measured)
    return PackReport(
        **vars(report),
        source_bytes=sum(each["source_bytes"] for each in totals),
        psnr_db=round(sum(each["psnr_sum_db"] for each in measured) / clips, 2) if clips else None,
        min_psnr_db=min((each["psnr_min_db"] for each in measured), default=None),
    )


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
