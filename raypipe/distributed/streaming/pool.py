"""One rank's decoding actors, which last as long as the rank does."""

import queue
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray

from raypipe.config import Job
from raypipe.decode.nvdec.driver import visible_gpus
from raypipe.distributed.actor import Briefing, Seating, briefing_for, take_seat
from raypipe.distributed.capacity import (
    NVDEC,
    Capacity,
    actor_options,
    on_node,
    own_node_id,
    own_resources,
)
from raypipe.distributed.metrics import Metrics
from raypipe.errors import DecodeError, JobError
from raypipe.worker.child import Request, portable
from raypipe.worker.preflight import local_machine
from raypipe.worker.shared_disk import LocalVideos

_CALLS_PER_ACTOR = 2  # the second hides the way there and back
_MAX_DEATHS_PER_CALL = 8
_NO_ROOM_SECONDS = 45  # an actor that has just taken the last room needs some to start


class ClipActor:
    def __init__(self, briefing: Briefing, gpu: str | None, videos: LocalVideos | None) -> None:
        self._supervisor, _ = take_seat(briefing, gpu)
        self._videos, self._sees_videos = videos, False
        self._metrics = Metrics()

    def load(self, request: Request) -> list[Any] | Exception:
        """One outcome for each row, or the error of a bad machine."""
        try:
            outcomes = self._load(request)
        except Exception as error:  # noqa: BLE001 - the rank raises it, without Ray's wrapping
            self._supervisor.drop_child()
            return portable(error)
        for outcome in outcomes if request.wants == "sample" else ():
            self._metrics.count(outcome)
        self._metrics.add_seconds(self._supervisor.seconds)
        self._supervisor.seconds.clear()
        return outcomes

    def _load(self, request: Request) -> list[Any]:
        if self._videos and not self._sees_videos:
            self._videos.check_node()
            self._sees_videos = True
        outcomes = list(self._supervisor.load(request))
        for outcome in outcomes:
            if self._videos and isinstance(outcome, DecodeError):
                self._videos.check_failure(outcome)
        return outcomes


class Staffing(NamedTuple):
    """How many actors a rank gets, and what each asks Ray for. See `stream`."""

    actors_per_rank: int | None
    resources: dict[str, float] | None


def _beside_rank(job: Job, local_rank: int, local_ranks: int) -> list[str | None]:
    """The GPU, or None, for each actor that a rank's share of its node has room for."""
    cores = max(1, int(own_resources().get("CPU", 1)) // local_ranks)
    machine = local_machine(job)
    if machine.problem or not machine.gpus:
        return [None] * cores
    # Ray Train shows each worker all of its node's GPUs, but `get_gpu_ids` is its own.
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    engines = job.engines_per_gpu or machine.engines
    if not gpus:
        names = visible_gpus(machine.gpus)
        gpus = names[local_rank % len(names) :: local_ranks]
        engines = max(1, engines // -(-local_ranks // len(names)))
    seats: list[str | None] = [*gpus] * -(-engines // job.decoders_per_actor)
    return seats + [None] * (cores - len(seats)) * job.hybrid


class RankCrew:
    """Hands each call to the actor that is free first."""

    def __init__(
        self,
        job: Job,
        staffing: Staffing,
        videos: LocalVideos | None,
        local_rank: int,
        local_ranks: int,
    ) -> None:
        request = staffing.resources
        seating: Seating = "cpu"
        options: dict[str, Any]
        if request is None:
            # They ask Ray for nothing, so trainers that hold the whole node cannot starve them.
            seats = _beside_rank(job, local_rank, local_ranks)
            options = actor_options({}) | {"scheduling_strategy": on_node(own_node_id())}
        else:
            seats, options = [None], actor_options(request) | {"scheduling_strategy": "DEFAULT"}
            if job.decoder != "cpu":
                seating = "gpu" if request.get("GPU") else "engine" if request.get(NVDEC) else "cpu"
        count = staffing.actors_per_rank or min(len(seats), job.max_actors or len(seats))
        kind: Any = ray.remote(max_restarts=-1, max_task_retries=_MAX_DEATHS_PER_CALL, **options)(
            ClipActor
        )
        briefing = briefing_for(job, seating)
        self._actors = [
            kind.remote(briefing, seats[at % len(seats)], videos) for at in range(count)
        ]
        self.calls_at_once = _CALLS_PER_ACTOR * count
        self._calls: queue.SimpleQueue[tuple[Request, Future[list[Any]]] | None] = (
            queue.SimpleQueue()
        )
        started = [actor.__ray_ready__.remote() for actor in self._actors]
        self._lock, self._is_closed = threading.Lock(), False
        self._in_flight: set[Any] = set(started)
        for _ in range(_CALLS_PER_ACTOR):
            for pair in zip(self._actors, started, strict=True):
                threading.Thread(target=self._serve, args=pair, daemon=True).start()
        if request is not None:
            self._wait_for_room(request, started)

    def _wait_for_room(self, request: Mapping[str, float], placed: list[Any]) -> None:
        """One actor is enough to go on with. The others join in as they find room."""
        full_since = time.monotonic()
        while not ray.wait(placed, timeout=1)[0]:
            free, may_grow = ray.available_resources(), Capacity.read().autoscales
            if may_grow or all(free.get(name, 0) >= request[name] for name in request):
                full_since = time.monotonic()
            elif time.monotonic() - full_since > _NO_ROOM_SECONDS:
                self.close()
                cause = f"no decoding actor gets {dict(request)}: the cluster's are all taken"
                raise JobError(f"{cause}; leave `resources` out, to decode beside the trainers")

    def _serve(self, actor: Any, started: Any) -> None:
        ray.wait([started])
        with self._lock:
            self._in_flight.discard(started)
        while call := self._calls.get():
            request, future = call
            if future.set_running_or_notify_cancel():
                result = self._load(actor, request)
                (future.set_exception if isinstance(result, Exception) else future.set_result)(
                    result
                )
                del result  # which pins its arrays in the object store
            del call, future

    def _load(self, actor: Any, request: Request) -> Any:
        """What `ClipActor.load` returns, or why it could not."""
        with self._lock:
            if self._is_closed:
                return JobError("the stream was closed")
            self._in_flight.add(answer := actor.load.remote(request))
        try:
            return ray.get(answer)
        except ray.exceptions.RayError as error:
            return JobError(f"a decoding actor was lost for good: {error}")
        finally:
            with self._lock:
                self._in_flight.discard(answer)

    def submit(self, request: Request) -> Future[list[Any]]:
        future: Future[list[Any]] = Future()
        self._calls.put((request, future))
        return future

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            # Ray would tell the user of each that it has failed and will be retried.
            for answer in self._in_flight:
                ray.cancel(answer)
        for _ in range(self.calls_at_once):
            self._calls.put(None)
        for actor in self._actors:
            ray.kill(actor)
