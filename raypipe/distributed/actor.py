"""The one Ray Data operator: a shard's rows in, the shard written, a receipt out."""

import os
import pickle
import socket
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import ray

from raypipe.columns import Manifest
from raypipe.distributed.child import portable
from raypipe.distributed.supervisor import Supervisor
from raypipe.errors import DecodeError, JobError
from raypipe.shards.plan import Plan
from raypipe.shards.read import read_records
from raypipe.shards.receipts import Receipt
from raypipe.shards.records import Record
from raypipe.shards.write import write_shard
from raypipe.storage import locations
from raypipe.storage.folder import Folder

_TALLY_SECONDS = 0.5


@dataclass(frozen=True)
class Assignment:
    """What every actor is told once."""

    folder: Folder
    plan: Plan
    schema: pa.Schema
    loader_setup: bytes
    timeout_seconds: float
    source_folder: str | None
    """A local folder that holds the videos. If it vanishes, a mount has failed."""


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


class Tally:
    """Counts the clips of unfinished shards, for the progress bar."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[int, int]] = {}

    def note(self, shard: int, done: int, failed: int) -> None:
        self._counts[shard] = done, failed

    def counts(self) -> dict[int, tuple[int, int]]:
        return self._counts


class ShardActor:
    def __init__(self, assignment: Assignment, tally: Any) -> None:
        self._assignment, self._tally = assignment, tally
        self._supervisor = Supervisor(assignment.loader_setup, assignment.timeout_seconds)
        gpus = "".join(f" gpu {gpu}" for gpu in ray.get_gpu_ids())
        self._name = f"{socket.gethostname()} process {os.getpid()}{gpus}"

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Exactly one row comes back, so a task that Ray repeats cannot double or lose any."""
        result: Receipt | Exception
        try:
            result = self._write(pickle.loads(batch["task"][0].as_py()))
        except Exception as error:  # noqa: BLE001 - the driver raises it, without Ray's wrapping
            self._supervisor.close()
            result = portable(error)
        return pa.table({"result": [pickle.dumps(result)]})

    def _write(self, task: Task) -> Receipt:
        given = self._assignment
        self._supervisor.seconds.clear()
        self._supervisor.seconds.update(task.earlier.seconds if task.earlier else {})
        receipt = Receipt(task.shard, given.plan.digest, actor=self._name)
        write_shard(given.folder, given.plan, given.schema, receipt, self._outcomes(task, receipt))
        return receipt

    def _outcomes(self, task: Task, receipt: Receipt) -> Iterator[tuple[str, Record | DecodeError]]:
        given = self._assignment
        wanted = rows = pickle.loads(zlib.decompress(task.packed_rows)).rows()
        kept: Iterator[Record] = iter(())
        if task.earlier:
            failed_keys = {failure["key"] for failure in task.earlier.failures}
            wanted = [row for row in rows if row["key"] in failed_keys]
            kept = read_records(given.folder, given.plan.shard_name(task.shard))
        loaded, wanted_keys = self._supervisor.load(wanted), {row["key"] for row in wanted}

        done = failed = 0
        noted = time.monotonic()
        for row in rows:
            if row["key"] not in wanted_keys:
                # A retry that was cut short may have added samples that `earlier` does not know.
                yield row["key"], next(each for each in kept if each["key"] == row["key"])
                continue
            outcome = next(loaded)
            done += 1
            if isinstance(outcome, DecodeError):
                failed += 1
                self._check_source_folder(outcome)
            if self._tally and time.monotonic() - noted > _TALLY_SECONDS:
                noted = time.monotonic()
                self._tally.note.remote(task.shard, done, failed)
            yield row["key"], outcome
        receipt.seconds = dict(self._supervisor.seconds)

    def _check_source_folder(self, error: DecodeError) -> None:
        folder = self._assignment.source_folder
        is_local = not locations.scheme_of(error.path)
        if folder and is_local and error.kind == "missing" and _is_empty(folder):
            raise JobError(f"{socket.gethostname()} cannot see the videos in {folder}")


def _is_empty(folder: str) -> bool:
    """An unmounted mount point is an empty folder."""
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except FileNotFoundError:
        return True
    except PermissionError:
        return False
