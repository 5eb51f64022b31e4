"""`run`: a manifest in, shards out. Running a job again finishes it."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress

from raypipe.columns import Manifest
from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine
from raypipe.distributed import preflight
from raypipe.distributed.cluster import cluster_address, ray_session
from raypipe.distributed.progress import Counts, Progress
from raypipe.errors import ConfigError, FailureBudgetError, JobError
from raypipe.manifest import load_manifest
from raypipe.shards import lock
from raypipe.shards.output import FAILURES_FILE, Output, Report, own_files
from raypipe.shards.plan import PLAN_FILE, Plan
from raypipe.storage.folder import Folder, LocalFolder, open_folder
from raypipe.summary import describe_bytes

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
    manifest = load_manifest(job.manifest, job.root, job.read, audio_files=job.clip.frames == 0)
    preflight.check_settings(job, manifest)
    folder, plan = open_folder(job.output), Plan.of(job, manifest)
    output = _existing_output(job, folder, plan)
    if output is None or _shards_to_write(job, output):
        address = cluster_address(job)
        machine = preflight.local_machine(job) if address is None else None
        preflight.check_address(address)
        source_folder = preflight.find_videos(job, manifest)
        _create(folder)
        with lock.exclusive(folder) as check_lock:
            # Another run may have changed the folder before this one held it.
            output = _existing_output(job, folder, plan) or _start_afresh(folder, plan)
            try:
                _write_shards(job, manifest, output, machine, source_folder, check_lock)
            finally:
                _tidy(output)
            output = Output(folder, plan)  # what counts is what is there, not what was reported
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


def _existing_output(job: Job, folder: Folder, plan: Plan) -> Output | None:
    """The folder's state if this job can go on in it, and None if it must start afresh."""
    if isinstance(folder, LocalFolder) and os.path.isfile(folder.location):
        raise ConfigError(f"{folder} is a file; the output must be a folder")
    if PLAN_FILE not in (names := own_files(folder)):
        if names:
            raise ConfigError(f"{folder} holds {names[0]}, which is not raypipe's; use another")
        return None
    if job.overwrite or set(names) <= {PLAN_FILE, FAILURES_FILE}:  # then there is nothing to lose
        return None
    earlier = Plan.read(folder) or plan
    if differences := plan.differences_from(earlier):
        raise ConfigError(
            f"{folder} holds another job: {'; '.join(differences)}. "
            "Use another folder, or --overwrite"
        )
    output = Output(folder, plan, checksums="suspect")
    output.clear_marks(list(output.finished))
    return output


def _create(folder: Folder) -> None:
    if isinstance(folder, LocalFolder):
        try:
            os.makedirs(folder.location, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise ConfigError(f"cannot create {folder}: {error.strerror}") from None


def _start_afresh(folder: Folder, plan: Plan) -> Output:
    for name in own_files(folder):
        folder.remove(name)
    folder.write(PLAN_FILE, plan.to_json())
    return Output(folder, plan)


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
    source_folder: str | None,
    check_lock: Callable[[], None],
) -> None:
    def say(message: str) -> None:
        if job.progress:
            print(message, file=sys.stderr, flush=True)

    folder, plan = output.folder, output.plan
    if not (shards := _shards_to_write(job, output)):
        return
    size_bytes = preflight.sample_bytes(job)
    expected = f", about {describe_bytes(size_bytes * plan.rows)}" if size_bytes else ""
    done = f" ({len(output.finished):,} finished already)" if output.finished else ""
    say(f"{plan.rows:,} clips into {plan.shard_count:,} shards{done}{expected}, in {folder}")
    folder.clear_drafts()
    output.forget(list(output.damaged))

    with ray_session(job, machine.gpus if machine else 0):
        # Only now, as Ray reads its settings when it is imported.
        import ray.cloudpickle

        from raypipe.distributed import actor, pool
        from raypipe.shards.parquet import schema_for

        tasks = [
            actor.Task.of(shard, manifest.part(plan.row_slice(shard)), output.finished.get(shard))
            for shard in shards
        ]
        actors = pool.size_pool(job, machine, len(tasks))
        where = "NVDEC" if actors.decoder == "nvdec" else "the CPU"
        say(f"Decoding on {where} ({actors.reason}); actors: {actors.actors}")
        assignment = actor.Assignment(
            folder,
            plan,
            schema_for(manifest, plan.settings) if job.format == "parquet" else None,
            ray.cloudpickle.dumps((job.clip, actors.decoder, plan.settings)),
            job.timeout_seconds,
            source_folder,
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
