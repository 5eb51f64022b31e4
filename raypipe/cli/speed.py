"""`raypipe doctor --speed`: times a job's own clips on the CPU, on NVDEC and on both.

It uses the workers that a job's actors have, without Ray, and writes nothing.
"""

import json
import os
import pickle
import sys
import threading
import time
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple
from uuid import uuid4

import psutil

from raypipe.cli.commands import job_from
from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine, describe_machine_from_outside, visible_gpus
from raypipe.decode.nvdec.usage import read_usage, typical_usage, watching_usage
from raypipe.distributed.placement import Hardware, place_actors
from raypipe.errors import ConfigError, JobError, printable
from raypipe.failures import error_flag, is_failure, spread_rows
from raypipe.job.inputs import JobInput
from raypipe.manifest import Manifest
from raypipe.sample import ClipRequest
from raypipe.shards.records import RecordFormat
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.work import LoadClips
from raypipe.worker.worker import Worker, WorkerSetup

_MAX_ROWS = 2000
_ROWS_PER_CALL = 32
_WARM_UP_CLIPS = 3
_MAX_WARM_UP_SECONDS = 10  # This counts from the first clip, as starting can take far longer.
_NOISE = 0.1  # A setting has to gain more than this share to be worth leaving the default.


class Layout(NamedTuple):
    name: str
    flags: str
    """What a user adds to a command to get it."""
    workers: Sequence[DecoderSetup]


class Timing(NamedTuple):
    layout: str
    flags: str
    workers: int
    clips_per_second: float
    nvdec_share: float
    """The share of the clips that NVDEC has decoded."""
    failed_share: float
    engine_percent: float | None
    gpu_megabytes: float | None
    """What the GPU has in use, over what it had before."""


def doctor_speed(options: Namespace) -> int:
    inputs = JobInput.load(job_from(options))
    job = inputs.job
    setup = inputs.worker_setup(inputs.find_videos())
    rows = inputs.with_rows(inputs.manifest.take(spread_rows(len(inputs.manifest), _MAX_ROWS)))
    clips = rows.split()
    machine = Machine(0, 0, "the job reads no video")
    if job.clip.frames != 0:
        machine = describe_machine_from_outside()
    # On a node with several GPUs, each can count on only its share of the cores.
    cores = max(1, usable_cores() // max(1, machine.gpus))
    layouts = layouts_for(job, machine, cores)
    hardware = f"cores: {cores}; no NVDEC, as {machine.problem}"
    if not machine.problem:
        engines = job.engines_per_gpu or machine.engines
        hardware = f"one GPU of {machine.gpus}; engines in use: {engines}; its cores: {cores}"
    print(
        printable(f"Timing {len(clips):,} clips of {job.manifest_name} ({hardware})"),
        file=sys.stderr,
    )

    timings = []
    for layout in layouts:
        print(f"{layout.name}, for {options.seconds} s after starting ...", file=sys.stderr)
        timings.append(time_layout(layout, job, clips, setup, options.seconds))
    with_auto = inputs._replace(job=job.model_copy(update={"decoder": "auto"}))
    is_cpu_by_default = bool(machine.problem) or with_auto.is_faster_on_cpu
    default = next(each for each in timings if is_cpu_by_default or each.layout == "NVDEC")
    best = choose_timing(timings, default)
    if options.json:
        flags = "" if best is default else best.flags
        print(json.dumps({"timings": [e._asdict() for e in timings], "flags": flags}, indent=1))
    else:
        print(describe(timings, default, best))
    return 0


def usable_cores() -> int:
    """Return the cores that this process may run on, within a container's quota."""
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(psutil.Process().cpu_affinity())
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())  # The quota is "max" if there is none.
        cores = min(cores, max(1, quota // period))
    return cores


def layouts_for(job: Job, machine: Machine, cores: int) -> list[Layout]:
    """Return the ways in which a job could use one GPU and so many cores."""
    on_cpu = Layout("CPU", "--decoder cpu", [DecoderSetup()] * cores)
    if machine.problem:
        if job.device == "cuda":
            raise ConfigError(f"device: cuda needs NVDEC, but {machine.problem}")
        return [on_cpu]
    gpu = visible_gpus(machine.gpus)[0]
    hardware = Hardware([gpu], job.engines_per_gpu or machine.engines, cores)
    shared = DecoderSetup("auto", gpu, uuid4().hex, job.engines_per_gpu)
    with_spare_cores = shared._replace(
        engines_per_worker=job.decoders_per_actor, cores_per_gpu=cores
    )
    actors = place_actors(hardware, job.decoders_per_actor)
    on_nvdec = Layout("NVDEC", "--decoder nvdec", [with_spare_cores] * len(actors))
    if job.device == "cuda":  # The job's transforms need the GPU in every actor.
        return [on_nvdec]
    layouts = [on_cpu, on_nvdec]
    actors = place_actors(hardware, hybrid=True)
    if None in actors:
        shared = shared._replace(group=uuid4().hex)
        workers = [shared if each else DecoderSetup() for each in actors]
        layouts.append(Layout("Both", "--decoder nvdec --hybrid", workers))
    return layouts


class _Feeder:
    """Keeps workers busy with the same clips, over and over, and counts what they answer."""

    def __init__(self, clips: Manifest, worker_count: int) -> None:
        self._clips = clips
        self._lock = threading.Lock()
        self._counts = Counter[str]()
        self.answers_by_worker = [0] * worker_count
        self.example_failure = ""

    def feed(self, worker: Worker, number: int) -> None:
        """Return only by raising, which closing the worker brings about."""
        requests = self._requests(
            first_row=number * len(self._clips) // len(self.answers_by_worker)
        )
        calls = deque([worker.answers(list(islice(requests, _ROWS_PER_CALL)))])
        while True:
            calls.append(worker.answers(list(islice(requests, _ROWS_PER_CALL))))
            for answer in calls.popleft():
                self._count(answer.outcome)
                self.answers_by_worker[number] += 1

    def _requests(self, first_row: int) -> Iterator[ClipRequest]:
        for turn in count(first_row):
            epoch, row = divmod(turn, len(self._clips))
            yield self._clips.request(row, epoch)

    def _count(self, outcome: object) -> None:
        with self._lock:
            if is_failure(outcome):
                self._counts["failed"] += 1
                self.example_failure = error_flag(outcome)
            elif isinstance(outcome, dict):
                self._counts[outcome["decoder"]] += 1
            else:
                self._counts["dropped"] += 1

    def counts(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()


def time_layout(
    layout: Layout, job: Job, clips: Manifest, setup: WorkerSetup, seconds: float
) -> Timing:
    """Start a layout's workers, and count the clips of so many seconds once all are at work."""
    # Here `auto` has to give NVDEC even a pack's clips, so that they can be compared.
    work = replace(LoadClips.of(job, RecordFormat.of(job)), keeps_packs_on_nvdec=True)
    gpu = layout.workers[0].gpu
    idle = read_usage(gpu) if gpu else None
    feeder = _Feeder(clips, len(layout.workers))
    # On the way out the workers are closed, and only then are their threads joined.
    with ThreadPoolExecutor(len(layout.workers)) as threads, ExitStack() as stack:
        feeding = []
        for number, decoder in enumerate(layout.workers):
            worker = Worker(pickle.dumps(work), setup, decoder)
            stack.callback(worker.close)
            feeding.append(threads.submit(feeder.feed, worker, number))
        _warm_up(feeder, feeding)
        readings = stack.enter_context(watching_usage(gpu)) if gpu else []
        before = feeder.counts()
        began = time.perf_counter()
        _sleep(seconds, feeding)
        while feeder.counts() == before:  # One clip can take longer than that.
            _sleep(0.1, feeding)
        counts = feeder.counts() - before
        elapsed_seconds = time.perf_counter() - began
    loaded = counts.total() - counts["failed"]
    if not loaded:
        raise JobError(
            f"no clip loads, so there is nothing to time; one was {feeder.example_failure}"
        )
    usage = typical_usage(readings)
    return Timing(
        layout=layout.name,
        flags=layout.flags,
        workers=len(layout.workers),
        clips_per_second=loaded / elapsed_seconds,
        nvdec_share=counts["nvdec"] / loaded,
        failed_share=counts["failed"] / counts.total(),
        engine_percent=usage.engine_percent if usage else None,
        gpu_megabytes=usage.memory_megabytes - idle.memory_megabytes if usage and idle else None,
    )


def _warm_up(feeder: _Feeder, feeding: list[Future[None]]) -> None:
    while not all(feeder.answers_by_worker):
        _sleep(0.1, feeding)
    deadline = time.monotonic() + _MAX_WARM_UP_SECONDS
    while min(feeder.answers_by_worker) < _WARM_UP_CLIPS and time.monotonic() < deadline:
        _sleep(0.1, feeding)


def _sleep(seconds: float, feeding: list[Future[None]]) -> None:
    """Wait so long, or raise a worker's error as soon as it has one."""
    for failed in wait(feeding, seconds, FIRST_EXCEPTION).done:
        failed.result()


def choose_timing(timings: Sequence[Timing], default: Timing) -> Timing:
    fastest = max(timings, key=lambda each: each.clips_per_second)
    if fastest.clips_per_second > (1 + _NOISE) * default.clips_per_second:
        return fastest
    return default


def describe(timings: Sequence[Timing], default: Timing, best: Timing) -> str:
    lines = ["Decoder  Workers   Clips/s  On NVDEC  Failed  Engine use  GPU memory"]
    for each in timings:
        engines = "-" if each.engine_percent is None else f"{each.engine_percent:.0f}%"
        memory = "-" if each.gpu_megabytes is None else f"{each.gpu_megabytes:,.0f} MB"
        lines.append(
            f"{each.layout:7} {each.workers:8} {each.clips_per_second:9.1f} {each.nvdec_share:9.0%}"
            f" {each.failed_share:7.0%} {engines:>11} {memory:>11}"
        )
    if best is default:
        lines.append(
            f"\nUse the default, `--decoder auto`, which takes this row: {default.layout}."
        )
    else:
        gain = best.clips_per_second / default.clips_per_second
        lines.append(f"\nUse `{best.flags}`. It is {gain:.1f} times as fast as the default.")
    return "\n".join(lines)
