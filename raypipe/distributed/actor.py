"""What the actors of `run` and of `stream` share: a GPU, a supervised child, checks and metrics."""

import fcntl
import math
import os
import socket
import tempfile
from collections.abc import Sequence
from typing import NamedTuple, Self

import ray
import ray.cloudpickle
from ray.util.metrics import Counter

from raypipe.config import Job
from raypipe.config.base import DecoderChoice
from raypipe.decode.nvdec.driver import describe_machine_from_outside, visible_gpus
from raypipe.distributed.capacity import NVDEC, own_node_id, own_resources
from raypipe.distributed.placement import Hardware, Placement, place_actors
from raypipe.errors import DecodeError, DroppedError
from raypipe.sample import ClipRequest
from raypipe.worker.messages import Answer
from raypipe.worker.shared_disk import LocalVideos
from raypipe.worker.supervisor import Supervisor
from raypipe.worker.witnessed import with_witnesses
from raypipe.worker.work import Work

_FAILED_CHECK = "NVDEC failed its check"  # The reason that `quick_check` gives begins so.


def fallback_topic(reason: str) -> str:
    """Name the warnings about one reason to leave NVDEC, so that only the first is shown."""
    return f"fallback: {reason}"


class WorkerConfig(NamedTuple):
    """What every actor of a pool is told."""

    work: bytes
    placement: Placement
    decoder: DecoderChoice
    """The decoder of the actors that get a GPU."""
    engines_per_gpu: int | None
    timeout_seconds: float
    videos: LocalVideos | None

    @classmethod
    def of(cls, job: Job, work: Work, placement: Placement, videos: LocalVideos | None) -> Self:
        pickled = ray.cloudpickle.dumps(with_witnesses(work, videos.witnesses if videos else {}))
        return cls(
            pickled, placement, job.decoder, job.engines_per_gpu, job.timeout_seconds, videos
        )


class Worker:
    """Loads clips for an actor. `gpu` overrides the config's placement."""

    def __init__(self, config: WorkerConfig, gpu: str | None = None) -> None:
        gpu = gpu or _find_gpu(config)
        self.name = f"{socket.gethostname()} process {os.getpid()}" + (f" gpu {gpu}" if gpu else "")
        decoder = config.decoder if gpu else "cpu"
        self._supervisor = Supervisor(config.work, config.timeout_seconds, decoder, gpu)
        self._videos, self._sees_videos = config.videos, False
        self._doubts_driver = decoder == "auto"
        self.warnings: dict[str, str] = {}
        """The loader's warnings so far, by topic, for the driver or the rank to show."""
        self._clips = Counter("raypipe_clips", "Clips loaded, by decoder.", ("decoder",))
        self._failures = Counter("raypipe_failures", "Clips that failed, by kind.", ("kind",))
        self._seconds = Counter("raypipe_stage_seconds", "Actors' time, by stage.", ("stage",))

    def load_first(self, requests: Sequence[ClipRequest]) -> Answer:
        """Load the first clip, and start on the others. A bad machine raises its error."""
        if self._videos and not self._sees_videos:
            self._videos.check_node()
            self._sees_videos = True
        answer = self._supervisor.answer_first(requests)
        if self._videos and isinstance(answer.outcome, DecodeError):
            self._videos.check_failure(answer.outcome)
        if self._doubts_driver and isinstance(answer.outcome, dict):
            self._doubts_driver = False
            self._check_driver(answer.outcome.get("fallback_reason", ""))
        self.warnings.update(answer.warnings)
        self.record(answer)
        return answer._replace(warnings=dict(self.warnings))

    def _check_driver(self, reason: str) -> None:
        """Warn if the first clip fell back to the CPU for a reason that is not its file's."""
        if reason and (reason.startswith(_FAILED_CHECK) or describe_machine_from_outside().problem):
            cause = f"{socket.gethostname()} decodes on the CPU, and not on NVDEC: {reason}"
            self.warnings[fallback_topic(reason)] = f"{cause}; --decoder nvdec makes this an error"

    def record(self, answer: Answer) -> None:
        """Add an answer's outcome, if it has one, and its times to Ray's metrics."""
        if isinstance(answer.outcome, DecodeError):
            if not isinstance(answer.outcome, DroppedError):
                self._failures.inc(tags={"kind": answer.outcome.kind})
        elif answer.outcome and "decoder" in answer.outcome:
            self._clips.inc(tags={"decoder": answer.outcome["decoder"]})
        for stage, seconds in answer.seconds.items():
            if seconds > 0:
                self._seconds.inc(seconds, {"stage": stage})


def _find_gpu(config: WorkerConfig) -> str | None:
    if config.placement == "cpu":
        return None
    if config.placement == "gpu":
        return str(ray.get_gpu_ids()[0])
    resources = own_resources()
    count = int(resources.get("GPU", 0)) or (1 if NVDEC in resources else 0)
    if not count:
        return None
    engines = config.engines_per_gpu or math.ceil(resources.get(NVDEC, 0) / count)
    engines = engines or describe_machine_from_outside().engines
    number = _claim_number()
    node = Hardware(visible_gpus(count)[:count], engines, cores=number + 1)
    places = place_actors(node, hybrid=config.placement == "hybrid")
    return places[number % len(places)]


def _claim_number() -> int:
    """Return the lowest number that no other actor on this node holds.

    It is held by a file lock, which the kernel releases when this process dies.
    """
    folder = os.path.join(tempfile.gettempdir(), f"raypipe-{os.getuid()}-{own_node_id()[-24:]}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    number = 0
    while True:
        descriptor = os.open(os.path.join(folder, str(number)), os.O_WRONLY | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return number
        except BlockingIOError:
            os.close(descriptor)
            number += 1
