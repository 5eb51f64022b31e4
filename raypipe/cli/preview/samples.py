"""Gathers the samples for `raypipe preview`, from shards or straight from a manifest."""

import itertools
from collections.abc import Iterator

from raypipe.cli.preview.page import render, spread
from raypipe.config import ClipSpec, Job
from raypipe.errors import DecodeError
from raypipe.job.inputs import JobInput
from raypipe.job.preflight import local_machine
from raypipe.job.report import report_of, summarise
from raypipe.sample import Sample
from raypipe.shards.output import Output
from raypipe.shards.reader import Shard
from raypipe.shards.receipts import describe_failure
from raypipe.worker.executor import LocalExecutor
from raypipe.worker.work import LoadClips


def preview_shards(output: Output, count: int) -> str:
    shards = sorted(shard for shard, receipt in output.finished.items() if receipt.ok)
    chosen = [shards[at] for at in spread(len(shards), count)]

    def samples() -> Iterator[Sample]:
        for at, shard in enumerate(chosen):
            name = output.layout.shard_name(shard)
            stored = Shard.of(output.folder, name, {}, output.finished[shard])
            share = len(range(at, count, len(chosen)))
            yield from itertools.islice(stored.samples(), share)

    clip = output.layout.settings.get("clip", {})
    summary = summarise(report_of(output))
    return render(str(output.folder), summary, clip, samples(), output.failures)


def job_for_pack(output: Output, job: Job) -> Job:
    """Return the job, with what the user has not set set to what the pack holds."""
    settings = output.layout.settings
    given = job.clip.model_fields_set
    held = settings["clip"] | ({} if settings["pack"]["audio"] else {"audio": None})
    held["size"] = min(ClipSpec.model_fields["size"].default, settings["pack"]["short_side"])
    unset = {name: value for name, value in held.items() if name not in given}
    if settings["clip"]["frames"] == 0:
        unset["frames"] = 0
    own = {name: getattr(job.clip, name) for name in given}
    if "sampler" in held and job.clip.sampler == "uniform":  # It holds only the listed frames.
        unset |= {"sampler": held["sampler"], "frames": None}
    return job.model_copy(update={"clip": ClipSpec(**own | unset)})


def preview_manifest(inputs: JobInput, count: int, pack: Output | None = None) -> str:
    job = inputs.job
    manifest = inputs.manifest
    chunks = inputs.with_rows(manifest.take(spread(len(manifest), count))).split()
    rows = chunks.take(spread(len(chunks), count))
    decoder = job.decoder if local_machine(job).gpus else "cpu"
    outcomes = LocalExecutor(decoder=decoder).outcomes(
        rows, LoadClips.of(job), inputs.worker_setup()
    )
    failures = [
        describe_failure(key, outcome)
        for key, outcome in zip(rows.columns["key"], outcomes, strict=True)
        if isinstance(outcome, DecodeError)
    ]
    samples = [each for each in outcomes if not isinstance(each, DecodeError)]
    summary = f"{len(rows):,} clips from {len(manifest):,} rows, of which {len(failures):,} failed"
    if pack:
        summary = f"{summarise(report_of(pack))}\n{summary}"
        failures += pack.failures
    return render(job.manifest_name, summary, job.clip.model_dump(mode="json"), samples, failures)
