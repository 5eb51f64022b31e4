"""The `raypipe` command, with the local executor in place of Ray's."""

import sys

from raypipe.cli import main
from raypipe.distributed.batch import run
from raypipe.worker.executor import LocalExecutor

run.RayExecutor = lambda job: LocalExecutor(job.max_actors, job.decoder)
sys.exit(main(sys.argv[1:]))
