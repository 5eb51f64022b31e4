"""A job from start to end: a manifest in, shards out. Running a job again finishes it."""

import sys
from collections.abc import Callable
from contextlib import suppress

from raypipe.clips.chunks import Chunking
from raypipe.config import Job
from raypipe.config.pack import clip_of_pack, clip_settings_of_pack
from raypipe.errors import ConfigError, FailureBudgetError, JobError, warn
from raypipe.failures import is_over_budget
from raypipe.job import append, lock, resume
from raypipe.job.changes import Changes, find_changes
from raypipe.job.inputs import JobInput
from raypipe.job.layout import in_format_of, layout_of_pack, layout_of_run, with_chunks
from raypipe.job.part_writer import PartWriter, has_used_nvdec, shards_to_write
from raypipe.job.progress import stage
from raypipe.job.released_settings import (
    has_released_defaults,
    names_audio_files,
    refuse_array_cells,
    with_own_sound,
    with_released_defaults,
)
from raypipe.job.report import PackReport, Report, report_of
from raypipe.job.schema import schema_after
from raypipe.manifest import Manifest
from raypipe.shards.dataset_card import write_card
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import FAILURES_FILE, INDEX_FOLDER, Output
from raypipe.shards.records import RecordFormat
from raypipe.storage import locations
from raypipe.storage.folder import open_folder
from raypipe.worker.executor import Executor


def run_job(job: Job, executor: Executor) -> Report:
    """Do what `raypipe.run` describes, on any executor."""
    if job.frame_format == "jpeg" and job.clip.bit_depth != 8:
        raise ConfigError("JPEG frames have 8 bits, so clip.bit_depth: 16 needs frame_format: raw")
    return _run(job, executor, is_pack=False)


def pack_job(job: Job, executor: Executor) -> PackReport:
    """Do what `raypipe.pack` describes, on any executor."""
    if job.clip.frames == 0 and job.pack.audio is None:
        raise ConfigError("clip.frames: 0 with pack.audio: none leaves nothing to pack")
    if job.clip.bit_depth != 8:
        raise ConfigError("clip.bit_depth: a pack holds only 8 bits; `run` writes shards with 16")
    settings = clip_settings_of_pack(job.clip)
    # From here on, the clip's setting stands for both.
    settings["tone_map"] = job.clip.tone_map and job.pack.tone_map
    if "tone_map" not in job.clip.model_fields_set | job.pack.model_fields_set:
        del settings["tone_map"]  # A pack that an earlier release began has another default.
    clip = clip_of_pack(settings)
    job = job.without_classes().model_copy(update={"clip": clip, "split_seconds": None})
    report = _run(job, executor, is_pack=True)
    assert isinstance(report, PackReport)
    return report


def _run(job: Job, executor: Executor, is_pack: bool) -> Report:
    if job.output is None:
        raise ConfigError("output: is required to run a job")
    folder = open_folder(job.output)
    index_dir = locations.join(folder.location, INDEX_FOLDER)
    with stage("Reading the manifest", job.progress):
        inputs = JobInput.load(job, executor.index_builder(), index_dir)
    resume.check_not_input(folder, inputs)
    earlier = resume.earlier_layout(job, folder)
    if earlier and (job.append or earlier.appended):
        # `split_seconds: auto` depends on the number of rows, so an append goes by the first run's.
        chunking = Chunking.of(job.clip, job.split_seconds, earlier.manifest_rows)
        inputs = inputs._replace(chunking=chunking)
    if earlier and has_released_defaults(earlier):
        if names_audio_files(job, inputs.manifest):
            plain = JobInput.load(job, executor.index_builder(), index_dir, separate_audio=False)
            inputs = inputs.with_rows(with_own_sound(job, plain.manifest))
        inputs = inputs._replace(job=with_released_defaults(inputs.job))
    layout = _layout_of(inputs, is_pack)
    if earlier:
        inputs, layout = resume.as_it_began(inputs, layout, earlier)

    output = resume.existing_output(job, folder, layout)
    if output is not None and _has_nothing_to_do(job, output):
        _changes_to_redo(inputs, output, inputs.manifest)
        output.update_failures_file()
        return _final_report(job, output)

    if output is not None and has_released_defaults(output.layout):
        if is_pack:
            refuse_array_cells(job, inputs.manifest)
        warn(
            f"an earlier release began {folder}, so it goes on as it began: HDR is not "
            "tone-mapped, and stereo that cancels is silent; --overwrite starts afresh"
        )
    if inputs.is_faster_on_cpu and not has_used_nvdec(output):
        executor.keep_to_cpu("it is faster than NVDEC on a pack")
    executor.check()
    if output is None:
        inputs.find_videos()  # A wrong root is then refused before the folder is made.
    resume.create(folder)
    with lock.exclusive(folder) as check_lock:
        # Another run may have changed the folder before this one held it.
        output = resume.existing_output(job, folder, layout)
        is_new = output is None
        if output is None:
            layout = _with_measured_chunks(layout, inputs)
            output = resume.start_afresh(folder, layout, inputs.manifest)
        output = _write_parts(inputs, output, executor, check_lock, is_new)
    return _final_report(job, output)


def _layout_of(inputs: JobInput, is_pack: bool) -> ShardLayout:
    if is_pack:
        return layout_of_pack(inputs.job, inputs.manifest)
    return layout_of_run(inputs.job, inputs.manifest, inputs.chunking)


def _with_measured_chunks(layout: ShardLayout, inputs: JobInput) -> ShardLayout:
    with stage("Measuring the videos, to split the long ones", inputs.job.progress):
        return with_chunks(layout, inputs.survey().chunks, inputs.job.shard_size)


def _has_nothing_to_do(job: Job, output: Output) -> bool:
    if job.append or job.redo_changed or output.layout.appended:
        return False  # Only comparing the rows tells, and that needs the folder's lock.
    return not shards_to_write(job, output)


def _changes_to_redo(inputs: JobInput, output: Output, rows: Manifest) -> Changes:
    """Return what has changed under the finished shards, or refuse it if it is not to be redone."""
    with stage("Checking the finished shards for changes", inputs.job.progress):
        changes = find_changes(output, rows, inputs.job.clip, inputs.store_health)
    if not inputs.job.redo_changed:
        changes.refuse(output)
    return changes


def _final_report(job: Job, output: Output) -> Report:
    """Return the report of a job that has ended well, and raise for any other."""
    report = report_of(output)
    if is_over_budget(report.failed, report.rows, job.max_failed):
        advice = "run again with --retry-failed or a higher --max-failed"
        if 2 * report.failures_by_kind.get("missing", 0) > report.failed:
            advice = (
                "most are missing, so if you have only part of the videos, pass --max-failed 1, "
                "and otherwise check the root and pass --retry-failed"
            )
        raise FailureBudgetError(
            f"{report.failed:,} of {report.rows:,} rows failed, over the limit of "
            f"{100 * job.max_failed:g}%; see {output.folder}/{FAILURES_FILE}; {advice}",
            report,
        )
    if report.pending:
        raise JobError(f"{report.pending:,} rows are not in {output.folder}; run the job again")
    return report


def _write_parts(
    inputs: JobInput,
    output: Output,
    executor: Executor,
    check_lock: Callable[[], None],
    is_new: bool,
) -> Output:
    """Finish what earlier runs began, append any new rows, and return the folder's new state."""
    known = append.KnownRows(inputs.job, output, inputs.manifest)
    changes = _changes_to_redo(inputs, output, known.manifest)
    unfinished, new_rows = known.match(changes.shards)
    if inputs.job.read.classes is not None:
        append.record_classes(output.folder, inputs.manifest)
    try:
        for part, rows in unfinished:
            writer = PartWriter(inputs.with_rows(rows), output, part, check_lock, changes, is_new)
            writer.write(executor)
        if new_rows and not output.pending:
            new_inputs = inputs.with_rows(new_rows)
            output = _add_part(new_inputs, output)
            part = output.layout.parts[-1]
            PartWriter(new_inputs, output, part, check_lock, Changes(), True).write(executor)
    finally:
        # After a failure of the storage, writing to it would only delay the error.
        if not isinstance(sys.exception(), OSError):
            with suppress(OSError):  # The cause of the stop matters more, and a rerun writes it.
                output.update_failures_file()
        output.folder.clear_drafts()
    # What is in the folder counts, not what the workers have reported.
    output = Output(output.folder, output.layout)
    output.update_failures_file()
    write_card(output)
    output.folder.clear_drafts()
    return output


def _add_part(inputs: JobInput, output: Output) -> Output:
    # What could refuse these rows comes first, as a recorded part has to be finished.
    inputs.find_videos()
    schema_after(output, output.layout.shard_count, inputs.manifest, RecordFormat.of(inputs.job))
    part = in_format_of(output.layout, _layout_of(inputs, output.layout.is_pack), inputs.manifest)
    part = _with_measured_chunks(part, inputs)
    return append.add_part(output, part, inputs.manifest)
