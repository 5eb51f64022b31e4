"""Gathers the samples for `raypipe preview`, from shards or straight from a manifest."""

import itertools
from collections.abc import Iterator

from raypipe.cli.preview.page import render, spread
from raypipe.config import ClipSpec, Job
from raypipe.errors import DecodeError
from raypipe.sample import Sample
from raypipe.shards.output import Output
from raypipe.shards.reader import read_records
from raypipe.shards.receipts import describe_failure
from raypipe.shards.records import decode_record
from raypipe.shards.summary import summarise
from raypipe.worker.inputs import JobInput
from raypipe.worker.preflight import local_machine
from raypipe.worker.supervisor import run_in_children
from raypipe.worker.work import LoadClips


def preview_shards(output: Output, count: int) -> str:
    shards = sorted(shard for shard, receipt in output.finished.items() if receipt.ok)
    chosen = [shards[at] for at in spread(len(shards), count)]

    def samples() -> Iterator[Sample]:
        for at, shard in enumerate(chosen):
            records = read_records(output.folder, output.layout.shard_name(shard))
            share = len(range(at, count, len(chosen)))
            yield from map(decode_record, itertools.islice(records, share))

    clip = output.layout.settings.get("clip", {})
    return render(str(output.folder), summarise(output.report()), clip, samples(), output.failures)


def preview_pack(output: Output, job: Job, count: int) -> str:
    """Draw samples from a pack. What the user has not set is set to what the pack holds."""
    settings, given = output.layout.settings, job.clip.model_fields_set
    held = settings["clip"] | ({} if settings["pack"]["audio"] else {"audio": None})
    held["size"] = min(ClipSpec.model_fields["size"].default, settings["pack"]["short_side"])
    unset = {name: value for name, value in held.items() if name not in given}
    if settings["clip"]["frames"] == 0:
        unset["frames"] = 0
    return preview_manifest(
        job.model_copy(update={"clip": job.clip.model_copy(update=unset)}), count, output
    )


def preview_manifest(job: Job, count: int, pack: Output | None = None) -> str:
    inputs = JobInput.load(job)
    manifest = inputs.manifest
    chosen = inputs._replace(manifest=manifest.take(spread(len(manifest), count))).split()
    rows = chosen.take(spread(len(chosen), count)).rows()
    decoder = job.decoder if local_machine(job).gpus else "cpu"
    work = inputs.witnessed(LoadClips.of(job))
    outcomes = run_in_children(work, rows, job.timeout_seconds, decoder)
    failures = [
        describe_failure(row["key"], outcome)
        for row, outcome in zip(rows, outcomes, strict=True)
        if isinstance(outcome, DecodeError)
    ]
    samples = [each for each in outcomes if not isinstance(each, DecodeError)]
    summary = f"{len(rows):,} clips from {len(manifest):,} rows, of which {len(failures):,} failed"
    if pack:
        summary, failures = f"{summarise(pack.report())}\n{summary}", failures + pack.failures
    return render(job.manifest_name, summary, job.clip.model_dump(mode="json"), samples, failures)
