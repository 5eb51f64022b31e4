"""What a worker does with one task of a job: it loads a shard's rows, and writes the shard."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raypipe.errors import DecodeError, DroppedError
from raypipe.shards.formats import pack
from raypipe.shards.layout import ShardLayout
from raypipe.shards.reader import read_records
from raypipe.shards.receipts import Receipt
from raypipe.shards.records import Record
from raypipe.shards.writer import ShardWriter
from raypipe.storage.folder import Folder
from raypipe.worker.executor import Task
from raypipe.worker.messages import Answer
from raypipe.worker.shared_disk import wait_for_marker
from raypipe.worker.worker import Worker


@dataclass
class WriteShard:
    """The function that a job's pool calls for each task. A task's number is its shard's."""

    folder: Folder
    layout: ShardLayout
    schema: Any
    unseen_marker: str | None
    """A file that only this run has made in a local `folder`, so that no copy can pass for it."""
    refused: dict[str, DecodeError]
    """By key: rows that fail without being loaded."""

    def __call__(self, worker: Worker, task: Task) -> Receipt:
        """Feed each of the shard's rows to a `ShardWriter`, in order, and commit."""
        if self.unseen_marker:
            wait_for_marker(self.unseen_marker, str(self.folder))
            self.unseen_marker = None
        requests = task.requests()
        keys = [request.row["key"] for request in requests]
        keys_to_try = set(keys)
        seconds = Counter[str]()
        if task.earlier:
            keys_to_try = {failure["key"] for failure in task.earlier.failures}
            seconds.update(task.earlier.seconds)
        keys_to_load = keys_to_try.difference(self.refused)
        answers = worker.answers([each for each in requests if each.row["key"] in keys_to_load])
        kept = self._kept_outcomes(task, [key for key in keys if key not in keys_to_try])

        done = 0
        with ShardWriter(self.folder, self.layout, self.schema, task.number, worker.name) as writer:
            for key in keys:
                if key not in keys_to_try:
                    writer.add(key, next(kept))
                    continue
                if key in self.refused:
                    answer = Answer(self.refused[key], {})
                    worker.record(answer)
                else:
                    answer = next(answers)
                writer.add(key, answer.outcome)
                seconds.update(answer.seconds)
                del answer  # It may be hundreds of megabytes, and the next is on its way.
                done += 1
                worker.report_progress(task.number, done, writer.failed)
            receipt = writer.commit(seconds)
        worker.record(Answer(None, {"write": writer.write_seconds}))
        return receipt

    def _kept_outcomes(self, task: Task, keys: list[str]) -> Iterator[Record | DroppedError]:
        """Yield what an earlier run made of these rows. Its shard is opened only on first use."""
        assert task.earlier is not None
        dropped_paths = {row["key"]: row["path"] for row in task.earlier.dropped or ()}
        if self.layout.is_pack:
            records = pack.read_back(self.folder, task.number)
        else:
            records = read_records(self.folder, self.layout.shard_name(task.number))
        for key in keys:
            if key in dropped_paths:
                yield DroppedError.of(dropped_paths[key])
            else:
                # A retry that was cut short may have added samples that the receipt lacks.
                yield next(record for record in records if record["key"] == key)
