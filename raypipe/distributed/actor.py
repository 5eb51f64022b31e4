"""Which decoder an actor takes on its node, and the supervised child that it runs there."""

import fcntl
import itertools
import os
import socket
import tempfile
from typing import IO, Literal, NamedTuple

import ray
import ray.cloudpickle

from raypipe.config import Job
from raypipe.decode.nvdec.driver import describe_machine_from_outside, visible_gpus
from raypipe.distributed.capacity import NVDEC, own_node_id, own_resources
from raypipe.worker.child import Setup
from raypipe.worker.supervisor import Supervisor

Seating = Literal["cpu", "gpu", "engine", "hybrid"]
"""`gpu`: Ray has assigned one. `engine`: Ray has only counted the node's engines. `hybrid`: an
engine if the node has one free, else the CPU."""

_held: list[IO[bytes]] = []


class Briefing(NamedTuple):
    """What each actor of a pool is told. The setups are pickled, so no actor imports their code."""

    seating: Seating
    cpu_setup: bytes
    gpu_setup: bytes
    timeout_seconds: float
    engines_per_gpu: int | None = None


def _claim_number() -> int:
    """The lowest that no other actor on this node holds. The kernel frees it when this one dies."""
    folder = os.path.join(tempfile.gettempdir(), f"raypipe-{os.getuid()}-{own_node_id()[-24:]}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    for number in itertools.count():
        file = open(os.path.join(folder, str(number)), "ab")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
        else:
            _held.append(file)
            break
    return number


def _choose_gpu(briefing: Briefing) -> str | None:
    if briefing.seating in ("cpu", "gpu"):
        return str(ray.get_gpu_ids()[0]) if briefing.seating == "gpu" else None
    resources = own_resources()
    gpus = int(resources.get("GPU", 0)) or int(NVDEC in resources)
    if not gpus:
        return None
    number = _claim_number()
    if briefing.seating == "hybrid":
        engines = gpus * (briefing.engines_per_gpu or 0) or resources.get(NVDEC)
        if number >= (engines or gpus * describe_machine_from_outside().engines):
            return None
    names = visible_gpus(gpus)[:gpus]
    return names[number % len(names)]


def take_seat(briefing: Briefing, gpu: str | None = None) -> tuple[Supervisor, str]:
    """A supervisor whose child is starting, and this actor's name. `gpu` settles the choice."""
    gpu = gpu or _choose_gpu(briefing)
    name = f"{socket.gethostname()} process {os.getpid()}"
    if gpu is None:
        supervisor = Supervisor(briefing.cpu_setup, briefing.timeout_seconds)
    else:
        name += f" gpu {gpu}"
        supervisor = Supervisor(
            briefing.gpu_setup, briefing.timeout_seconds, {"CUDA_VISIBLE_DEVICES": gpu}
        )
    supervisor.start()
    return supervisor, name


def briefing_for(job: Job, seating: Seating) -> Briefing:
    on_cpu, on_gpu = (ray.cloudpickle.dumps(Setup(job, each)) for each in ("cpu", job.decoder))
    return Briefing(seating, on_cpu, on_gpu, job.timeout_seconds, job.engines_per_gpu)
