"""What all of raypipe's Ray actors share: a `Worker` on a GPU, with Ray's metrics."""

import fcntl
import math
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import ray
import ray.cloudpickle
from ray.util.metrics import Counter

from raypipe.clips.finishing import Clip
from raypipe.config import Job
from raypipe.config.base import DecoderChoice
from raypipe.decode.nvdec.driver import describe_machine_from_outside, visible_gpus
from raypipe.distributed.capacity import NVDEC, own_node_id, own_resources
from raypipe.distributed.placement import Hardware, Placement, place_actors
from raypipe.failures import is_failure
from raypipe.sample import ClipRequest
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.messages import Answer, portable
from raypipe.worker.work import Work
from raypipe.worker.worker import Worker, WorkerSetup


class ActorConfig(NamedTuple):
    """What every actor of a pool is told."""

    work: bytes
    setup: WorkerSetup
    placement: Placement
    decoder: DecoderChoice
    """The decoder of the actors that get a GPU."""
    engines_per_gpu: int | None
    engines_per_actor: int
    is_hybrid: bool

    @classmethod
    def of(cls, job: Job, work: Work, setup: WorkerSetup, placement: Placement) -> Self:
        pickled = ray.cloudpickle.dumps(work)
        engines = (job.engines_per_gpu, job.decoders_per_actor)
        return cls(pickled, setup, placement, job.decoder, *engines, job.hybrid)


class RayWorker(Worker):
    """An actor's worker. `gpu` overrides the config's placement."""

    def __init__(self, config: ActorConfig, gpu: str | None = None) -> None:
        super().__init__(
            config.work, config.setup, _decoder_setup(config, gpu or _find_gpu(config))
        )
        self._clips = Counter("raypipe_clips", "Clips loaded, by decoder.", ("decoder",))
        self._failures = Counter("raypipe_failures", "Clips that failed, by kind.", ("kind",))
        self._seconds = Counter("raypipe_stage_seconds", "Actors' time, by stage.", ("stage",))

    def record(self, answer: Answer) -> None:
        """Add an answer's outcome, if it has one, and its times to Ray's metrics."""
        if is_failure(answer.outcome):
            self._failures.inc(tags={"kind": answer.outcome.kind})
        elif isinstance(answer.outcome, dict):
            self._clips.inc(tags={"decoder": answer.outcome["decoder"]})
        elif isinstance(answer.outcome, Clip):
            self._clips.inc(tags={"decoder": answer.outcome.decoder})
        for stage, seconds in answer.seconds.items():
            if seconds > 0:
                self._seconds.inc(seconds, {"stage": stage})


class ClipActor:
    """Loads clips for `stream` and `read_clips`, which make several calls at once.

    The calls share the worker's queue, so its decoders stay busy between them.
    """

    def __init__(self, config: ActorConfig, gpu: str | None) -> None:
        self._worker = RayWorker(config, gpu)
        self._lock = threading.Lock()
        self._reader = ThreadPoolExecutor(1)

    def ready(self) -> None:
        """Return once the actor has been placed and started."""

    def load(self, requests: list[ClipRequest]) -> list[Answer] | Exception:
        """Return one answer for each request, or the error of a bad machine."""
        try:
            with self._lock:  # The answers have to be read in the order in which they were queued.
                answers = self._worker.answers(requests)
                read = self._reader.submit(lambda: list(answers))
            return read.result()
        except Exception as error:  # noqa: BLE001 - the caller raises it, without Ray's wrapping
            return portable(error)


def _decoder_setup(config: ActorConfig, gpu: str | None) -> DecoderSetup:
    if gpu is None:
        return DecoderSetup()
    resources = own_resources()
    cores_per_gpu = int(resources.get("CPU", 0) / max(1, resources.get("GPU", 1)))
    if config.is_hybrid:  # The spare cores have actors of their own.
        cores_per_gpu = 0
    return DecoderSetup(
        config.decoder,
        gpu,
        own_node_id(),
        config.engines_per_gpu,
        config.engines_per_actor,
        cores_per_gpu,
    )


def _find_gpu(config: ActorConfig) -> str | None:
    if config.placement == "cpu":
        return None
    if config.placement == "gpu":
        return str(ray.get_gpu_ids()[0])
    resources = own_resources()
    count = int(resources.get("GPU", 0))
    if not count and NVDEC in resources:  # A node may declare its engines, and hide its one GPU.
        count = 1
    if not count:
        return None
    if count == 1 and config.placement == "engine":
        return visible_gpus(count)[0]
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
