"""Writes one shard and then its receipt, each atomically."""

import io
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from raypipe.errors import DecodeError, DroppedError, JobError
from raypipe.shards.formats import pack
from raypipe.shards.layout import ShardLayout
from raypipe.shards.origins import Origin, Origins
from raypipe.shards.receipts import Receipt, checksum, describe_failure
from raypipe.shards.records import Record
from raypipe.storage.folder import Folder
from raypipe.storage.output_names import index_name, receipt_name


class ShardWriter:
    """Is fed a shard's rows in order. Nothing appears in the folder until `commit`.

        with ShardWriter(folder, layout, schema, shard=7) as writer:
            writer.add(key, record_or_error, origin)
            receipt = writer.commit(loading_seconds, code)

    A shard whose rows all failed is written too, so that the numbering has no gaps.
    """

    def __init__(
        self, folder: Folder, layout: ShardLayout, schema: Any, shard: int, actor: str = ""
    ) -> None:
        self._folder, self._layout = folder, layout
        self._receipt = Receipt(shard, layout.part_of(shard).digest, actor=actor)
        self._origins: dict[str, Origin] = {}
        self.write_seconds = 0.0
        with ExitStack() as stack:
            self._draft = stack.enter_context(folder.drafting())
            self._records = layout.format.writer(self._draft, schema, layout.is_checked)
            stack.callback(self._records.close)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)  # The draft adds its folder to a full disk's error.

    @property
    def failed(self) -> int:
        """The rows that have failed so far."""
        return len(self._receipt.failures)

    def add(self, key: str, outcome: Record | DecodeError, origin: Origin | None = None) -> None:
        """Store a row's encoded sample, or note why it has none."""
        receipt = self._receipt
        has_failed = isinstance(outcome, DecodeError) and not isinstance(outcome, DroppedError)
        if origin and not has_failed:
            self._origins[key] = origin
        if isinstance(outcome, DroppedError):
            receipt.dropped = [*(receipt.dropped or ()), {"key": key, "path": outcome.path}]
            return
        if isinstance(outcome, DecodeError):
            receipt.failures.append(describe_failure(key, outcome))
            return
        start = time.perf_counter()
        self._records.add(outcome)
        self.write_seconds += time.perf_counter() - start
        receipt.decoders[outcome["decoder"]] = receipt.decoders.get(outcome["decoder"], 0) + 1
        if reason := outcome["fallback_reason"]:
            receipt.fallbacks[reason] = receipt.fallbacks.get(reason, 0) + 1

    def commit(self, loading_seconds: Mapping[str, float], code: dict[str, str]) -> Receipt:
        """Publish the shard, its origins and its receipt.

        Args:
            loading_seconds: The time that each stage took, for the receipt.
            code: The digests of the user's functions, for the origins.
        """
        start, receipt, folder = time.perf_counter(), self._receipt, self._folder
        self._records.close()
        if self._layout.is_checked:
            receipt.seal = self._records.seal
        receipt.size_bytes = self._draft.seek(0, os.SEEK_END)
        self._draft.seek(0)
        receipt.sha256 = checksum(self._draft)
        if ShardLayout.read(folder) != self._layout:
            raise JobError(f"{folder} no longer holds this job, or this node cannot see it")
        folder.publish(self._draft, self._layout.shard_name(receipt.shard))
        if isinstance(self._records, pack.Writer):
            index = self._records.index(receipt.size_bytes)
            folder.write(index_name(receipt.shard), index)
            receipt.pack = self._records.totals() | {"index_sha256": checksum(io.BytesIO(index))}
        Origins(receipt.sha256, code, self._origins).write(folder, receipt.shard)
        self.write_seconds += time.perf_counter() - start
        receipt.seconds = dict(Counter(loading_seconds) + Counter({"write": self.write_seconds}))
        folder.write(receipt_name(receipt.shard), receipt.to_json())
        return receipt
