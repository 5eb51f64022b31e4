"""What a job asks of an executor, and the executor that needs no Ray.

A job cuts its rows into tasks, and an executor calls a function on each task, with a `Worker` to
load the rows. `distributed/batch/executor.py` does that on Ray Data's actors. `LocalExecutor` does
it on threads of this process.
"""

import os
import pickle
import queue
import uuid
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from raypipe.config.base import DecoderChoice
from raypipe.errors import WarnOnce
from raypipe.manifest import Manifest
from raypipe.sample import ClipRequest
from raypipe.storage.archives.indexer import BuildElsewhere
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.messages import portable
from raypipe.worker.work import Work
from raypipe.worker.worker import Worker, WorkerSetup

_Result = TypeVar("_Result")
_MAX_LOCAL_WORKERS = 16
_MAX_TASK_ROWS = 256
_MIN_TASKS = 64

FIRST_CLIPS = "Loading the first clips"
"""The last stage of a pool's start."""

Counts = Mapping[int, tuple[int, int]]
"""The clips that are done and that have failed, by their task's number."""


def default_task_rows(rows: int) -> int:
    """Return how many of so many rows make a task. Few rows give small tasks, so all have work.

    This is also the default shard size. A job resumes only if that stays the same, so the number
    of workers plays no part in it.
    """
    return min(_MAX_TASK_ROWS, max(1, rows // _MIN_TASKS))


class Task(NamedTuple):
    """Some rows for one worker: a shard to write, or files to survey."""

    number: int
    compressed_rows: bytes
    """They are compressed, as the driver and Ray's object store each hold every task at once."""
    clips: int
    """How many of the rows are to be loaded."""

    @classmethod
    def of(cls, number: int, rows: Manifest, details: Any = None, clips: int | None = None) -> Self:
        """`details` is whatever else the task's function needs. By default all rows are loaded."""
        compressed = zlib.compress(pickle.dumps((rows, details)), level=1)
        return cls(number, compressed, len(rows) if clips is None else clips)

    def requests(self) -> list[ClipRequest]:
        rows: Manifest = pickle.loads(zlib.decompress(self.compressed_rows))[0]
        return [rows.request(number) for number in range(len(rows))]

    def details(self) -> Any:
        return pickle.loads(zlib.decompress(self.compressed_rows))[1]


class TaskReply(NamedTuple):
    """What comes back for a task."""

    result: Any
    """What the function returned, or else the error that it raised."""
    warnings: Mapping[str, str]

    def unwrap(self, warn_once: WarnOnce) -> Any:
        """Show the warnings, and then return the result or raise the error."""
        warn_once(self.warnings)
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


class Assignment(NamedTuple, Generic[_Result]):
    """What the workers of a pool are to do."""

    function: Callable[[Worker, Task], _Result]
    """It is called for each task, beside the worker. It has to pickle."""
    work: Work
    """What the worker's child does with a row."""
    setup: WorkerSetup


def run_task(function: Callable[[Worker, Task], Any], worker: Worker, task: Task) -> TaskReply:
    try:
        result = function(worker, task)
    except Exception as error:  # noqa: BLE001 - the driver raises it, without Ray's wrapping
        result = portable(error)
    return TaskReply(result, dict(worker.warnings))


def outcomes_of(worker: Worker, task: Task) -> tuple[int, list[Any]]:
    """Return a task's number and each row's outcome. This is the plainest function for a pool."""
    return task.number, [answer.outcome for answer in worker.answers(task.requests())]


class Tally:
    """Holds what workers report of their unfinished tasks. On Ray it is an actor."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[int, int]] = {}
        self._warnings: dict[str, str] = {}

    def note(self, task_number: int, done: int, failed: int, warnings: Mapping[str, str]) -> None:
        self._counts[task_number] = (done, failed)
        self._warnings.update(warnings)

    def warnings(self) -> Mapping[str, str]:
        return dict(self._warnings)

    def counts(self) -> Counts:
        return dict(self._counts)


class Pool(Protocol):
    """An executor's workers, for as long as it is started."""

    description: str
    """Says where the clips are decoded, and by how many workers."""
    warn_once: WarnOnce
    """Shows the workers' warnings."""

    def map(
        self,
        assignment: Assignment[_Result],
        tasks: Sequence[Task],
        *,
        one_worker: bool = False,
        reports_progress: bool = False,
    ) -> Generator[_Result, None, None]:
        """Yield each task's result as it ends, or raise its error. Close the generator to stop.

        Args:
            assignment: What to do with a task.
            tasks: At least one.
            one_worker: Whether to use a single worker, so that the results come in order.
            reports_progress: Whether the function calls `Worker.report_progress`.
        """

    def stage(self) -> str:
        """Say what `map` waits for until its first clip is done. Any thread may call this."""

    def unfinished_counts(self) -> Counts:
        """Return the progress that the workers have reported. Any thread may call this."""


class Executor(Protocol):
    def index_builder(self) -> BuildElsewhere | None:
        """Return a way to index archives on other machines, if there are any."""

    def keep_to_cpu(self, reason: str) -> None:
        """Use no GPU, whatever the job's settings allow. Call this before `check`."""

    def check(self) -> None:
        """Raise what can be known to fail without starting, before an output folder is made."""

    def start(self, task_count: int, say: Callable[[str], None]) -> AbstractContextManager[Pool]:
        """Give a pool for so many tasks within the block. `say` tells the user of any wait."""


class LocalExecutor:
    """Runs tasks on threads of this process, each of which has a supervised child.

    Args:
        max_workers: Lowers their number, which is otherwise one for each core, up to 16.
        decoder: The decoder that the children use.
    """

    def __init__(self, max_workers: int | None = None, decoder: DecoderChoice = "cpu") -> None:
        cores = os.cpu_count() or 1
        self._max_workers = min(cores, _MAX_LOCAL_WORKERS, max_workers or cores)
        self._decoder = DecoderSetup(decoder, group=uuid.uuid4().hex)

    def index_builder(self) -> None:
        return None

    def keep_to_cpu(self, reason: str) -> None:
        self._decoder = DecoderSetup()

    def check(self) -> None:
        pass

    @contextmanager
    def start(self, task_count: int, say: Callable[[str], None]) -> Iterator[Pool]:
        yield _LocalPool(self, min(self._max_workers, task_count))

    def outcomes(self, rows: Manifest, work: Work, setup: WorkerSetup) -> list[Any]:
        """Return the outcomes of a few rows, from a single child."""
        results = _LocalPool(self, 1).map(Assignment(outcomes_of, work, setup), [Task.of(0, rows)])
        ((_, outcomes),) = results
        return outcomes

    def start_worker(self, assignment: Assignment[Any]) -> Worker:
        return Worker(pickle.dumps(assignment.work), assignment.setup, self._decoder)


class _LocalPool:
    def __init__(self, executor: LocalExecutor, worker_count: int) -> None:
        self.description = f"Decoding on this machine, without Ray; workers: {worker_count}"
        self.warn_once = WarnOnce()
        self._executor = executor
        self._worker_count = worker_count
        self._tally = Tally()

    def map(
        self,
        assignment: Assignment[_Result],
        tasks: Sequence[Task],
        *,
        one_worker: bool = False,
        reports_progress: bool = False,
    ) -> Generator[_Result, None, None]:
        worker_count = 1 if one_worker else self._worker_count
        idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        finished: queue.SimpleQueue[Future[TaskReply]] = queue.SimpleQueue()

        def run_on_idle_worker(task: Task) -> TaskReply:
            worker = idle_workers.get()
            try:
                return run_task(assignment.function, worker, task)
            finally:
                idle_workers.put(worker)

        # On the way out, the waiting tasks are cancelled and the children are ended. Only then are
        # the threads joined, so Ctrl-C does not wait for the tasks in hand.
        with ThreadPoolExecutor(worker_count, "raypipe-task") as threads, ExitStack() as stack:
            for _ in range(worker_count):
                worker = self._executor.start_worker(assignment)
                stack.callback(worker.close)
                worker.note_progress = self._tally.note
                idle_workers.put(worker)
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            for task in tasks:
                threads.submit(run_on_idle_worker, task).add_done_callback(finished.put)
            for _ in tasks:
                reply = finished.get().result()
                yield reply.unwrap(self.warn_once)

    def stage(self) -> str:
        return FIRST_CLIPS

    def unfinished_counts(self) -> Counts:
        return self._tally.counts()
