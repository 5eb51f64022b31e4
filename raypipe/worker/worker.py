"""`Worker`: a supervised child, with the checks that tell a bad machine from a bad clip."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from raypipe.decode.nvdec.driver import describe_machine_from_outside
from raypipe.sample import ClipRequest
from raypipe.storage.health import StoreHealth
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.messages import Answer
from raypipe.worker.shared_disk import LocalVideos
from raypipe.worker.supervisor import Supervisor

_FAILED_CHECK = "NVDEC failed its check"  # The reason that `quick_check` gives begins so.
_PROGRESS_SECONDS = 0.5

NoteProgress = Callable[[int, int, int, Mapping[str, str]], object]
"""Takes a task's number, its clips that are done and that have failed, and the warnings so far."""


def fallback_topic(reason: str) -> str:
    """Name the warnings about one reason to leave NVDEC, so that only the first is shown."""
    return f"fallback: {reason}"


class WorkerSetup(NamedTuple):
    """What every worker is told about the videos, whatever its work is and wherever it runs."""

    timeout_seconds: float
    store_health: StoreHealth
    videos: LocalVideos | None = None


class Worker:
    """Loads clips for a Ray actor, or for a thread of the local executor.

    Args:
        work: A pickled `Work`.
        setup: What is known of the videos.
        decoder: The decoder that the child uses.

    Attributes:
        name: Where it runs, for receipts.
        warnings: The loader's warnings so far, by topic, for the driver or the rank to show.
        note_progress: Where `report_progress` sends its counts, if anywhere.
    """

    def __init__(self, work: bytes, setup: WorkerSetup, decoder: DecoderSetup) -> None:
        self.name = f"{socket.gethostname()} process {os.getpid()}"
        if decoder.gpu:
            self.name += f" gpu {decoder.gpu}"
        self.warnings: dict[str, str] = {}
        self.note_progress: NoteProgress | None = None
        self._supervisor = Supervisor(work, setup.timeout_seconds, setup.store_health, decoder)
        self._videos = setup.videos
        self._has_seen_videos = False
        self._doubts_driver = decoder.choice == "auto"
        self._reported_at = 0.0

    def answers(self, requests: Sequence[ClipRequest]) -> Iterator[Answer]:
        """Do as `Supervisor.answers` does. Each answer also has all the `warnings` so far."""
        if self._videos and not self._has_seen_videos:
            self._videos.check_node()
            self._has_seen_videos = True
        return map(self._checked, self._supervisor.answers(requests))

    def _checked(self, answer: Answer) -> Answer:
        if self._videos:
            self._videos.check_outcome(answer.outcome)
        if self._doubts_driver and isinstance(answer.outcome, dict):
            self._doubts_driver = False
            self._check_driver(answer.outcome.get("fallback_reason", ""))
        self.warnings.update(answer.warnings)
        self.record(answer)
        return answer._replace(warnings=dict(self.warnings))

    def _check_driver(self, reason: str) -> None:
        """Warn if the first clip fell back to the CPU for a reason that is not its file's."""
        if not reason:
            return
        if reason.startswith(_FAILED_CHECK) or describe_machine_from_outside().problem:
            cause = f"{socket.gethostname()} decodes on the CPU, and not on NVDEC: {reason}"
            self.warnings[fallback_topic(reason)] = f"{cause}; --decoder nvdec makes this an error"

    def record(self, answer: Answer) -> None:
        """Add an answer to the metrics. Only Ray's workers have any."""

    def report_progress(self, task_number: int, done: int, failed: int) -> None:
        """Tell the driver how far a task is. Most calls do nothing, so call it for every clip."""
        if self.note_progress and time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            self.note_progress(task_number, done, failed, dict(self.warnings))

    def close(self) -> None:
        """End the child for good. Another thread may call this to stop a wait."""
        self._supervisor.close()
