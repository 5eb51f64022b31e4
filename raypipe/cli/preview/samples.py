"""Gathers the samples for `raypipe preview`, from shards or straight from a manifest."""

import itertools
import pickle
from collections.abc import Iterator
from contextlib import closing

from raypipe.cli.preview.page import render, spread
from raypipe.clips.chunks import window_seconds
from raypipe.config import Job
from raypipe.errors import DecodeError
from raypipe.manifest import load_manifest
from raypipe.sample import Manifest, Sample
from raypipe.shards.output import Output
from raypipe.shards.reader import read_records
from raypipe.shards.records import decode_record
from raypipe.shards.summary import summarise
from raypipe.worker import preflight
from raypipe.worker.child import Request, Setup
from raypipe.worker.inputs import split_long_videos
from raypipe.worker.supervisor import Supervisor


def preview_shards(output: Output, count: int) -> str:
    plan = output.plan
    shards = sorted(shard for shard, receipt in output.finished.items() if receipt.ok)
    chosen = [shards[at] for at in spread(len(shards), count)]

    def samples() -> Iterator[Sample]:
        for at, shard in enumerate(chosen):
            records = read_records(output.folder, plan.shard_name(shard))
            yield from map(
                decode_record, itertools.islice(records, len(range(at, count, len(chosen))))
            )

    failures = [each for _, receipt in sorted(output.finished.items()) for each in receipt.failures]
    clip = plan.settings.get("clip", {})
    return render(str(output.folder), summarise(output.report()), clip, samples(), failures)


def preview_manifest(job: Job, count: int) -> str:
    manifest = load_manifest(job.manifest, job.root, job.read, audio_files=job.clip.frames == 0)
    preflight.check_settings(job, manifest)
    numbers = spread(len(manifest), count)
    part = Manifest(
        {name: [cells[at] for at in numbers] for name, cells in manifest.columns.items()}
    )
    part = split_long_videos(job, part, window_seconds(job, len(manifest)))
    rows = [part.row(at) for at in spread(len(part), count)]
    decoder = job.decoder if preflight.local_machine(job).gpus else "cpu"
    with closing(Supervisor(pickle.dumps(Setup(job, decoder)), job.timeout_seconds)) as child:
        outcomes = list(child.load(Request("sample", rows)))
    failures = [
        {"key": row["key"], "kind": outcome.kind, "message": str(outcome)}
        for row, outcome in zip(rows, outcomes, strict=True)
        if isinstance(outcome, DecodeError)
    ]
    samples = [each for each in outcomes if not isinstance(each, DecodeError)]
    summary = f"{len(rows):,} clips from {len(manifest):,} rows, of which {len(failures):,} failed"
    return render(job.manifest, summary, job.clip.model_dump(mode="json"), samples, failures)
