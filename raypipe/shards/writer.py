"""Writes one shard and its receipt, each atomically and in that order."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from raypipe.errors import DecodeError, JobError
from raypipe.shards.formats import parquet, webdataset
from raypipe.shards.layout import Plan
from raypipe.shards.receipts import RECEIPTS, Receipt, checksum, receipt_name
from raypipe.shards.records import Record
from raypipe.storage.folder import Folder


def write_shard(
    folder: Folder,
    plan: Plan,
    schema: Any,
    receipt: Receipt,
    outcomes: Iterable[tuple[str, Record | DecodeError]],
) -> None:
    """Store (key, outcome) for each of the shard's rows, and complete and publish `receipt`.

    A shard whose rows all failed is written too, so that the numbering has no gaps.
    """
    decoders: Counter[str] = Counter()
    fallbacks: Counter[str] = Counter()
    start, waited_seconds = time.perf_counter(), 0.0

    def records() -> Iterator[Record]:
        nonlocal waited_seconds
        asked = time.perf_counter()
        for key, outcome in outcomes:
            waited_seconds += time.perf_counter() - asked
            if isinstance(outcome, DecodeError):
                receipt.failures.append(
                    {
                        "key": key,
                        "path": outcome.path,
                        "kind": outcome.kind,
                        "message": str(outcome),
                    }
                )
            else:
                decoders[outcome["decoder"]] += 1
                fallbacks.update(filter(None, [outcome["fallback_reason"]]))
                yield outcome
            asked = time.perf_counter()

    with folder.drafting() as draft:
        if plan.settings["format"] == "parquet":
            parquet.write(draft, records(), schema)
        else:
            webdataset.write(draft, records())
        receipt.size_bytes = draft.tell()
        draft.seek(0)
        receipt.sha256 = checksum(draft)
        if Plan.read(folder) != plan:
            raise JobError(f"{folder} no longer holds this job, or this node cannot see it")
        folder.publish(draft, plan.shard_name(receipt.shard))

    receipt.decoders, receipt.fallbacks = dict(decoders), dict(fallbacks)
    write_seconds = time.perf_counter() - start - waited_seconds
    receipt.seconds["write"] = receipt.seconds.get("write", 0) + write_seconds
    folder.write(f"{RECEIPTS}/{receipt_name(receipt.shard)}", receipt.to_json())
