"""What a stream costs the host in each mode. As a module, it runs one measurement.

NVDEC is the stand-in driver, set to do no work. No figure here says anything about a GPU.
"""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import heading, row, timed
from raypipe import ClipSpec, Job, stream
from raypipe.sample import ClipRequest
from raypipe.synthetic import write_clip

_BATCH_SIZE, _WARM_BATCHES, _TIMED_BATCHES = 32, 3, 6
_NORMALIZED = ClipSpec(augment={"normalize": True})


def use_a_gpu_that_does_no_work() -> None:
    """Put frames on torch's meta device, where each operator is dispatched and computes nothing."""
    import torch
    from torch import _meta_registrations

    from raypipe.decode.nvdec import streams

    streams.frames_device = lambda gpu: torch.device("meta")
    # Python's versions of the meta kernels take far longer than a launch. C++ has its own.
    _meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    torch.library.impl("aten::abs", "Meta", lambda tensor: torch.empty_like(tensor))  # but for this


def _endless(
    path: str, spec: ClipSpec, batch_size: int, job: dict[str, Any], **options: Any
) -> Any:
    rows = [{"key": str(at), "path": path} for at in range(100 * _BATCH_SIZE)]
    return stream(Job(manifest=rows, clip=spec, **job), batch_size, **options).iterator()


def _cpu_milliseconds(samples: Iterator[Any], warm: int, count: int) -> float:
    """This process's CPU time for one item, on all its threads."""
    for _ in range(warm):
        next(samples)
    start = time.process_time()
    for _ in range(count):
        next(samples)
    return 1000 * (time.process_time() - start) / count


def rank_only(*paths: str) -> list[float]:
    """The rank of a real stream, with Ray's threads in it."""
    use_a_gpu_that_does_no_work()
    found = []
    for path in paths:
        rank = _endless(path, ClipSpec(), _BATCH_SIZE, {"decoder": "nvdec"}, decode_in="trainer")
        batches = rank.iter_torch_batches(device="meta")
        found.append(_cpu_milliseconds(batches, _WARM_BATCHES, _TIMED_BATCHES) / _BATCH_SIZE)
        assert set(next(batches)["decoder"]) == {"nvdec"}, f"{path} is not for the idle driver"
        rank.close()
    return found


def stored_bytes(*paths: str) -> list[list[int]]:
    """The size of one clip's answer in the object store, from actors and for a trainer."""
    use_a_gpu_that_does_no_work()
    found = []
    for decoder, decode_in in (("cpu", "actors"), ("nvdec", "trainer")):
        options = {"decode_in": decode_in, "actors_per_rank": 1}
        rank = _endless(paths[0], _NORMALIZED, 1, {"decoder": decoder}, **options)
        next(rank.iter_torch_batches(device="meta"))
        import ray.experimental

        calls = [rank._pool.submit([ClipRequest({"key": "", "path": path})]) for path in paths]
        stored = [ray.put(call.result()) for call in calls]
        places = ray.experimental.get_local_object_locations(stored)
        found.append([places[each]["object_size"] for each in stored])
        rank.close()
    return found


def _resident_megabytes(field: str) -> float:
    """Sum a field of smaps_rollup over this process and its descendants."""
    kilobytes = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(OSError):  # It has just ended.
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kilobytes += sum(map(int, re.findall(rf"^{field}: +(\d+)", text, re.M)))
    return kilobytes * 1024 / 1e6


def stalled(path: str) -> tuple[int, list[list[float]]]:
    """The prefetch depth, and the growth of private and of shared memory at each of three stalls.

    Shared memory is Ray's object store, whose pages stay resident after their objects are freed.
    It therefore shows the most that was ever in transit, and not what the stall holds.
    """

    def megabytes_at_rest() -> list[float]:
        futures.wait([each.batch for each in rank._prefetcher.queue])
        time.sleep(3)
        return [_resident_megabytes(field) for field in ("Pss_Anon", "Pss_Shmem")]

    # Batches of one clip start every process, and hold next to nothing.
    rank = _endless(path, ClipSpec(), 1, {"decoder": "cpu"}, actors_per_rank=2)
    for _ in itertools.islice(rank, 16):
        pass
    at_first, grown = megabytes_at_rest(), []
    batches = rank.iter_torch_batches(batch_size=_BATCH_SIZE, device="cpu")
    for _ in range(3):
        for _ in range(4):
            batch = next(batches)
        batch_megabytes = (batch["video"].nbytes + batch["audio"].nbytes) / 1e6
        pairs = zip(megabytes_at_rest(), at_first, strict=True)
        grown.append([(now - first) / batch_megabytes for now, first in pairs])
    return len(rank._prefetcher.queue) + 1, grown


def _measure(name: str, *paths: object, **environment: str) -> Any:
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        printed = timed("-m", "benchmarks.trainer", name, *paths)[1]
    finally:
        os.environ.clear()
        os.environ.update(before)
    return json.loads(printed.rpartition("=> ")[2].splitlines()[0])


def report(paths: list[str], scratch: Path) -> None:
    from tests.standin import UnavailableError, build, environment_for

    try:
        build(scratch)
    except UnavailableError as error:
        print(f"Left out: {error}.")
        return
    idle = environment_for(scratch, IDLE=1)
    rank = _measure("rank_only", *paths, **idle)
    from_actors, for_trainer = _measure("stored_bytes", *paths, **idle)
    columns = ("CPU ms, the rank", "MB from actors", "MB for a trainer")
    heading("A standard clip, on the host only", *columns)
    for path, *times, loaded, planned in zip(paths, rank, from_actors, for_trainer, strict=True):
        sizes = (f"{size / 1e6:.2f}" for size in (loaded, planned))
        row(f"`{Path(path).stem[:13]}`", *(f"{each:.1f}" for each in times), *sizes)

    write_clip(small := scratch / "small.mp4", seconds=2, height=144, width=256)
    depth, grown = _measure("stalled", small)
    heading("A stalled trainer, in batches", "Prefetch", "First stall", "Second", "Third")
    row("Growth of all processes' own memory", depth, *(f"{own:.1f}" for own, _ in grown))
    row("Object store pages ever used", "", *(f"{shared:.1f}" for _, shared in grown))


if __name__ == "__main__":
    print("=>", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
