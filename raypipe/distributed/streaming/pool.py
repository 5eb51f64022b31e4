"""One rank's decoding actors, which last as long as the rank does."""

import functools
import math
import pickle
import queue
import sys
import threading
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from raypipe.config import Job
from raypipe.decode.forwarder import Forwarder
from raypipe.decode.nvdec.driver import visible_gpus
from raypipe.decode.nvdec.engines import DECODERS_PER_ENGINE
from raypipe.distributed import capacity
from raypipe.distributed.actor import ActorConfig, ClipActor
from raypipe.distributed.placement import Hardware, Placement, place_actors, share_of_rank
from raypipe.distributed.waiting import NodeWait
from raypipe.errors import JobError
from raypipe.job.preflight import local_machine
from raypipe.manifest import Manifest
from raypipe.sample import ClipRequest
from raypipe.worker.messages import Answer
from raypipe.worker.work import LoadClips, PlanClips, Work
from raypipe.worker.worker import WorkerSetup

_MAX_DEATHS_PER_CALL = 8
_NO_ROOM_SECONDS = 45  # An actor that has just taken the last room needs some time to start.


class PoolOptions(NamedTuple):
    """What the pools of all ranks share. `stream` explains the last two."""

    job: Job
    packed_manifest: list[Any]
    """A reference into the object store, in a list so that Ray passes it on unopened."""
    setup: WorkerSetup
    actors_per_rank: int | None
    resources: dict[str, float] | None


class DecoderPool:
    """Hands each call to the actor that is free first. It can be pickled until it is started."""

    def __init__(self, options: PoolOptions, local_rank: int, local_ranks: int) -> None:
        self._options = options
        self._local_rank = local_rank
        self._local_ranks = local_ranks
        self._running: _RunningActors | None = None

    @functools.cached_property
    def manifest(self) -> Manifest:
        packed = ray.get(self._options.packed_manifest[0])
        manifest: Manifest = pickle.loads(zlib.decompress(packed))
        return manifest

    def start(self, rows_per_call: int, forwarder: Forwarder | None) -> int:
        """Start the actors if they are not running, and return how many calls they take at once.

        With a `forwarder` they only plan, and are placed as actors that decode on the CPU are.
        """
        if self._running is None:
            self._running = self._start_actors(rows_per_call, forwarder)
        return self._running.calls_at_once

    def _start_actors(self, rows_per_call: int, forwarder: Forwarder | None) -> "_RunningActors":
        job = self._options.job
        work: Work
        if forwarder:
            work = PlanClips(job.clip, forwarder)
            job = job.on_cpu()
        else:
            work = replace(LoadClips.of(job), raw_frames=True)
        gpus, placement, ray_options = self._place(job)
        count = self._options.actors_per_rank or min(len(gpus), job.max_actors or len(gpus))
        # One call is on its way back, while the others hold two clips for every decoder.
        decoders = 1
        if any(gpus) or placement != "cpu":
            decoders = DECODERS_PER_ENGINE * job.decoders_per_actor
        calls_per_actor = 1 + math.ceil((2 * decoders - 1) / rows_per_call)
        ray_options["max_concurrency"] = calls_per_actor
        ray_options["max_task_retries"] = _MAX_DEATHS_PER_CALL
        remote_class: Any = ray.remote(max_restarts=-1, **ray_options)(ClipActor)
        config = ActorConfig.of(job, work, self._options.setup, placement)
        actors = [remote_class.remote(config, gpus[at % len(gpus)]) for at in range(count)]
        running = _RunningActors(actors, calls_per_actor)
        if self._options.resources is not None:
            running.wait_for_room(self._options.resources)
        return running

    def _place(self, job: Job) -> tuple[list[str | None], Placement, dict[str, Any]]:
        """Return the GPUs to give the actors, how the others find theirs, and Ray's options."""
        request = self._options.resources
        if request is not None:
            placement: Placement = "cpu"
            if job.decoder != "cpu" and request.get("GPU"):
                placement = "gpu"
            elif job.decoder != "cpu" and request.get(capacity.NVDEC):
                placement = "engine"
            options = capacity.actor_options(request) | {"scheduling_strategy": "DEFAULT"}
            return [None], placement, options
        machine = local_machine(job)
        names = visible_gpus(machine.gpus) if machine.gpus else []
        cores = int(capacity.own_resources().get("CPU", 1))
        node = Hardware(names, job.engines_per_gpu or machine.engines, cores)
        # Ray Train shows each worker all of its node's GPUs, but `get_gpu_ids` gives its own.
        own_gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        share = share_of_rank(node, own_gpus, self._local_rank, self._local_ranks)
        # These actors ask Ray for nothing, so trainers that hold the whole node cannot starve them.
        here = capacity.on_node(capacity.own_node_id())
        options = capacity.actor_options({}) | {"scheduling_strategy": here}
        return place_actors(share, job.decoders_per_actor, job.hybrid), "cpu", options

    def submit(self, requests: list[ClipRequest]) -> Future[list[Answer]]:
        if self._running is None:
            raise JobError("the stream was closed")
        return self._running.threads.submit(self._running.call, requests)

    def trainer_device(self) -> str:
        """Return the worker's device in Ray Train, and otherwise the CPU."""
        import torch

        if not (torch.cuda.is_available() and ray.get_gpu_ids()):
            return "cpu"
        from ray.train.torch import get_device

        return str(get_device())

    def close(self) -> None:
        running = self._running
        self._running = None
        # Once Ray has been shut down the actors are gone, and a call would start a new Ray.
        if running and ray.is_initialized():
            running.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


class _RunningActors:
    def __init__(self, actors: list[Any], calls_per_actor: int) -> None:
        self._actors = actors
        self.calls_at_once = calls_per_actor * len(actors)
        self.threads = ThreadPoolExecutor(self.calls_at_once, "raypipe-call")
        self._started = [actor.ready.remote() for actor in actors]
        self._lock = threading.RLock()
        self._is_closed = False
        self._in_flight: set[Any] = set(self._started)
        # An actor is in here once for each further call that it can take.
        self._free: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(calls_per_actor):
            for actor, started in zip(actors, self._started, strict=True):
                started.future().add_done_callback(lambda _, actor=actor: self._free.put(actor))

    def wait_for_room(self, request: Mapping[str, float]) -> None:
        """Wait until one actor has started. The others join in as they find room."""
        full_since = time.monotonic()
        wait = NodeWait(dict(request))
        while not ray.wait(self._started, timeout=1)[0]:
            free = ray.available_resources()
            may_grow = capacity.Capacity.read().autoscales
            fits = all(free.get(name, 0) >= request[name] for name in request)
            try:
                wait.check(has_node=fits or not may_grow)
            except JobError:
                self.close()
                raise
            if may_grow or fits:
                full_since = time.monotonic()
            elif time.monotonic() - full_since > _NO_ROOM_SECONDS:
                self.close()
                cause = f"no decoding actor gets {dict(request)}: the cluster's are all taken"
                raise JobError(f"{cause}; leave `resources` out, to decode beside the trainers")

    def call(self, requests: list[ClipRequest]) -> list[Answer]:
        actor = self._free.get()
        answer = None
        try:
            with self._lock:
                if self._is_closed:
                    raise JobError("the stream was closed")
                answer = actor.load.remote(requests)
                self._in_flight.add(answer)
            result: list[Answer] | Exception = ray.get(answer)
        except ray.exceptions.RayError as error:
            raise JobError(f"a decoding actor was lost for good: {error}") from None
        finally:
            self._free.put(actor)
            with self._lock:
                self._in_flight.discard(answer)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            # Ray would otherwise tell the user that each has failed and will be retried.
            for answer in self._in_flight:
                ray.cancel(answer)
        self.threads.shutdown(wait=False)
        for actor in self._actors:
            ray.kill(actor)
