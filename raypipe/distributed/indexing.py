"""Indexes a job's archives on its cluster, one archive to a task."""

import functools
from collections.abc import Iterator
from contextlib import suppress

from raypipe.config import Job
from raypipe.distributed.cluster import check_address, cluster_address, ray_session
from raypipe.errors import ConfigError
from raypipe.storage.archives.index import IndexFiles
from raypipe.storage.archives.indexer import BuildElsewhere


def index_builder_for(job: Job) -> BuildElsewhere | None:
    """Return a way to index on the job's cluster, or None if it has none."""
    if cluster_address(job.address) is None:
        return None
    return functools.partial(_build_on_cluster, job)


def _build(files: IndexFiles) -> IndexFiles | None:
    # After any error the driver builds this index itself, and reports what it meets.
    with suppress(OSError, ConfigError):
        files.build()
        return files
    return None


def _build_on_cluster(job: Job, archives: list[IndexFiles]) -> Iterator[IndexFiles]:
    check_address(cluster_address(job.address))
    with ray_session(job, None):
        import ray

        from raypipe.distributed.capacity import Capacity, cancel_unfinished, wait_for_any

        capacity = Capacity.read()
        if not (capacity.total("CPU") or capacity.autoscales):
            return
        task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_build)
        running = [task.remote(files) for files in archives]
        try:
            while running:
                done, running = wait_for_any(running, {"CPU": 1})
                yield from filter(None, ray.get(done))
        finally:
            cancel_unfinished(running)
