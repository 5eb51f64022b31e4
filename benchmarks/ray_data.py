"""`read_clips` into `iter_torch_batches`, on all cores. As a module, it runs one contestant."""

import json
import shutil
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import Headline, heading, megabytes, row, timed
from benchmarks.jobs import CLIPS, medians, steady_rate, with_torchcodec
from raypipe import connect, read_clips, read_manifest
from raypipe.synthetic import write_clip

_ROUNDS = 3
_BATCH_CLIPS = 8
_MEMORY_CLIPS = (500, 5000)
_BARE, _PEER = "Bare `ClipLoader` processes", "Ray Data's `map` with torchcodec"


def _print_arrivals(dataset: object) -> None:
    batches = dataset.iter_torch_batches(batch_size=_BATCH_CLIPS)
    print(json.dumps([(time.time(), len(batch["video"])) for batch in batches]))


def ours(manifest: str) -> None:
    _print_arrivals(read_clips(manifest, decoder="cpu").select_columns(["video", "audio"]))


def peer(manifest: str) -> None:
    connect()
    import ray.data

    paths = [each["path"] for each in read_manifest(manifest)]
    items = ray.data.from_items(paths, override_num_blocks=len(paths) // _BATCH_CLIPS)
    _print_arrivals(items.map(lambda item: with_torchcodec(item["item"])))


def memory(manifest: str) -> None:
    """Print the megabytes of all processes and of the object store, near each of the counts."""
    shared_before = shutil.disk_usage("/dev/shm").used
    clips = read_clips(manifest, decoder="cpu").select_columns(["video", "audio"])
    readings: dict[int, list[tuple[float, float]]] = {count: [] for count in _MEMORY_CLIPS}
    for step, _ in enumerate(clips.iter_torch_batches(batch_size=_BATCH_CLIPS), 1):
        for count in _MEMORY_CLIPS:
            if count - 160 < step * _BATCH_CLIPS <= count - 80:
                store = (shutil.disk_usage("/dev/shm").used - shared_before) / 1e6
                readings[count].append((_own_megabytes(), store))
        if step == 10:
            time.sleep(20)  # A consumer that stalls must not make the object store fill up.
    typical = [list(map(statistics.median, zip(*each, strict=True))) for each in readings.values()]
    print(json.dumps([*typical, clips.get_stats_summary().global_bytes_spilled]))


def _own_megabytes() -> float:
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(OSError, IndexError):  # It has just ended.
            total += megabytes(process.pid, "RssAnon", "VmSwap")
    return total


def _result_of(*arguments: object) -> list:
    printed = timed("-m", *arguments)[1]
    return json.loads(next(line for line in printed.splitlines() if line[:2] == "[["))


def report_rates(paths: list[str], scratch: Path) -> Headline:
    manifest = scratch / "m.txt"
    manifest.write_text("".join(f"{paths[at % len(paths)]}\n" for at in range(CLIPS)))
    commands = {
        _BARE: ("benchmarks.jobs", "bare", manifest, scratch),
        "`read_clips`": (__name__, "ours", manifest),
        _PEER: (__name__, "peer", manifest),
    }
    rounds = [
        {name: steady_rate(_result_of(*command)) for name, command in commands.items()}
        for _ in range(_ROUNDS)
    ]
    for base in (_BARE, _PEER):
        heading("Steady", "Clips/s", f"Over {base}", "Range")
        ratios = medians(rounds, base)
    return Headline("read_clips in Ray Data", "Ray's map with torchcodec", ratios["`read_clips`"])


def report_memory(scratch: Path) -> None:
    write_clip(scratch / "short.mp4", seconds=0.7, height=96, width=128)
    (manifest := scratch / "short.txt").write_text("short.mp4\n" * _MEMORY_CLIPS[-1])
    early, late, spilled_bytes = _result_of(__name__, "memory", manifest)
    heading("MB", *(f"At {count:,} clips" for count in _MEMORY_CLIPS), "Ratio")
    for name, first, last in zip(("All processes", "Object store"), early, late, strict=True):
        row(name, f"{first:,.0f}", f"{last:,.0f}", f"{last / first:.2f}")
    print(f"\nSpilled: {spilled_bytes:,} bytes")


def report(paths: list[str], scratch: Path) -> list[Headline]:
    headline = report_rates(paths, scratch)
    report_memory(scratch)
    return [headline]


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
