"""`run` and `pack`: a manifest in, shards out. Running a job again finishes it."""

import functools
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from raypipe.clips.chunks import chunk_seconds
from raypipe.config import ClipSpec, Job
from raypipe.config.pack import clip_settings_of_pack
from raypipe.decode.nvdec.driver import Machine
from raypipe.distributed import ray_private
from raypipe.distributed.batch.schema import choose_schema, schema_after
from raypipe.distributed.cluster import check_address, cluster_address, ray_session
from raypipe.distributed.indexing import indexer_for
from raypipe.errors import ConfigError, DecodeError, FailureBudgetError, JobError, printable
from raypipe.shards import append, lock, released, resume
from raypipe.shards.dataset_card import write_card
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import CARD_FILE, FAILURES_FILE, INDEX_FOLDER, Output, PackReport, Report
from raypipe.shards.progress import Progress
from raypipe.shards.records import RecordFormat
from raypipe.shards.summary import describe_bytes
from raypipe.storage import locations
from raypipe.storage.folder import Folder, open_folder
from raypipe.worker import preflight
from raypipe.worker.inputs import JobInput
from raypipe.worker.shared_disk import find_videos
from raypipe.worker.work import LoadClips, PackClips, Work

# Past its failure budget, a job with fewer rows than this to go still finishes them, so that
# the list of failures is complete.
_ROWS_WORTH_STOPPING_FOR = 100
_SHARD_ROWS_WORTH_A_TALLY = 8
_FAILURES_FILE_SECONDS = 60


def run(job: Job) -> Report:
    """Decode a manifest's clips into shards, or finish a job that was cut short.

    The job uses the Ray that this process is connected to, or else the cluster at its `address`.
    With neither, it starts a Ray on this machine and stops it at the end.

    Args:
        job: The manifest, what each sample holds, and the `output` folder for the shards. With
            `append`, rows whose keys the folder lacks go into new shards.

    Returns:
        The job's totals over all its runs.

    Raises:
        ConfigError: A setting, the manifest or the output folder cannot be used.
        FailureBudgetError: More than `max_failed` of the rows failed. Its `report` has the totals.
        JobError: A machine, the cluster or your own transform failed.
        GpuError: NVDEC was required, and cannot be used.
        OSError: A disk or a server failed.

    Example:
        ```python
        from raypipe import ClipSpec, Job, run

        report = run(Job(manifest="videos", output="eight-frames", clip=ClipSpec(frames=8)))
        print(report.ok, "samples and", report.failed, "failures")
        ```
    """
    return _run(job, is_pack=False)


def pack(job: Job) -> PackReport:
    """Encode each row once as a small video, or finish a pack that was cut short.

    The output folder is then a manifest, which is many times as fast to read. A pack is lossy.

    Args:
        job: The manifest, the `pack` settings, and the `output` folder.

    Returns:
        The job's totals over all its runs, with the pack's size and its loss.

    Raises:
        ConfigError: A setting, the manifest or the output folder cannot be used.
        FailureBudgetError: More than `max_failed` of the rows failed. Its `report` has the totals.
        JobError: A machine or the cluster failed.
        GpuError: NVDEC was required, and cannot be used.
        OSError: A disk or a server failed.

    Example:
        ```python
        from raypipe import ClipDataset, Job, pack

        report = pack(Job(manifest="videos", output="packed"))
        print(report.size_bytes, "bytes at", report.psnr_db, "dB")
        dataset = ClipDataset("packed")
        ```
    """
    if job.clip.frames == 0 and job.pack.audio is None:
        raise ConfigError("clip.frames: 0 with pack.audio: none leaves nothing to pack")
    clip = ClipSpec(audio="waveform", **clip_settings_of_pack(job.clip))
    job = job.without_classes().model_copy(update={"clip": clip, "split_seconds": None})
    report = _run(job, is_pack=True)
    assert isinstance(report, PackReport)
    return report


def _run(job: Job, is_pack: bool) -> Report:
    if job.output is None:
        raise ConfigError("output: is required to run a job")
    folder = open_folder(job.output)
    inputs = JobInput.load(job, indexer_for(job, locations.join(folder.location, INDEX_FOLDER)))
    resume.check_not_input(folder, inputs.manifest.columns["path"])
    inputs = _split_as_before(inputs, folder)
    layout = released.as_begun(job, folder, _layout_of(inputs, is_pack), inputs.manifest)
    output = resume.existing_output(job, folder, layout)
    if output is None or job.append or output.layout.appended or _shards_to_write(job, output):
        address = cluster_address(job.address)
        machine = preflight.local_machine(job) if address is None else None
        check_address(address)
        if output is None:  # A wrong root is then refused before the folder is made.
            find_videos(inputs.manifest.columns["path"], job.max_failed)
        resume.create(folder)
        with lock.exclusive(folder) as check_lock:
            # Another run may have changed the folder before this one held it.
            if (output := resume.existing_output(job, folder, layout)) is None:
                layout = layout.with_chunks(inputs.find_chunks(), job.shard_size)
                output = resume.start_afresh(folder, layout)
            output = _write_parts(inputs, output, machine, check_lock)
    else:
        output.update_failures_file()

    report = output.report()
    if _is_over_budget(job, report.failed, report.rows):
        if 2 * report.failures_by_kind.get("missing", 0) > report.failed:
            advice = "most are missing, so if you have only part of the videos, pass --max-failed 1"
            advice += ", and otherwise check the root and pass --retry-failed"
        else:
            advice = "run again with --retry-failed or a higher --max-failed"
        raise FailureBudgetError(
            f"{report.failed:,} of {report.rows:,} rows failed, over the limit of "
            f"{100 * job.max_failed:g}%; see {folder}/{FAILURES_FILE}; {advice}",
            report,
        )
    if report.pending:
        raise JobError(f"{report.pending:,} rows are not in {folder}; run the job again")
    return report


def _layout_of(inputs: JobInput, is_pack: bool) -> ShardLayout:
    if is_pack:
        return ShardLayout.of_pack(inputs.job, inputs.manifest)
    return ShardLayout.of(inputs.job, inputs.manifest, inputs.chunk_seconds)


def _split_as_before(inputs: JobInput, folder: Folder) -> JobInput:
    """`split_seconds: auto` depends on the number of rows, so an append goes by the first run's."""
    job = inputs.job
    earlier = None if job.overwrite else ShardLayout.read(folder)
    if earlier is None or not (job.append or earlier.appended):
        return inputs
    seconds = chunk_seconds(job.clip, job.split_seconds, earlier.manifest_rows)
    return inputs._replace(chunk_seconds=seconds)


def _write_parts(
    inputs: JobInput, output: Output, machine: Machine | None, check_lock: Callable[[], None]
) -> Output:
    """Finish what earlier runs began, append any new rows, and return the folder's new state."""
    job = inputs.job
    unfinished, new = append.match_rows(job, output, inputs.manifest)
    if job.read.classes is not None:
        append.record_classes(output.folder, inputs.manifest)
    try:
        for part, rows in unfinished:
            _write_shards(inputs._replace(manifest=rows), output, part, machine, check_lock)
        if new and not output.pending:
            inputs = inputs._replace(manifest=new)
            # What could refuse these rows comes first, as a recorded part has to be finished.
            find_videos(new.columns["path"], job.max_failed)
            schema_after(output, output.layout.shard_count, new, RecordFormat.of(job))
            part = _layout_of(inputs, output.layout.is_pack)
            part = part.with_chunks(inputs.find_chunks(), job.shard_size)
            output = append.add_part(output, part, new)
            _write_shards(inputs, output, output.layout.parts[-1], machine, check_lock)
    finally:
        _tidy(output)
    # What is in the folder counts, not what the actors have reported.
    output = Output(output.folder, output.layout)
    output.update_failures_file()
    write_card(output)
    output.folder.clear_drafts()
    return output


def _is_over_budget(job: Job, failed: int, rows: int) -> bool:
    return failed / rows > job.max_failed


def _late_long_videos(inputs: JobInput, output: Output) -> dict[str, DecodeError]:
    """Refuse failed rows that can be read by now, but need chunks that the layout lacks."""
    if not inputs.job.retry_failed or inputs.chunk_seconds is None:
        return {}
    keys = {failure["key"] for failure in output.failures}
    numbers = [at for at, key in enumerate(inputs.manifest.columns["key"]) if key in keys]
    failed = inputs.manifest.take(numbers)
    rows = [failed.row(at) for at, _ in inputs._replace(manifest=failed).find_chunks()]
    cause = "it needs splitting, and could not be read when this job began; give it its own job"
    return {row["key"]: DecodeError("too-large", row["path"], cause) for row in rows}


def _tidy(output: Output) -> None:
    if not isinstance(sys.exception(), OSError):
        with suppress(OSError):  # the cause of the stop matters more, and a rerun writes it
            output.update_failures_file()
    output.folder.clear_drafts()


def _shards_to_write(job: Job, output: Output) -> list[int]:
    failed = [shard for shard, receipt in output.finished.items() if receipt.failures]
    if job.retry_failed:
        return sorted(failed + output.pending)
    return [] if _should_stop(job, output) else output.pending


def _should_stop(job: Job, output: Output) -> bool:
    receipts, rows = output.finished.values(), output.layout.total_rows
    failed = sum(len(receipt.failures) for receipt in receipts)
    pending = rows - sum(receipt.rows for receipt in receipts)
    return _is_over_budget(job, failed, rows) and pending > _ROWS_WORTH_STOPPING_FOR


def _write_shards(
    inputs: JobInput,
    output: Output,
    part: ShardLayout,
    machine: Machine | None,
    check_lock: Callable[[], None],
) -> None:
    def say(message: str) -> None:
        if job.progress:
            print(printable(message), file=sys.stderr, flush=True)

    job, folder, layout = inputs.job, output.folder, output.layout
    if not (shards := [each for each in _shards_to_write(job, output) if each in part.shards]):
        return
    videos = find_videos(inputs.manifest.columns["path"], job.max_failed)
    refused, manifest = _late_long_videos(inputs, output), inputs.split(part.chunks)
    if part.chunks:
        seconds = inputs.chunk_seconds
        say(f"{len(part.chunks):,} long videos are split into chunks of {seconds:g} s")
    stored_as = RecordFormat.of(job)
    size_bytes = None if layout.is_pack else preflight.sample_bytes(job.clip, stored_as)
    expected = f", about {describe_bytes(size_bytes * part.rows)}" if size_bytes else ""
    finished = len(output.finished.keys() & part.shards)
    done = f" ({finished:,} finished already)" if finished else ""
    more = " more" if part.first_shard else ""
    say(f"{part.rows:,}{more} clips into {len(part.shards):,} shards{done}{expected}, in {folder}")
    folder.clear_drafts()
    folder.remove(CARD_FILE)  # If this run were killed, the card would leave its shards out.
    output.forget(list(output.damaged))

    with ray_session(job, machine), ExitStack() as stack:
        # These import Ray, which reads its settings then, so they come after `ray_session`.
        from raypipe.distributed.actor import WorkerConfig
        from raypipe.distributed.batch import pool, sizing
        from raypipe.distributed.batch.actor import Destination, ShardActor, Task

        earlier = released.reusable_receipts(output, inputs.manifest).get
        tasks = [Task.of(at, manifest.take(part.rows_of(at)), earlier(at)) for at in shards]
        size = sizing.size_pool(job, machine, len(tasks), say)
        say(size.describe())
        work: Work = LoadClips.of(job, stored_as)
        if layout.is_pack:
            work = PackClips(job.clip, job.pack, folder.scratch_folder())
        config = WorkerConfig.of(job, work, size.placement, videos)
        if machine:
            ray_private.skip_helper_actors(stack)
        schema = choose_schema(output, part, manifest, stored_as, size, config)
        destination = Destination(folder, layout, schema, folder.create_marker(), refused)
        is_wanted = job.progress or size.placement != "cpu"  # It also tells of a missing driver.
        has_tally = is_wanted and part.settings["shard_size"] > _SHARD_ROWS_WORTH_A_TALLY
        tally = pool.start_tally() if has_tally else None

        clips = {task.shard: task.clips for task in tasks}
        retrying = {task.shard for task in tasks if task.earlier}
        unfinished = functools.partial(pool.read_tally, tally)
        progress = stack.enter_context(Progress(sum(clips.values()), job.progress, unfinished))
        receipts = pool.run_tasks(tasks, size, ShardActor, config, destination, tally, tally=tally)
        listed_at = time.monotonic()
        for receipt in stack.enter_context(closing(receipts)):
            check_lock()
            output.finished[receipt.shard] = receipt
            retrying.discard(receipt.shard)
            progress.finish_shard(receipt.shard, clips[receipt.shard], len(receipt.failures))
            if not size_bytes and receipt.ok:
                size_bytes = receipt.size_bytes // receipt.ok
                total = describe_bytes(size_bytes * part.rows)
                progress.say(f"Going by the first shard, the output will be about {total}")
            if time.monotonic() - listed_at > _FAILURES_FILE_SECONDS:
                listed_at = time.monotonic()
                output.update_failures_file()
            if receipt.failures and not retrying and _should_stop(job, output):
                break
