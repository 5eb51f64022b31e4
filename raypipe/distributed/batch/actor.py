"""The one Ray Data operator: a shard's rows in, the shard written, a receipt out."""

import os
import pickle
import socket
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from raypipe.distributed.actor import Briefing, take_seat
from raypipe.distributed.metrics import Metrics
from raypipe.errors import DecodeError, JobError
from raypipe.sample import Manifest
from raypipe.shards.layout import Plan
from raypipe.shards.reader import read_records
from raypipe.shards.receipts import Receipt
from raypipe.shards.records import Record
from raypipe.shards.writer import write_shard
from raypipe.storage.folder import Folder
from raypipe.worker.child import Request, portable
from raypipe.worker.shared_disk import SHARING_REMEDY, LocalVideos

_TALLY_SECONDS = 0.5
_SHARED_DISK_LAG_SECONDS = 65  # NFS may cache a folder's listing for a minute


@dataclass(frozen=True)
class Assignment:
    """What every actor is told once."""

    folder: Folder
    plan: Plan
    schema: pa.Schema
    briefing: Briefing
    videos: LocalVideos | None
    witness: str | None
    """A file that only this run has made in a local `folder`, so that no copy can pass for it."""
    refused: dict[str, DecodeError]
    """By key: rows that fail without being loaded."""


@dataclass(frozen=True)
class Task:
    shard: int
    packed_rows: bytes
    """Compressed, as the driver and Ray's object store each hold every task at once."""
    clips: int
    """How many of the rows are to be loaded."""
    earlier: Receipt | None
    """Given to try only its failed rows again, and keep the shard's other samples."""

    @classmethod
    def of(cls, shard: int, rows: Manifest, earlier: Receipt | None) -> Self:
        packed = zlib.compress(pickle.dumps(rows), level=1)
        return cls(shard, packed, len(earlier.failures if earlier else rows), earlier)

    def to_block(self) -> pa.Table:
        # One row a block: a block is Ray's unit of work, and it merges the rows of short ones.
        return pa.table({"task": [pickle.dumps(self)]})


class ShardActor:
    def __init__(self, assignment: Assignment, tally: Any) -> None:
        self._assignment, self._tally = assignment, tally
        self._supervisor, self._name = take_seat(assignment.briefing)
        self._metrics = Metrics()
        self._sees_storage = False

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Exactly one row comes back, so a task that Ray repeats cannot double or lose any."""
        result: Receipt | Exception
        try:
            if not self._sees_storage:
                self._check_storage_is_shared()
                self._sees_storage = True
            result = self._write(pickle.loads(batch["task"][0].as_py()))
        except Exception as error:  # noqa: BLE001 - the driver raises it, without Ray's wrapping
            self._supervisor.drop_child()
            result = portable(error)
        return pa.table({"result": [pickle.dumps(result)]})

    def _check_storage_is_shared(self) -> None:
        given, host = self._assignment, socket.gethostname()
        if given.witness:
            deadline = time.monotonic() + _SHARED_DISK_LAG_SECONDS
            while not os.path.exists(given.witness):
                if time.monotonic() > deadline or not os.path.isdir(str(given.folder)):
                    cause = f"node {host} does not see the driver's {given.folder}"
                    raise JobError(f"{cause}; {SHARING_REMEDY}")
                time.sleep(1)
        if given.videos:
            given.videos.check_node()

    def _write(self, task: Task) -> Receipt:
        given = self._assignment
        self._supervisor.seconds.clear()
        self._supervisor.seconds.update(task.earlier.seconds if task.earlier else {})
        receipt = Receipt(task.shard, given.plan.digest, actor=self._name)
        write_shard(given.folder, given.plan, given.schema, receipt, self._outcomes(task, receipt))
        earlier = task.earlier.seconds if task.earlier else {}
        self._metrics.add_seconds(Counter(receipt.seconds) - Counter(earlier))
        return receipt

    def _outcomes(self, task: Task, receipt: Receipt) -> Iterator[tuple[str, Record | DecodeError]]:
        given = self._assignment
        wanted = rows = pickle.loads(zlib.decompress(task.packed_rows)).rows()
        kept: Iterator[Record] = iter(())
        if task.earlier:
            failed_keys = {failure["key"] for failure in task.earlier.failures}
            wanted = [row for row in rows if row["key"] in failed_keys]
            kept = read_records(given.folder, given.plan.shard_name(task.shard))
        wanted_keys = {row["key"] for row in wanted}
        wanted = [row for row in wanted if row["key"] not in given.refused]
        loaded = self._supervisor.load(Request("record", wanted))

        done = failed = 0
        noted = time.monotonic()
        for row in rows:
            if row["key"] not in wanted_keys:
                # A retry that was cut short may have added samples that `earlier` does not know.
                yield row["key"], next(each for each in kept if each["key"] == row["key"])
                continue
            outcome = given.refused.get(row["key"]) or next(loaded)
            self._metrics.count(outcome)
            done += 1
            if isinstance(outcome, DecodeError):
                failed += 1
                if given.videos:
                    given.videos.check_failure(outcome)
            if self._tally and time.monotonic() - noted > _TALLY_SECONDS:
                noted = time.monotonic()
                self._tally.note.remote(task.shard, done, failed)
            yield row["key"], outcome
        receipt.seconds = dict(self._supervisor.seconds)
