"""The executor of `run` and `pack`: a Ray Data actor pool, on a cluster or on an embedded Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine
from raypipe.distributed import quiet, ray_private
from raypipe.distributed.cluster import check_address, cluster_address, ray_session
from raypipe.distributed.indexing import index_builder_for
from raypipe.job.preflight import local_machine
from raypipe.job.progress import stage
from raypipe.storage.archives.indexer import BuildElsewhere
from raypipe.worker.executor import Pool


class RayExecutor:
    """An `Executor` that goes by a job's settings for the cluster and the decoders.

    It neither imports nor starts Ray until there is a task to run.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_checked = False
        self._why_cpu = ""
        self._machine: Machine | None = None
        """This machine's GPUs if Ray is to be embedded, and None on a cluster."""

    def index_builder(self) -> BuildElsewhere | None:
        return index_builder_for(self._job)

    def keep_to_cpu(self, reason: str) -> None:
        self._job = self._job.on_cpu()
        self._why_cpu = reason

    def check(self) -> None:
        if self._is_checked:
            return
        address = cluster_address(self._job.address)
        if address is None:
            self._machine = local_machine(self._job)
        check_address(address)
        self._is_checked = True

    @contextmanager
    def start(self, task_count: int, say: Callable[[str], None]) -> Iterator[Pool]:
        self.check()
        with ExitStack() as stack:
            name = "Starting Ray" if self._machine else "Joining the Ray cluster"
            is_connected = cluster_address(self._job.address) == ""
            is_shown = self._job.progress and not is_connected
            with quiet.spare_stderr() as stream, stage(name, is_shown, at_once=True, stream=stream):
                stack.enter_context(ray_session(self._job, self._machine))
            # These import Ray, which reads its settings then, so they come after `ray_session`.
            from raypipe.distributed.batch.pool import RayPool
            from raypipe.distributed.batch.sizing import size_pool

            size = size_pool(self._job, self._machine, task_count, say)
            size = size._replace(reason=self._why_cpu or size.reason)
            if self._machine:
                ray_private.skip_helper_actors(stack)
            yield RayPool(self._job, size)
