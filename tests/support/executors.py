"""Runs whole jobs without Ray."""

from raypipe import Job
from raypipe.job.run import pack_job, run_job
from raypipe.worker.executor import LocalExecutor
from tests.support.ranks import InProcessDecoder


class InProcessWorker:
    """Does a `Worker`'s work on the caller's thread, where a test's patches reach it."""

    name = "the test's process"

    def __init__(self, assignment, decoder):
        self.warnings = {}
        self._work = assignment.work
        self._work.prepare(InProcessDecoder(decoder), assignment.setup.store_health)

    def answers(self, requests):
        return self._work.answers(iter(requests))

    def record(self, answer):
        pass

    def report_progress(self, task_number, done, failed):
        pass

    def close(self):
        pass


class InProcessExecutor(LocalExecutor):
    """The local executor without its child, which takes longer to start than a test's clips."""

    def __init__(self, decoder="cpu"):
        super().__init__(max_workers=1, decoder=decoder)

    def start_worker(self, assignment):
        return InProcessWorker(assignment, self._decoder.choice)


def run_locally(manifest, out, *, workers=1, **settings):
    """Do as `raypipe.run` does, with supervised children in place of Ray's actors."""
    job = Job(manifest=manifest, output=out, **{"progress": False} | settings)
    return run_job(job, LocalExecutor(workers))


def make_pack(manifest, out, decoder="cpu", clip=None, **settings):
    """Return the report. `settings` are the `pack` settings."""
    options = {"shard_size": 4, "max_failed": 1, "progress": False}
    job = Job(manifest=manifest, output=out, clip=clip, pack=settings, **options)
    return pack_job(job, InProcessExecutor(decoder))
