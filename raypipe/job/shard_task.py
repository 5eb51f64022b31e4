"""What a worker does with one task of a job: it loads a shard's rows, and writes the shard."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raypipe.errors import DecodeError, DroppedError, JobError
from raypipe.failures import is_failure
from raypipe.manifest import Manifest
from raypipe.manifest.identity import digest_of_columns
from raypipe.sample import Row
from raypipe.shards.formats import pack
from raypipe.shards.layout import ShardLayout
from raypipe.shards.origins import Origin, Origins
from raypipe.shards.output import has_checksum, has_intact_index
from raypipe.shards.reader import Shard
from raypipe.shards.receipts import Receipt
from raypipe.shards.records import Record
from raypipe.shards.writer import ShardWriter
from raypipe.storage.folder import Folder
from raypipe.worker.executor import Task
from raypipe.worker.messages import Answer
from raypipe.worker.shared_disk import wait_for_marker
from raypipe.worker.worker import Worker


class ShardDetails(NamedTuple):
    """What a task holds besides its rows."""

    manifest_rows: Manifest
    """For each row, the manifest's row from which it comes. They differ for a video's chunks."""
    replaces_a_file: bool
    keys_with_samples: frozenset[str]
    """The rows of which a finished shard holds samples."""
    earlier: Receipt | None
    """If given, only `keys_to_redo` are loaded, and the shard's other samples are kept."""
    keys_to_redo: frozenset[str]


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
    code: dict[str, str]
    """The digests of the user's functions."""
    file_columns: Sequence[str]
    """The columns that name a row's further files."""

    def __call__(self, worker: Worker, task: Task) -> Receipt:
        """Feed each of the shard's rows to a `ShardWriter`, in order, and commit."""
        if self.unseen_marker:
            wait_for_marker(self.unseen_marker, str(self.folder))
            self.unseen_marker = None
        shard = task.number
        details: ShardDetails = task.details()
        requests = task.requests()
        keys = [request.row["key"] for request in requests]
        old_origins = Origins.read(self.folder, shard) if details.replaces_a_file else None
        stored = old_origins.samples if old_origins else {}
        keys_to_try = set(keys)
        seconds = Counter[str]()
        kept: Iterator[Record | DroppedError] = iter(())
        # A damaged sample must not be copied, as the new shard's checksum would vouch for it.
        if details.earlier and self._is_intact(details.earlier):
            keys_to_try = set(details.keys_to_redo)
            seconds.update(details.earlier.seconds)
            kept = self._kept_outcomes(details.earlier, [e for e in keys if e not in keys_to_try])
        keys_to_load = keys_to_try.difference(self.refused)
        answers = worker.answers([each for each in requests if each.row["key"] in keys_to_load])

        done = 0
        with ShardWriter(self.folder, self.layout, self.schema, shard, worker.name) as writer:
            for request, manifest_row in zip(requests, details.manifest_rows.rows(), strict=True):
                key = request.row["key"]
                if key not in keys_to_try:
                    writer.add(key, next(kept), stored.get(key))
                    continue
                if key in self.refused:
                    answer = Answer(self.refused[key], {})
                    worker.record(answer)
                else:
                    answer = next(answers)
                if key in stored or key in details.keys_with_samples:
                    self._check_not_only_copy(shard, key, answer)
                writer.add(key, answer.outcome, self._origin_of(manifest_row, answer))
                seconds.update(answer.seconds)
                del answer  # It may be hundreds of megabytes, and the next is on its way.
                done += 1
                worker.report_progress(shard, min(done, task.clips), writer.failed)
            receipt = writer.commit(seconds, self.code)
        worker.record(Answer(None, {"write": writer.write_seconds}))
        return receipt

    def _is_intact(self, receipt: Receipt) -> bool:
        name = self.layout.shard_name(receipt.shard)
        is_intact = has_checksum(self.folder, name, receipt.sha256)
        return is_intact and has_intact_index(self.folder, receipt)

    def _check_not_only_copy(self, shard: int, key: str, answer: Answer) -> None:
        """Raise `JobError` before a stored sample gives way to a failure."""
        if is_failure(answer.outcome):
            name = f"{self.folder}/{self.layout.shard_name(shard)}"
            raise JobError(
                f"{name} has to be made again, which would lose its sample {key}: "
                f"{answer.outcome}. Mend that row, or delete the shard to go on without its samples"
            )

    def _kept_outcomes(self, earlier: Receipt, keys: list[str]) -> Iterator[Record | DroppedError]:
        """Yield what an earlier run made of these rows. Its shard is opened only on first use."""
        dropped_paths = {row["key"]: row["path"] for row in earlier.dropped or ()}
        if self.layout.is_pack:
            records = pack.read_back(self.folder, earlier.shard)
        else:
            records = Shard(self.folder, self.layout.shard_name(earlier.shard), {}).records()
        for key in keys:
            if key in dropped_paths:
                yield DroppedError.of(dropped_paths[key])
            else:
                yield next(record for record in records if record["key"] == key)

    def _origin_of(self, manifest_row: Row, answer: Answer) -> Origin | None:
        if answer.source_note is None:
            return None
        digest = digest_of_columns(manifest_row, self.file_columns)
        return Origin(manifest_row["key"], digest, *answer.source_note)
