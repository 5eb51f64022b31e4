"""A job from start to end: a manifest in, shards out. Running a job again finishes it."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

from raypipe.clips.chunks import Chunking
from raypipe.config import ClipSpec, Job
from raypipe.config.pack import clip_settings_of_pack
from raypipe.errors import ConfigError, DecodeError, FailureBudgetError, JobError, printable
from raypipe.failures import is_over_budget
from raypipe.job import append, lock, preflight, resume
from raypipe.job.inputs import JobInput
from raypipe.job.layout import layout_of_pack, layout_of_run, with_chunks
from raypipe.job.progress import FallbackWatch, Progress
from raypipe.job.report import PackReport, Report, describe_bytes, report_of
from raypipe.job.schema import choose_schema, schema_after
from raypipe.job.shard_task import WriteShard
from raypipe.shards.dataset_card import write_card
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import CARD_FILE, FAILURES_FILE, INDEX_FOLDER, Output
from raypipe.shards.receipts import Receipt
from raypipe.shards.records import RecordFormat
from raypipe.storage import locations
from raypipe.storage.folder import Folder, open_folder
from raypipe.worker.executor import Assignment, Executor, Pool, Task
from raypipe.worker.work import LoadClips, PackClips, Work

# Past its failure budget, a job with fewer rows than this to go still finishes them, so that
# the list of failures is complete.
_ROWS_WORTH_STOPPING_FOR = 100
# The progress bar moves smoothly enough with the receipts of shards that are this short.
_SHORT_SHARD_ROWS = 8
_FAILURES_FILE_SECONDS = 60


def run_job(job: Job, executor: Executor) -> Report:
    """Do what `raypipe.run` describes, on any executor."""
    return _run(job, executor, is_pack=False)


def pack_job(job: Job, executor: Executor) -> PackReport:
    """Do what `raypipe.pack` describes, on any executor."""
    if job.clip.frames == 0 and job.pack.audio is None:
        raise ConfigError("clip.frames: 0 with pack.audio: none leaves nothing to pack")
    clip = ClipSpec(audio="waveform", **clip_settings_of_pack(job.clip))
    job = job.without_classes().model_copy(update={"clip": clip, "split_seconds": None})
    report = _run(job, executor, is_pack=True)
    assert isinstance(report, PackReport)
    return report


def _run(job: Job, executor: Executor, is_pack: bool) -> Report:
    if job.output is None:
        raise ConfigError("output: is required to run a job")
    folder = open_folder(job.output)
    index_dir = locations.join(folder.location, INDEX_FOLDER)
    inputs = JobInput.load(job, executor.index_builder(), index_dir)
    resume.check_not_input(folder, inputs.manifest.columns["path"])
    inputs = _with_earlier_chunking(inputs, folder)
    layout = resume.with_earlier_hash(job, folder, _layout_of(inputs, is_pack), inputs.manifest)

    output = resume.existing_output(job, folder, layout)
    if output is not None and _has_nothing_to_do(job, output):
        output.update_failures_file()
        return _final_report(job, output)

    if inputs.is_faster_on_cpu and not _has_used_nvdec(output):
        executor.keep_to_cpu("it is faster than NVDEC on a pack")
    executor.check()
    if output is None:
        inputs.find_videos()  # A wrong root is then refused before the folder is made.
    resume.create(folder)
    with lock.exclusive(folder) as check_lock:
        # Another run may have changed the folder before this one held it.
        output = resume.existing_output(job, folder, layout)
        if output is None:
            layout = with_chunks(layout, inputs.survey().chunks, job.shard_size)
            output = resume.start_afresh(folder, layout)
        output = _write_parts(inputs, output, executor, check_lock)
    return _final_report(job, output)


def _layout_of(inputs: JobInput, is_pack: bool) -> ShardLayout:
    if is_pack:
        return layout_of_pack(inputs.job, inputs.manifest)
    return layout_of_run(inputs.job, inputs.manifest, inputs.chunking)


def _with_earlier_chunking(inputs: JobInput, folder: Folder) -> JobInput:
    """`split_seconds: auto` depends on the number of rows, so an append goes by the first run's."""
    job = inputs.job
    earlier = resume.earlier_layout(job, folder)
    if earlier is None or not (job.append or earlier.appended):
        return inputs
    return inputs._replace(chunking=Chunking.of(job.clip, job.split_seconds, earlier.manifest_rows))


def _has_used_nvdec(output: Output | None) -> bool:
    """The two decoders' pixels differ a little, so an output goes on as it began."""
    return output is not None and any("nvdec" in e.decoders for e in output.finished.values())


def _has_nothing_to_do(job: Job, output: Output) -> bool:
    if job.append or output.layout.appended:
        return False  # Only matching the rows tells, and that needs the folder's lock.
    return not _shards_to_write(job, output)


def _shards_to_write(job: Job, output: Output) -> list[int]:
    if job.retry_failed:
        failed = [shard for shard, receipt in output.finished.items() if receipt.failures]
        return sorted(failed + output.pending)
    if _should_stop(job, output):
        return []
    return output.pending


def _should_stop(job: Job, output: Output) -> bool:
    failed = sum(len(receipt.failures) for receipt in output.finished.values())
    if not is_over_budget(failed, output.layout.total_rows, job.max_failed):
        return False
    return output.pending_rows > _ROWS_WORTH_STOPPING_FOR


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
    inputs: JobInput, output: Output, executor: Executor, check_lock: Callable[[], None]
) -> Output:
    """Finish what earlier runs began, append any new rows, and return the folder's new state."""
    unfinished, new_rows = append.match_rows(inputs.job, output, inputs.manifest)
    if inputs.job.read.classes is not None:
        append.record_classes(output.folder, inputs.manifest)
    try:
        for part, rows in unfinished:
            _PartWriter(inputs.with_rows(rows), output, part, check_lock).write(executor)
        if new_rows and not output.pending:
            new_inputs = inputs.with_rows(new_rows)
            output = _add_part(new_inputs, output)
            _PartWriter(new_inputs, output, output.layout.parts[-1], check_lock).write(executor)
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
    part = _layout_of(inputs, output.layout.is_pack)
    part = with_chunks(part, inputs.survey().chunks, inputs.job.shard_size)
    return append.add_part(output, part, inputs.manifest)


@dataclass
class _PartWriter:
    """Writes the shards that one part of an output still needs. `inputs` has that part's rows."""

    inputs: JobInput
    output: Output
    part: ShardLayout
    check_lock: Callable[[], None]

    def write(self, executor: Executor) -> None:
        job = self.inputs.job
        folder = self.output.folder
        shards = [each for each in _shards_to_write(job, self.output) if each in self.part.shards]
        if not shards:
            return
        setup = self.inputs.worker_setup(self.inputs.find_videos())
        refused = self._late_long_videos()
        rows = self.inputs.split(self.part.chunks)
        self._announce()
        folder.clear_drafts()
        folder.remove(CARD_FILE)  # If this run were killed, the card would leave its shards out.
        self.output.forget(list(self.output.damaged))

        earlier = resume.reusable_receipts(self.output, self.inputs.manifest)
        tasks = []
        for shard in shards:
            tasks.append(Task.of(shard, rows.take(self.part.rows_of(shard)), earlier.get(shard)))
        stored_as = RecordFormat.of(job)
        work: Work = replace(
            LoadClips.of(job, stored_as),
            keeps_packs_on_nvdec=self.inputs.is_faster_on_cpu and _has_used_nvdec(self.output),
        )
        if self.part.is_pack:
            work = PackClips(job.clip, job.pack, folder.scratch_folder())

        with executor.start(len(tasks), self._say) as pool:
            self._say(pool.description)
            schema = choose_schema(self.output, self.part, rows, stored_as, pool, work, setup)
            write_shard = WriteShard(
                folder, self.output.layout, schema, folder.create_marker(), refused
            )
            self._collect_receipts(pool, Assignment(write_shard, work, setup), tasks)

    def _collect_receipts(
        self, pool: Pool, assignment: Assignment[Receipt], tasks: list[Task]
    ) -> None:
        """Run the tasks until they are all done, or until the failures are past their budget."""
        job = self.inputs.job
        clips_by_shard = {task.number: task.clips for task in tasks}
        clips = sum(clips_by_shard.values())
        # Their earlier failures still count, so the budget cannot be judged until these are done.
        retrying = {task.number for task in tasks if task.earlier}
        fallbacks = FallbackWatch(clips, pool.warn_once)
        has_told_size = self._sample_bytes() is not None
        has_long_shards = self.part.settings["shard_size"] > _SHORT_SHARD_ROWS
        listed_at = time.monotonic()

        with ExitStack() as stack:
            progress = stack.enter_context(Progress(clips, job.progress, pool.unfinished_counts))
            receipts = pool.map(assignment, tasks, reports_progress=has_long_shards)
            for receipt in stack.enter_context(closing(receipts)):
                self.check_lock()
                shard = receipt.shard
                self.output.finished[shard] = receipt
                retrying.discard(shard)
                fallbacks.count(receipt)
                progress.finish_task(shard, clips_by_shard[shard], len(receipt.failures))
                if receipt.ok and not has_told_size:
                    has_told_size = True
                    total = describe_bytes(receipt.size_bytes // receipt.ok * self.part.rows)
                    progress.say(f"Going by the first shard, the output will be about {total}")
                if time.monotonic() - listed_at > _FAILURES_FILE_SECONDS:
                    listed_at = time.monotonic()
                    self.output.update_failures_file()
                if receipt.failures and not retrying and _should_stop(job, self.output):
                    return

    def _late_long_videos(self) -> dict[str, DecodeError]:
        """Refuse failed rows that can be read by now, but need chunks that the layout lacks."""
        if not self.inputs.job.retry_failed or self.inputs.chunking is None:
            return {}
        manifest = self.inputs.manifest
        failed_keys = {failure["key"] for failure in self.output.failures}
        numbers = [at for at, key in enumerate(manifest.columns["key"]) if key in failed_keys]
        failed = manifest.take(numbers)
        cause = "it needs splitting, and could not be read when this job began; give it its own job"
        refused = {}
        for number, _ in self.inputs.with_rows(failed).survey().chunks:
            row = failed.row(number)
            refused[row["key"]] = DecodeError("too-large", row["path"], cause)
        return refused

    def _sample_bytes(self) -> int | None:
        """Return a stored sample's size, if the settings alone decide it."""
        if self.part.is_pack:
            return None
        return preflight.sample_bytes(self.inputs.job.clip, RecordFormat.of(self.inputs.job))

    def _announce(self) -> None:
        part = self.part
        if part.chunks and self.inputs.chunking:
            seconds = self.inputs.chunking.seconds
            self._say(f"{len(part.chunks):,} long videos are split into chunks of {seconds:g} s")
        clips = "more clips" if part.first_shard else "clips"
        line = f"{part.rows:,} {clips} into {len(part.shards):,} shards"
        if finished := len(self.output.finished.keys() & part.shards):
            line += f" ({finished:,} finished already)"
        if sample_bytes := self._sample_bytes():
            line += f", about {describe_bytes(sample_bytes * part.rows)}"
        self._say(f"{line}, in {self.output.folder}")

    def _say(self, message: str) -> None:
        if self.inputs.job.progress:
            print(printable(message), file=sys.stderr, flush=True)
