"""The CPU time that every rank spends on a large list or pack before its first batch."""

import functools
import json
import os
import random
import statistics
import string
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.common import heading, row
from raypipe import ClipDataset, ClipSampler, ClipSpec, Job, read_manifest
from raypipe.job.run import pack_job
from raypipe.manifest import pack_index
from raypipe.storage.output_names import JOB_FILE, PACK_INDEX_FOLDER, index_name, shard_stem
from raypipe.synthetic import write_clip
from raypipe.worker.executor import LocalExecutor

_LIST_ROWS = 1_000_000
_PACK_ROWS = 200_000
_SHARD_ROWS = 256
_ROUNDS = 3
_LINKS_PER_FILE = 30_000
_PATHS = "path,label,split\n", "{video}_{start:06d}.mp4,{label},train\n"
_SPANS = "path,label,start,end\n", "{video}_{start:06d}.mp4,{label},{start}.5,{end}.5\n"
_VGGSOUND = "", "{video},{start},{label},train\n"
# Only a list of ids needs its files, whose folder is listed to find each one's extension.
_LISTS = {
    "paths and labels": (*_PATHS, _LIST_ROWS, 1),
    "paths and spans": (*_SPANS, _LIST_ROWS, 1),
    "VGGSound's ids": (*_VGGSOUND, _PACK_ROWS, _PACK_ROWS),
}


def write_list(path: Path, header: str, line: str, rows: int, files: int) -> None:
    """Only the first `files` rows have a video."""
    draw = random.Random(0)
    letters = string.ascii_letters + string.digits + "-_"
    path.parent.mkdir()
    with path.open("w") as file:
        file.write(header)
        for number in range(rows):
            video = "".join(draw.choices(letters, k=11))
            start = draw.randrange(600)
            label = f"sound number {draw.randrange(309)}"
            file.write(line.format(video=video, start=start, end=start + 10, label=label))
            if number < files:
                clip = path.with_name(f"clip{number // _LINKS_PER_FILE}")
                if not clip.exists():
                    write_clip(clip, seconds=0.2, height=32, width=32)
                os.link(clip, path.with_name(f"{video}_{start:06d}.mp4"))


def write_pack(scratch: Path, rows: int) -> Path:
    """Pack one shard, and repeat it under other keys."""
    write_clip(scratch / "clip.mp4", seconds=0.2, height=32, width=32)
    clip = {"path": str(scratch / "clip.mp4"), "split": "train"}
    listed = [clip | {"key": f"clip{at}", "label": f"sound {at}"} for at in range(_SHARD_ROWS)]
    pack = scratch / "pack"
    job = Job(manifest=listed, output=pack, shard_size=_SHARD_ROWS, progress=False)
    pack_job(job, LocalExecutor())

    index = (pack / index_name(0)).read_bytes()
    columns, shard_bytes = pack_index.decode_index(index)
    schema = pq.read_schema(pack / index_name(0))
    packed = [
        dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
    ]
    shards = rows // _SHARD_ROWS
    for shard in range(1, shards):
        renamed = [each | {"key": f"{each['key']}_{shard}"} for each in packed]
        index = pack_index.encode_index(renamed, schema, shard_bytes, is_checked=True)
        (pack / index_name(shard)).write_bytes(index)
        os.link(pack / f"{shard_stem(0)}.tar", pack / f"{shard_stem(shard)}.tar")
    layout = json.loads((pack / JOB_FILE).read_text())
    (pack / JOB_FILE).write_text(json.dumps(layout | {"rows": shards * _SHARD_ROWS}))
    return pack


def open_for_training(manifest: Path) -> object:
    sampler = ClipSampler(ClipDataset(manifest, ClipSpec()), 32)
    next(iter(sampler))
    return sampler


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    result = work()
    seconds = time.process_time() - began
    del result  # Freeing the rows is not part of opening them.
    return seconds


def compare(name: str, manifest: Path, read_table: Callable[[], pyarrow.Table]) -> None:
    ours = []
    theirs = []
    for _ in range(_ROUNDS):
        theirs.append(cpu_seconds(lambda: read_table().to_pylist()))
        ours.append(cpu_seconds(lambda: open_for_training(manifest)))
    ratio = statistics.median(own / other for own, other in zip(ours, theirs, strict=True))
    row(name, *(f"{statistics.median(each):.1f}" for each in (ours, theirs)), f"{ratio:.1f}")


def report(paths: list[str], scratch: Path) -> None:
    heading("CPU seconds to open", "`ClipDataset` and `ClipSampler`", "pyarrow, to rows", "Ratio")
    for number, (name, (header, line, rows, files)) in enumerate(_LISTS.items()):
        path = scratch / str(number) / "list.csv"
        write_list(path, header, line, rows, files)
        options = pyarrow.csv.ReadOptions(autogenerate_column_names=not header)
        read_list = functools.partial(pyarrow.csv.read_csv, path, options)
        compare(f"A list of {rows:,} rows: {name}", path, read_list)
    pack = write_pack(scratch, _PACK_ROWS)
    read_index = functools.partial(pq.read_table, pack / PACK_INDEX_FOLDER, ignore_prefixes=[])
    compare(f"A pack of {len(read_manifest(pack)):,} rows", pack, read_index)
