"""Loads, checks and splits a job's manifest, for `run`, `stream` and `preview` alike."""

from typing import NamedTuple, Self

from raypipe import limits
from raypipe.clips.chunks import Chunks, chunk_seconds, split_rows
from raypipe.config import Job
from raypipe.errors import ConfigError
from raypipe.manifest import Manifest, ManifestReader
from raypipe.manifest.identity import warn_of_rows_named_by_secrets
from raypipe.storage.archives.index import default_index_dir
from raypipe.storage.archives.indexer import Indexer
from raypipe.worker.preflight import check_settings
from raypipe.worker.shared_disk import witnesses_of
from raypipe.worker.supervisor import children_for, run_in_children
from raypipe.worker.witnessed import with_witnesses
from raypipe.worker.work import CountChunks, Work


class JobInput(NamedTuple):
    """A job's checked manifest, before its long videos are split."""

    job: Job
    manifest: Manifest
    chunk_seconds: float | None
    """The length of a long video's chunks, or None if this job splits nothing."""

    @classmethod
    def load(cls, job: Job, indexer: Indexer | None = None) -> Self:
        """Read the manifest, or raise `ConfigError`. No video is opened."""
        indexer = indexer or Indexer(job.read.index_dir or default_index_dir(), job.progress)
        reader = ManifestReader(job.root, job.read, job.clip.frames == 0, indexer=indexer)
        manifest = reader.read(job.manifest)
        check_settings(job.clip, manifest, job.manifest_name)
        warn_of_rows_named_by_secrets(manifest)
        witnesses_of(manifest.columns["path"])  # An append goes on with only some of these rows.
        # The job travels to other processes, which have no use for a table that is in memory.
        job = job.model_copy(update={"manifest": job.manifest_name})
        return cls(job, manifest, chunk_seconds(job.clip, job.split_seconds, len(manifest)))

    def split(self, chunks: Chunks | None = None) -> Manifest:
        """Return a manifest with one row for each sample. `chunks` spares measuring the videos."""
        chunks = self.find_chunks() if chunks is None else chunks
        if chunks and self.chunk_seconds:
            return split_rows(self.manifest, chunks, self.chunk_seconds)
        return self.manifest

    def witnessed(self, work: Work) -> Work:
        """Return work for `run_in_children` that can tell a bad remote file from an outage."""
        return with_witnesses(work, witnesses_of(self.manifest.columns["path"]))

    def find_chunks(self) -> Chunks:
        """Measure the videos. One that cannot be read stays whole, and fails when it is loaded."""
        if self.chunk_seconds is None or not self.manifest:
            return []
        job, rows = self.job, self.manifest.rows()
        # The user's callables need not pickle plainly, and play no part in a video's length.
        spec = job.clip.without_user_code()
        work = self.witnessed(CountChunks(spec, self.chunk_seconds, job.split_seconds == "auto"))
        processes = children_for(rows)
        counts = enumerate(run_in_children(work, rows, job.timeout_seconds, count=processes))
        chunks = [(at, count) for at, count in counts if isinstance(count, int) and count > 1]
        if sum(count for _, count in chunks) > limits.MAX_MANIFEST_ROWS:
            limit = f"over the limit of {limits.MAX_MANIFEST_ROWS:,} rows"
            raise ConfigError(f"split_seconds of {self.chunk_seconds:g} gives chunks {limit}")
        for at, _ in chunks:
            if float(rows[at].get("start") or 0) < 0:
                cause = f"row {rows[at]['key']}: a start that counts from the end cannot be split"
                raise ConfigError(f"{job.manifest}: {cause}; set split_seconds to none")
        return chunks
