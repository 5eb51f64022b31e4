"""What an output folder holds: which shards are finished, pending or damaged."""

import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self

from raypipe.errors import ConfigError
from raypipe.shards.layout import PLAN_FILE, Plan
from raypipe.shards.receipts import RECEIPTS, Receipt, checksum, receipt_name, suspicion_name
from raypipe.storage.folder import FileFacts, Folder, open_folder

FAILURES_FILE = "_failures.jsonl"
SHARD_NAME = re.compile(r"shard-(\d{5,})\.(parquet|tar)")
_RECEIPT_NAME = re.compile(r"shard-\d{5,}\.(json|suspect)")
_PARALLEL_READS = 16


@dataclass(frozen=True)
class Report:
    """A job's totals over all its runs. `rows` is `ok + failed + pending`."""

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
    """Clips that NVDEC left to the CPU, by reason."""
    shards_by_actor: dict[str, int]
    seconds: dict[str, float]
    """Summed over the actors: read, decode, audio and write."""
    damaged: dict[str, str]
    """What is wrong with each damaged shard. Their rows count as pending."""


class Output:
    """A snapshot of a job's folder.

    Every shard's size is checked. `checksums` says which are also read whole: "suspect" takes
    those that changed after their receipt, or that `verify` has marked.
    """

    def __init__(
        self, folder: Folder, plan: Plan, checksums: Literal["none", "suspect", "all"] = "none"
    ) -> None:
        self.folder, self.plan, self._checksums = folder, plan, checksums
        self.finished: dict[int, Receipt] = {}
        self.damaged: dict[int, str] = {}
        # Receipts first: a running job publishes each after its shard.
        self._receipt_files = folder.list(RECEIPTS)
        self._files = folder.list()
        listed = [at for at in range(plan.shard_count) if receipt_name(at) in self._receipt_files]
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            for shard, found in zip(listed, pool.map(self._examine, listed), strict=True):
                if isinstance(found, Receipt):
                    self.finished[shard] = found
                else:
                    self.damaged[shard] = found

    @classmethod
    def open(
        cls, out: str | os.PathLike[str], checksums: Literal["none", "suspect", "all"] = "none"
    ) -> Self:
        folder = open_folder(out)
        if (plan := Plan.read(folder)) is None:
            raise ConfigError(f"{os.fspath(out)} holds no raypipe job: it has no {PLAN_FILE}")
        return cls(folder, plan, checksums)

    def _examine(self, shard: int) -> Receipt | str:
        name = self.plan.shard_name(shard)
        receipt = Receipt.from_json(self.folder.read(f"{RECEIPTS}/{receipt_name(shard)}"))
        facts: FileFacts | None = self._files.get(name)
        if receipt is None or receipt.plan != self.plan.digest or receipt.shard != shard:
            return "its receipt is damaged"
        if facts is None:
            return "it is gone"
        if facts.size_bytes != receipt.size_bytes:
            return f"it has {facts.size_bytes:,} bytes, not {receipt.size_bytes:,}"
        is_marked = suspicion_name(shard) in self._receipt_files
        if is_marked and self._checksums == "none":
            return "it failed verification"
        changed = facts.modified_ns > self._receipt_files[receipt_name(shard)].modified_ns
        if self._checksums == "all" or (self._checksums == "suspect" and (is_marked or changed)):
            with self.folder.open(name) as file:
                if checksum(file) != receipt.sha256:
                    return "its checksum differs"
        return receipt

    @property
    def pending(self) -> list[int]:
        return [shard for shard in range(self.plan.shard_count) if shard not in self.finished]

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
        """Make damaged shards plainly pending."""
        for shard in shards:
            self.folder.remove(f"{RECEIPTS}/{receipt_name(shard)}")
        self.clear_marks(shards)

    def update_failures_file(self) -> None:
        """The file is derived from the receipts, so it can neither miss a row nor repeat one."""
        failures = (
            each for shard in sorted(self.finished) for each in self.finished[shard].failures
        )
        data = "".join(json.dumps(failure) + "\n" for failure in failures).encode()
        if FAILURES_FILE not in self._files or self.folder.read(FAILURES_FILE) != data:
            self.folder.write(FAILURES_FILE, data)
            self._files[FAILURES_FILE] = FileFacts(len(data), 0)

    def report(self) -> Report:
        receipts = self.finished.values()

        def total(name: str) -> dict[str, float]:
            sums: Counter[str] = Counter()
            for receipt in receipts:
                sums.update(getattr(receipt, name))
            return dict(sums.most_common())

        kinds = Counter(failure["kind"] for receipt in receipts for failure in receipt.failures)
        ok = sum(receipt.ok for receipt in receipts)
        return Report(
            output=str(self.folder),
            rows=self.plan.rows,
            ok=ok,
            failed=kinds.total(),
            pending=self.plan.rows - ok - kinds.total(),
            shards=self.plan.shard_count,
            finished_shards=len(receipts),
            size_bytes=sum(receipt.size_bytes for receipt in receipts),
            failures_by_kind=dict(kinds.most_common()),
            clips_by_decoder={name: int(count) for name, count in total("decoders").items()},
            fallbacks={name: int(count) for name, count in total("fallbacks").items()},
            shards_by_actor=dict(Counter(receipt.actor for receipt in receipts)),
            seconds={name: round(seconds, 3) for name, seconds in total("seconds").items()},
            damaged={self.plan.shard_name(at): cause for at, cause in self.damaged.items()},
        )


def own_files(folder: Folder) -> list[str]:
    """The names that a job writes, in an order that leaves the folder sound at every step."""
    receipts = [
        f"{RECEIPTS}/{name}" for name in folder.list(RECEIPTS) if _RECEIPT_NAME.fullmatch(name)
    ]
    files = folder.list()
    shards = [name for name in files if SHARD_NAME.fullmatch(name)]
    return receipts + shards + [name for name in (FAILURES_FILE, PLAN_FILE) if name in files]
