"""Writes the shards that one part of an output still needs, and decides which those are."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from raypipe.clips.chunks import row_numbers_of_samples
from raypipe.clips.row_files import file_columns
from raypipe.config import Job
from raypipe.errors import ConfigError, DecodeError, printable
from raypipe.failures import is_over_budget
from raypipe.job import preflight, resume
from raypipe.job.changes import Changes, digests_of_code
from raypipe.job.inputs import JobInput
from raypipe.job.progress import FallbackWatch, Progress, stage
from raypipe.job.report import describe_bytes
from raypipe.job.schema import choose_schema
from raypipe.job.shard_task import ShardDetails, WriteShard
from raypipe.manifest import Manifest
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import CARD_FILE, Output
from raypipe.shards.receipts import Receipt
from raypipe.shards.records import RecordFormat
from raypipe.storage.stamps import stamp_of
from raypipe.worker.executor import Assignment, Executor, Pool, Task
from raypipe.worker.shared_disk import find_videos
from raypipe.worker.work import LoadClips, PackClips, Work

# Past its failure budget, a job with fewer rows than this to go still finishes them, so that
# the list of failures is complete.
_ROWS_WORTH_STOPPING_FOR = 100
# The progress bar moves smoothly enough with the receipts of shards that are this short.
_SHORT_SHARD_ROWS = 8
_FAILURES_FILE_SECONDS = 60


def has_used_nvdec(output: Output | None) -> bool:
    """The two decoders' pixels differ a little, so an output goes on as it began."""
    return output is not None and any("nvdec" in e.decoders for e in output.finished.values())


def shards_to_write(job: Job, output: Output) -> list[int]:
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


@dataclass
class PartWriter:
    inputs: JobInput
    """It has that part's rows."""
    output: Output
    part: ShardLayout
    check_lock: Callable[[], None]
    changes: Changes
    is_new: bool
    """Whether this very run has measured the part's long videos."""

    def write(self, executor: Executor) -> None:
        job = self.inputs.job
        folder = self.output.folder
        wanted = self.changes.shards.union(shards_to_write(job, self.output))
        shards = sorted(each for each in wanted if each in self.part.shards)
        if not shards:
            return
        rows = self.inputs.split(self.part.chunks)
        with stage("Dividing the rows into shards", job.progress):
            tasks, rows_to_load = self._tasks_for(shards, rows)
        # These come first, as the videos of the finished rows may have been deleted.
        paths = self.inputs.manifest.columns["path"]
        videos = find_videos([paths[at] for at in rows_to_load] + paths, job.max_failed)
        setup = self.inputs.worker_setup(videos)
        refused = self._rows_with_other_chunks(rows_to_load)
        self._announce()
        folder.clear_drafts()
        folder.remove(CARD_FILE)  # If this run were killed, the card would leave its shards out.
        self.output.mark_damaged()

        stored_as = RecordFormat.of(job)
        # Earlier releases gave NVDEC a pack's clips even among other rows.
        may_have_had_packs = self.inputs.is_faster_on_cpu or not self.part.is_checked
        work: Work = replace(
            LoadClips.of(job, stored_as),
            keeps_packs_on_nvdec=may_have_had_packs and has_used_nvdec(self.output),
        )
        if self.part.is_pack:
            work = PackClips(job.clip, job.pack, folder.scratch_folder())
        code = digests_of_code(job.clip)

        with executor.start(len(tasks), self._say) as pool:
            self._say(pool.description)
            with stage("Finding the columns' types", job.progress):
                schema = choose_schema(self.output, self.part, rows, stored_as, pool, work, setup)
            marker = folder.create_marker()
            write_shard = WriteShard(
                folder, self.output.layout, schema, marker, refused, code, file_columns(job.clip)
            )
            self._collect_receipts(pool, Assignment(write_shard, work, setup), tasks)

    def _tasks_for(self, shards: list[int], rows: Manifest) -> tuple[list[Task], list[int]]:
        """Return a task for each shard, and the numbers of the manifest's rows that those load."""
        manifest = self.inputs.manifest
        row_numbers = row_numbers_of_samples(len(manifest), self.part.chunks)
        reusable = resume.reusable_receipts(self.output, manifest)
        tasks = []
        rows_to_load: dict[int, None] = {}
        for shard in shards:
            samples = self.part.rows_of(shard)
            own_rows = rows.take(samples)
            keys = own_rows.columns["key"]
            finished = self.output.finished.get(shard)
            failed = {each["key"] for each in finished.failures} if finished else set(keys)
            earlier = None if shard in self.changes.whole_shards else reusable.get(shard)
            to_load = frozenset(keys)
            if earlier:
                to_load = frozenset(failed.union(self.changes.samples.get(shard, ())))
            manifest_rows = own_rows
            if self.part.chunks:
                manifest_rows = manifest.take([row_numbers[sample] for sample in samples])
            for key, sample in zip(keys, samples, strict=True):
                if key in to_load:
                    rows_to_load[row_numbers[sample]] = None
            has_file = self.output.has_file_of(shard)
            with_samples = frozenset(keys).difference(failed)
            details = ShardDetails(manifest_rows, has_file, with_samples, earlier, to_load)
            tasks.append(Task.of(shard, own_rows, details, clips=len(to_load)))
        return tasks, list(rows_to_load)

    def _collect_receipts(
        self, pool: Pool, assignment: Assignment[Receipt], tasks: list[Task]
    ) -> None:
        """Run the tasks until they are all done, or until the failures are past their budget."""
        job = self.inputs.job
        clips_by_shard = {task.number: task.clips for task in tasks}
        clips = sum(clips_by_shard.values())
        # Their earlier failures still count, so the budget cannot be judged until these are done.
        retrying = clips_by_shard.keys() & self.output.finished
        fallbacks = FallbackWatch(clips, pool.warn_once)
        has_told_size = self._sample_bytes() is not None
        has_long_shards = self.part.settings["shard_size"] > _SHORT_SHARD_ROWS
        listed_at = time.monotonic()

        with ExitStack() as stack:
            progress = stack.enter_context(Progress(clips, job.progress, pool))
            receipts = pool.map(assignment, tasks, reports_progress=has_long_shards)
            for receipt in stack.enter_context(closing(receipts)):
                self.check_lock()
                shard = receipt.shard
                self.output.finished[shard] = receipt
                self.output.clear_marks([shard])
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

    def _rows_with_other_chunks(self, numbers: list[int]) -> dict[str, DecodeError]:
        """Measure these rows again, as the layout has room only for the chunks that they had.

        Returns:
            By key, a failure for each row that was left whole, and now needs splitting.

        Raises:
            ConfigError: A video that was split, or stored whole, has another number of chunks.
        """
        if self.is_new or self.inputs.chunking is None:
            return {}
        rows = self.inputs.manifest.take(numbers)
        counts_then = {each[0]: each[1] for each in self.part.chunks}
        counts_now = {each[0]: each[1] for each in self.inputs.with_rows(rows).survey().chunks}
        changed_keys = set().union(*self.changes.samples.values())
        refused = {}
        for at, number in enumerate(numbers):
            then, now = counts_then.get(number, 1), counts_now.get(at, 1)
            if then == now:
                continue
            row = rows.row(at)
            if then == 1 and row["key"] not in changed_keys:
                cause = "it needs splitting, and did not when this job began; give it its own job"
                refused[row["key"]] = DecodeError("too-large", row["path"], cause)
            elif stamp_of(row["path"], self.inputs.store_health) is not None:
                raise ConfigError(
                    f"{self.output.folder} has room for {then} chunks of the row {row['key']}, "
                    f"which now has {now}; use another folder, or --overwrite"
                )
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
