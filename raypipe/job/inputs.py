"""Loads, checks and splits a job's manifest, for every entry point that takes a `Job`."""

from collections.abc import Container, Iterator
from typing import NamedTuple, Self

from raypipe.clips.chunks import Chunking, Chunks, split_rows
from raypipe.clips.columns import check_has_columns, reader_for
from raypipe.clips.opening import is_in_pack
from raypipe.clips.row_files import file_columns
from raypipe.config import Job
from raypipe.job.preflight import check_settings
from raypipe.job.survey import Survey, survey_files
from raypipe.manifest import Manifest
from raypipe.storage.archives.index import default_index_dir
from raypipe.storage.archives.indexer import BuildElsewhere, Indexer
from raypipe.storage.health import StoreHealth
from raypipe.storage.lookup import file_of
from raypipe.worker.shared_disk import LocalVideos, find_videos
from raypipe.worker.worker import WorkerSetup


class JobInput(NamedTuple):
    """A job's checked manifest, before its long videos are split."""

    job: Job
    manifest: Manifest
    chunking: Chunking | None
    """It is None if this job splits nothing."""
    store_health: StoreHealth
    """It is made from all the rows, and stays the same when an append goes on with only some."""
    lists_read: frozenset[str] = frozenset()
    """The files that the rows have come from: manifests, archives and the list of classes."""

    @classmethod
    def load(
        cls,
        job: Job,
        index_builder: BuildElsewhere | None = None,
        index_dir: str | None = None,
        *,
        separate_audio: bool = True,
    ) -> Self:
        """Read the manifest, or raise `ConfigError`. No video is opened.

        Args:
            job: The job.
            index_builder: Indexes archives on a cluster.
            index_dir: Where the indexes go, unless `read.index_dir` says.
            separate_audio: As for `ManifestReader`.
        """
        shared_dir = job.read.index_dir or index_dir
        if shared_dir:
            indexer = Indexer(shared_dir, job.progress, index_builder)
        else:  # Other machines cannot write to this one's cache.
            indexer = Indexer(default_index_dir(), job.progress)
        reader = reader_for(
            job.clip, job.root, job.read, indexer=indexer, separate_audio=separate_audio
        )
        manifest = reader.read(job.manifest)
        check_has_columns(job.clip, manifest, job.manifest_name)
        check_settings(job.clip, manifest, job.manifest_name)
        # The job travels to other processes, which have no use for a table that is in memory.
        job = job.model_copy(update={"manifest": job.manifest_name})
        chunking = Chunking.of(job.clip, job.split_seconds, len(manifest))
        lists_read = frozenset(reader.files_read | indexer.archives_read)
        return cls(job, manifest, chunking, StoreHealth.of(manifest.columns["path"]), lists_read)

    def files_read(self) -> Iterator[str]:
        """Yield every file that the job takes its rows or its videos from."""
        yield from self.lists_read
        for column in ["path", *file_columns(self.job.clip)]:
            paths = filter(None, self.manifest.columns.get(column, ()))
            yield from filter(None, dict.fromkeys(map(file_of, paths)))

    @property
    def is_faster_on_cpu(self) -> bool:
        """Whether `auto` is to take the CPU because all the rows are a pack's.

        A pack's clips are so quick to decode that an actor for each core beats any GPU's process.
        """
        if self.job.decoder != "auto" or self.job.device != "cpu":
            return False
        return all(map(is_in_pack, self.manifest.columns["path"]))

    def with_rows(self, rows: Manifest) -> Self:
        return self._replace(manifest=rows)

    def find_videos(self, root_setting: str = "--root") -> LocalVideos | None:
        """Look for some of the videos, and raise `JobError` if none is where the rows say."""
        return find_videos(self.manifest.columns["path"], self.job.max_failed, root_setting)

    def worker_setup(self, videos: LocalVideos | None = None) -> WorkerSetup:
        """`videos` is what `find_videos` gave. Workers on this machine can do without."""
        return WorkerSetup(self.job.timeout_seconds, self.store_health, videos)

    def survey(self, contents_of: Container[str] = ()) -> Survey:
        """Find the rows to split, and what the files with these paths hold."""
        return survey_files(
            self.manifest,
            self.job.clip,
            self.worker_setup(),
            contents_of=contents_of,
            chunking=self.chunking,
        )

    def split(self, chunks: Chunks | None = None) -> Manifest:
        """Return a manifest with one row for each sample. `chunks` spares the survey."""
        if chunks is None:
            chunks = self.survey().chunks
        if not chunks or self.chunking is None:
            return self.manifest
        return split_rows(self.manifest, chunks, self.chunking.seconds)
