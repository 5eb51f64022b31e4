"""The actors of the one Ray Data operator. Each takes a task, and gives back one small result."""

import pickle
import time
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, NamedTuple, Self

import pyarrow as pa

from raypipe.distributed.actor import Worker, WorkerConfig
from raypipe.errors import DecodeError, DroppedError
from raypipe.manifest import Manifest
from raypipe.sample import ClipRequest, Row
from raypipe.shards.formats import pack, typed_columns
from raypipe.shards.layout import ShardLayout
from raypipe.shards.reader import read_records
from raypipe.shards.receipts import Receipt
from raypipe.shards.writer import ShardWriter
from raypipe.storage.folder import Folder
from raypipe.worker.messages import Answer, portable
from raypipe.worker.shared_disk import wait_for_marker

_TALLY_SECONDS = 0.5


class Destination(NamedTuple):
    """Where and how every actor writes its shards."""

    folder: Folder
    layout: ShardLayout
    schema: Any
    marker: str | None
    """A file that only this run has made in a local `folder`, so that no copy can pass for it."""
    refused: dict[str, DecodeError]
    """By key: rows that fail without being loaded."""


class Task(NamedTuple):
    """One shard to write, or as many rows to survey."""

    shard: int
    packed_rows: bytes
    """Compressed, as the driver and Ray's object store each hold every task at once."""
    clips: int
    """How many of the rows are to be loaded."""
    earlier: Receipt | None
    """If given, only its failed rows are tried again, and the shard's other samples are kept."""

    @classmethod
    def of(cls, shard: int, rows: Manifest, earlier: Receipt | None) -> Self:
        packed = zlib.compress(pickle.dumps(rows), level=1)
        return cls(shard, packed, len(earlier.failures if earlier else rows), earlier)

    def rows(self) -> list[Row]:
        manifest: Manifest = pickle.loads(zlib.decompress(self.packed_rows))
        return manifest.rows()


class TaskActor(ABC):
    def __init__(self, config: WorkerConfig) -> None:
        self._worker = Worker(config)

    @abstractmethod
    def work(self, task: Task) -> Any: ...

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Give exactly one row back, so that a task which Ray repeats cannot double or lose any."""
        try:
            result = self.work(pickle.loads(batch["task"][0].as_py()))
        except Exception as error:  # noqa: BLE001 - the driver raises it, without Ray's wrapping
            result = portable(error)
        return pa.table({"result": [pickle.dumps((result, self._worker.warnings))]})


class SurveyActor(TaskActor):
    def work(self, task: Task) -> tuple[int, list[Any]]:
        """Return the task's number, and each row's outcome."""
        queue = [ClipRequest(row) for row in task.rows()]
        return task.shard, [self._worker.load_first(queue[at:]).outcome for at in range(len(queue))]


class ExampleActor(TaskActor):
    def work(self, task: Task) -> list[typed_columns.Values]:
        """Describe the first few samples of the task's rows, to give typed columns their types."""
        queue = [ClipRequest(row) for row in task.rows()]
        examples: list[typed_columns.Values] = []
        while queue and len(examples) < typed_columns.EXAMPLE_SAMPLES:
            outcome = self._worker.load_first(queue).outcome
            del queue[0]
            if not isinstance(outcome, DecodeError):
                examples.append(typed_columns.example_of(outcome))
        return examples


class ShardActor(TaskActor):
    """Writes whole shards. `tally` is the handle of the actor that counts progress, or None."""

    def __init__(self, config: WorkerConfig, destination: Destination, tally: Any) -> None:
        super().__init__(config)
        self._destination, self._tally = destination, tally
        self._unseen_marker = destination.marker
        self._tallied_at = 0.0

    def work(self, task: Task) -> Receipt:
        if self._unseen_marker:
            wait_for_marker(self._unseen_marker, str(self._destination.folder))
            self._unseen_marker = None
        return self.write_shard(task)

    def write_shard(self, task: Task) -> Receipt:
        """Load each of the shard's rows, feed it to a `ShardWriter`, and commit."""
        folder, layout, schema, _, refused = self._destination
        rows = task.rows()
        keys_to_try = {row["key"] for row in (task.earlier.failures if task.earlier else rows)}
        keys_to_load = keys_to_try.difference(refused)
        queue = [ClipRequest(row) for row in rows if row["key"] in keys_to_load]
        # The earlier shard is opened only on first use.
        kept_records = read_records(folder, layout.shard_name(task.shard))
        if layout.is_pack:
            kept_records = pack.read_back(folder, task.shard)
        seconds = Counter(task.earlier.seconds if task.earlier else {})
        dropped = {row["key"]: row["path"] for row in (task.earlier and task.earlier.dropped) or ()}
        done = 0
        with ShardWriter(folder, layout, schema, task.shard, self._worker.name) as writer:
            for key in (row["key"] for row in rows):
                if key in dropped:
                    writer.add(key, DroppedError.of(dropped[key]))
                    continue
                if key not in keys_to_try:
                    # A retry that was cut short may have added samples that `earlier` lacks.
                    writer.add(key, next(each for each in kept_records if each["key"] == key))
                    continue
                if key in refused:
                    self._worker.record(answer := Answer(refused[key], {}))
                else:
                    answer = self._worker.load_first(queue)
                    del queue[0]
                writer.add(key, answer.outcome)
                seconds.update(answer.seconds)
                done += 1
                del answer  # It may be hundreds of megabytes, and the next is on its way.
                self._report_progress(task.shard, done, writer.failed)
            receipt = writer.commit(seconds)
        self._worker.record(Answer(None, {"write": writer.write_seconds}))
        return receipt

    def _report_progress(self, shard: int, done: int, failed: int) -> None:
        if self._tally and time.monotonic() - self._tallied_at > _TALLY_SECONDS:
            self._tallied_at = time.monotonic()
            self._tally.note.remote(shard, done, failed, self._worker.warnings)
