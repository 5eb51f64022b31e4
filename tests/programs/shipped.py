"""Streams a list with a root of archives and a table of bytes, and runs a job over Parquet."""

import json
import sys

import pyarrow.parquet as pq

from raypipe import ClipSpec, Job, read_shards, run, stream

parquet, archive, out = sys.argv[1:]
table = pq.read_table(parquet)
names = [video["path"] for video in table["video"].to_pylist()]
settings = {"clip": ClipSpec(frames=2, size=32, audio=None), "decoder": "cpu"}
for job in (Job(manifest=names, root=archive, **settings), Job(manifest=table, **settings)):
    (batch,) = batches = stream(job, 6, shuffle=False, actors_per_rank=1).iterator()
    batches.close()
    print("=>", json.dumps([key for key, ok in zip(batch["key"], batch["ok"], strict=True) if ok]))
# This job has its archive indexed on the cluster.
run(Job(manifest=archive, output=f"{out}-of-archive", **settings))
run(Job(manifest=parquet, output=out, **settings))
for one, other in zip(read_shards(out), read_shards(f"{out}-of-archive"), strict=True):
    assert one["video"].equal(other["video"])
print("=>", json.dumps([sample["key"] for sample in read_shards(out)]))
