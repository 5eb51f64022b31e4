"""`run`: a manifest in, shards out. Running a job again finishes it."""

import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress

from raypipe.clips.chunks import split_rows, window_seconds
from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine
from raypipe.distributed.cluster import cluster_address, ray_session
from raypipe.errors import ConfigError, DecodeError, FailureBudgetError, JobError
from raypipe.manifest import load_manifest
from raypipe.sample import Manifest
from raypipe.shards import lock, resume
from raypipe.shards.layout import Plan
from raypipe.shards.output import FAILURES_FILE, Output, Report
from raypipe.shards.progress import Counts, Progress
from raypipe.shards.summary import describe_bytes
from raypipe.storage.folder import open_folder
from raypipe.worker import preflight
from raypipe.worker.inputs import find_windows
from raypipe.worker.shared_disk import LocalVideos

# Past its failure budget, a job with fewer rows than this to go still finishes them, so that
# the list of failures is complete.
_ROWS_WORTH_STOPPING_FOR = 100
_SHARD_ROWS_WORTH_A_TALLY = 8
_FAILURES_FILE_SECONDS = 60


def run(job: Job) -> Report:
    """Run a job, or finish one that was cut short, and return its totals.

    Raises `ConfigError` for a bad setting, `JobError` or `OSError` for a bad machine, and
    `FailureBudgetError`, which holds the report, if more than `max_failed` of the rows failed.
    """
    if job.output is None:
        raise ConfigError("output: is required to run a job")
    manifest = load_manifest(job.manifest, job.root, job.read, audio_files=job.clip.frames == 0)
    preflight.check_settings(job, manifest)
    folder = open_folder(job.output)
    plan = Plan.of(job, manifest, window_seconds(job, len(manifest)))
    output = resume.existing_output(job, folder, plan)
    if output is None or _shards_to_write(job, output):
        address = cluster_address(job)
        machine = preflight.local_machine(job) if address is None else None
        preflight.check_address(address)
        videos = preflight.find_videos(job, manifest)
        resume.create(folder)
        with lock.exclusive(folder) as check_lock:
            # Another run may have changed the folder before this one held it.
            output = resume.existing_output(job, folder, plan)
            output = output or resume.start_afresh(folder, _plan_windows(job, manifest, plan))
            try:
                _write_shards(job, manifest, output, machine, videos, check_lock)
            finally:
                _tidy(output)
            output = Output(folder, output.plan)  # what is there counts, not what was reported
            output.update_failures_file()
            folder.clear_drafts()
    else:
        output.update_failures_file()

    report = output.report()
    if _is_over_budget(job, report.failed, report.rows):
        raise FailureBudgetError(
            f"{report.failed:,} of {report.rows:,} rows failed, over the limit of "
            f"{100 * job.max_failed:g}%; see {folder}/{FAILURES_FILE}, then run again with "
            "--retry-failed or a higher --max-failed",
            report,
        )
    if report.pending:
        raise JobError(f"{report.pending:,} rows are not in {folder}; run the job again")
    return report


def _is_over_budget(job: Job, failed: int, rows: int) -> bool:
    return failed / rows > job.max_failed


def _plan_windows(job: Job, manifest: Manifest, plan: Plan) -> Plan:
    if (seconds := plan.settings["split_seconds"]) is None:
        return plan
    return plan.with_windows(find_windows(job, manifest.rows(), seconds), job)


def _late_long_videos(job: Job, manifest: Manifest, output: Output) -> dict[str, DecodeError]:
    """Failed rows that can be read by now, but need windows that the plan has no place for."""
    if not job.retry_failed or (seconds := output.plan.settings.get("split_seconds")) is None:
        return {}
    failed = {each["key"] for receipt in output.finished.values() for each in receipt.failures}
    rows = [row for row in manifest.rows() if row["key"] in failed]
    cause = "it needs splitting, and could not be read when this job began; give it its own job"
    return {
        rows[at]["key"]: DecodeError("too-large", rows[at]["path"], cause)
        for at, _ in find_windows(job, rows, seconds)
    }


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
    receipts = output.finished.values()
    failed = sum(len(receipt.failures) for receipt in receipts)
    pending = output.plan.rows - failed - sum(receipt.ok for receipt in receipts)
    return _is_over_budget(job, failed, output.plan.rows) and pending > _ROWS_WORTH_STOPPING_FOR


def _write_shards(
    job: Job,
    manifest: Manifest,
    output: Output,
    machine: Machine | None,
    videos: LocalVideos | None,
    check_lock: Callable[[], None],
) -> None:
    def say(message: str) -> None:
        if job.progress:
            print(message, file=sys.stderr, flush=True)

    folder, plan = output.folder, output.plan
    if not (shards := _shards_to_write(job, output)):
        return
    refused = _late_long_videos(job, manifest, output)
    if plan.windows:
        seconds = plan.settings["split_seconds"]
        say(f"{len(plan.windows):,} long videos are split into windows of {seconds:g} s")
        manifest = split_rows(manifest, plan.windows, seconds)
    size_bytes = preflight.sample_bytes(job)
    expected = f", about {describe_bytes(size_bytes * plan.rows)}" if size_bytes else ""
    done = f" ({len(output.finished):,} finished already)" if output.finished else ""
    say(f"{plan.rows:,} clips into {plan.shard_count:,} shards{done}{expected}, in {folder}")
    folder.clear_drafts()
    output.forget(list(output.damaged))

    with ray_session(job, machine):
        # Only now, as Ray reads its settings when it is imported.
        import ray

        from raypipe.distributed import actor as seat
        from raypipe.distributed import ray_private as one_node
        from raypipe.distributed.batch import actor, pool, sizing
        from raypipe.shards.formats.parquet import schema_for

        tasks = [
            actor.Task.of(shard, manifest.part(plan.row_slice(shard)), output.finished.get(shard))
            for shard in shards
        ]
        actors = sizing.size_pool(job, machine, len(tasks), say)
        say(actors.describe())
        assignment = actor.Assignment(
            folder,
            plan,
            schema_for(manifest, job) if job.format == "parquet" else None,
            seat.briefing_for(job, actors.seating),
            videos,
            folder.leave_witness(),
            refused,
        )
        has_tally = job.progress and plan.settings["shard_size"] > _SHARD_ROWS_WORTH_A_TALLY
        tally = pool.start_tally() if has_tally else None

        def unfinished() -> Counts:
            with suppress(ray.exceptions.RayError):  # the bar then moves a shard at a time
                return dict(ray.get(tally.counts.remote(), timeout=1)) if tally else {}
            return {}

        clips = {task.shard: task.clips for task in tasks}
        retrying = {task.shard for task in tasks if task.earlier}
        listed_at = time.monotonic()
        with (
            one_node.without_helper_actors() if machine else nullcontext(),
            Progress(sum(clips.values()), job.progress, unfinished) as progress,
            closing(pool.run_tasks(actors, assignment, tasks, tally, job.ray_logs)) as receipts,
        ):
            for receipt in receipts:
                check_lock()
                output.finished[receipt.shard] = receipt
                retrying.discard(receipt.shard)
                progress.finish_shard(receipt.shard, clips[receipt.shard], len(receipt.failures))
                if not size_bytes and receipt.ok:
                    size_bytes = receipt.size_bytes // receipt.ok
                    total = describe_bytes(size_bytes * plan.rows)
                    progress.say(f"Going by the first shard, the output will be about {total}")
                if time.monotonic() - listed_at > _FAILURES_FILE_SECONDS:
                    listed_at = time.monotonic()
                    output.update_failures_file()
                if receipt.failures and not retrying and _should_stop(job, output):
                    break
