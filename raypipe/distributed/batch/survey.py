"""Surveys every file of a manifest on the actor pool."""

from contextlib import ExitStack, closing

from raypipe.clips.survey import Facts
from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine
from raypipe.distributed import ray_private
from raypipe.distributed.cluster import check_address, cluster_address, ray_session
from raypipe.distributed.indexing import indexer_for
from raypipe.errors import DecodeError
from raypipe.manifest import Manifest
from raypipe.shards.layout import default_shard_size
from raypipe.shards.progress import Progress
from raypipe.worker.inputs import JobInput
from raypipe.worker.shared_disk import find_videos
from raypipe.worker.work import Survey

_MIN_TASK_ROWS = 16


def survey(job: Job) -> tuple[Manifest, dict[str, Facts | DecodeError]]:
    """Return a job's manifest, and by path what each of its files holds or why it is broken."""
    job, manifest, _ = JobInput.load(job.without_classes(), indexer_for(job))
    job = job.model_copy(update={"decoder": "cpu", "hybrid": False, "device": "cpu"})
    first_rows = {path: at for at, path in reversed(list(enumerate(manifest.columns["path"])))}
    named = Manifest({name: manifest.columns[name] for name in ("key", "path")})
    files = named.take(sorted(first_rows.values()))
    paths = files.columns["path"]
    check_address(address := cluster_address(job.address))
    videos = find_videos(paths, job.max_failed)
    machine = Machine(0, 0, "") if address is None else None
    task_rows = max(_MIN_TASK_ROWS, default_shard_size(len(files)))
    groups = [range(len(files))[at : at + task_rows] for at in range(0, len(files), task_rows)]

    outcomes: dict[str, Facts | DecodeError] = {}
    with ray_session(job, machine), ExitStack() as stack:
        # These import Ray, which reads its settings then, so they come after `ray_session`.
        from raypipe.distributed.actor import WorkerConfig
        from raypipe.distributed.batch import pool, sizing
        from raypipe.distributed.batch.actor import SurveyActor, Task

        tasks = [Task.of(number, files.take(rows), None) for number, rows in enumerate(groups)]
        size = sizing.size_pool(job, machine, len(tasks), lambda message: None)
        config = WorkerConfig.of(job, Survey(job.clip.without_user_code()), size.placement, videos)
        if machine:
            ray_private.skip_helper_actors(stack)
        progress = stack.enter_context(Progress(len(files), job.progress, dict))
        results = stack.enter_context(closing(pool.run_tasks(tasks, size, SurveyActor, config)))
        for number, found in results:
            outcomes.update(zip((paths[at] for at in groups[number]), found, strict=True))
            failed = sum(isinstance(each, DecodeError) for each in found)
            progress.finish_shard(number, len(found), failed)
    return manifest, {path: outcomes[path] for path in paths}
