"""The threads that feed a GPU's NVDEC engines, in the one process that holds its decoders."""

import atexit
import functools
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable, Collection
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

from raypipe import heartbeat
from raypipe.decode.nvdec import driver
from raypipe.errors import GpuError

_Result = TypeVar("_Result")
DECODERS_PER_ENGINE = 2
"""One decoder has work for the engine while the other's frames are being taken."""
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5


class _Task(NamedTuple):
    name: str
    work: Callable[[], Any]
    future: futures.Future[Any]


class Progress(NamedTuple):
    """How far a running task has come. It stays equal for as long as that task hangs."""

    thread_number: int
    task_name: str
    beats: int


class EngineThreads:
    """Runs tasks in the order in which they come, and tells which of them hangs.

    A `ThreadPoolExecutor` would not do, as Python waits for its threads at exit, and nothing can
    end a thread that hangs in the driver.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(count)
        self._running: dict[int, tuple[str, heartbeat.Heartbeat]] = {}
        self._is_exiting = False
        for number in range(count):
            name = f"raypipe-nvdec-{number}"
            threading.Thread(target=self._serve, args=(number,), name=name, daemon=True).start()
        atexit.register(self._let_running_tasks_end)

    def submit(self, name: str, work: Callable[[], _Result]) -> futures.Future[_Result]:
        task = _Task(name, work, futures.Future())
        self._tasks.put(task)
        return task.future

    def progress(self) -> set[Progress]:
        running = self._running.copy()
        return {Progress(number, name, own.beats) for number, (name, own) in running.items()}

    def wait(self, tasks: Collection[futures.Future[Any]], timeout_seconds: float) -> None:
        """Wait for tasks, or raise `GpuError` if any thread's heartbeat stops for that long.

        That may be another caller's task, behind which these would wait for ever.
        """
        # Polls are counted, not seconds, so that a suspended machine times no clip out.
        quiet_polls = Counter[Progress]()
        while futures.wait(tasks, _POLL_SECONDS).not_done:
            quiet_polls = Counter({state: quiet_polls[state] + 1 for state in self.progress()})
            for state, polls in quiet_polls.items():
                if (polls - 1) * _POLL_SECONDS > timeout_seconds:
                    raise GpuError(
                        f"NVDEC made no progress for {timeout_seconds:g} s on {state.task_name}; "
                        "restart this process, and if it hangs there again, leave that clip out"
                    )

    def _serve(self, number: int) -> None:
        own = heartbeat.separate_thread()
        while True:
            # This is a call of its own, so that no frames stay referenced while the thread waits.
            self._run(self._tasks.get(), number, own)

    def _run(self, task: _Task, number: int, own: heartbeat.Heartbeat) -> None:
        self._idle_threads.acquire()
        own.beats += 1
        self._running[number] = task.name, own
        try:
            if self._is_exiting:
                task.future.cancel()
            if task.future.set_running_or_notify_cancel():
                task.future.set_result(task.work())
        except Exception as error:  # noqa: BLE001 - the future raises it again
            task.future.set_exception(error)
        finally:
            del self._running[number]
            self._idle_threads.release()

    def _let_running_tasks_end(self) -> None:
        """A thread that came back from the driver while Python shuts down would abort it."""
        self._is_exiting = True
        all(self._idle_threads.acquire(timeout=_EXIT_SECONDS) for _ in range(self.count))


@functools.cache
def _threads(process_id: int, gpu: int, count: int) -> EngineThreads:
    return EngineThreads(count)


def engine_threads(gpu: int, engines_per_gpu: int | None) -> EngineThreads:
    """Return a GPU's threads. Training and evaluation share them, and so their decoders.

    By default there are enough for the engines that the driver reports.
    """
    engines = engines_per_gpu or max(1, driver.capabilities(driver.SurfaceFormat(gpu)).engines)
    return _threads(os.getpid(), gpu, DECODERS_PER_ENGINE * engines)
