"""What it costs to check a pack's clips, and to see that a finished job's rows are unchanged."""

import os
import sys
import time
from pathlib import Path

from benchmarks.common import heading, paired_milliseconds, row
from benchmarks.packs import make_pack
from raypipe import ClipLoader, ClipSpec, Job, read_manifest
from raypipe.job.run import run_job
from raypipe.storage import checksums
from raypipe.synthetic import write_clip
from raypipe.worker.executor import LocalExecutor

_RESUMED_ROWS = 200_000
_LINKS_PER_FILE = 30_000
_DRAWS = 8
_SPECS = {
    "The standard clip": ClipSpec(),
    "16 uniform frames": ClipSpec(audio=None),
    "One frame": ClipSpec(frames=1, audio=None),
}


def share_of_checking(spec: ClipSpec, packed: dict) -> float:
    """Return the time that a sample's checksums take, over that of the whole sample."""
    loader = ClipLoader(spec, "cpu")
    blocks_match = checksums.blocks_match
    calls = []

    def noting(*arguments: object) -> bool:
        calls.append(arguments)
        return blocks_match(*arguments)

    def load() -> None:
        for epoch in range(_DRAWS):
            loader(packed, epoch)

    checksums.blocks_match = noting
    load()
    checksums.blocks_match = blocks_match
    assert len(calls) >= _DRAWS
    ways = {"sample": load, "check": lambda: [blocks_match(*each) for each in calls]}
    milliseconds = paired_milliseconds(ways)
    return milliseconds["check"] / milliseconds["sample"]


def time_checking(paths: list[str], scratch: Path) -> None:
    make_pack(paths, scratch / "pack")
    heading("Checking, as a share of a sample from a pack", *_SPECS)
    for path, packed in zip(paths, read_manifest(scratch / "pack"), strict=True):
        shares = (share_of_checking(spec, packed) for spec in _SPECS.values())
        row(f"`{Path(path).stem[:13]}`", *(f"{e:.1%}" for e in shares))


def time_resuming(scratch: Path) -> None:
    (videos := scratch / "videos").mkdir()
    with (manifest := videos / "list.csv").open("w") as file:
        file.write("path,label\n")
        for number in range(_RESUMED_ROWS):
            clip = scratch / f"clip{number // _LINKS_PER_FILE}.mp4"
            if not clip.exists():
                write_clip(clip, seconds=0.04, height=32, width=32)
            os.link(clip, videos / f"{number}.mp4")
            file.write(f"{number}.mp4,{number % 309}\n")
    spec = ClipSpec(frames=1, size=8, audio=None)
    job = Job(manifest=manifest, output=scratch / "out", clip=spec, progress=False)
    opened = []

    def note_videos(event: str, arguments: tuple) -> None:
        if event == "open" and str(arguments[0]).endswith(".mp4"):
            opened.append(arguments[0])

    def rerun(name: str) -> None:
        opened.clear()
        began = time.monotonic()
        assert run_job(job, LocalExecutor()).ok == _RESUMED_ROWS
        row(name, f"{time.monotonic() - began:.1f}", f"{len(opened):,}")

    assert run_job(job, LocalExecutor()).ok == _RESUMED_ROWS
    # A rerun of a finished job starts no worker, so this process would open any video itself.
    sys.addaudithook(note_videos)
    heading(f"Running a finished job of {_RESUMED_ROWS:,} rows again", "Seconds", "Videos opened")
    rerun("Untouched")
    for clip in scratch.glob("clip*.mp4"):
        os.utime(clip)
    rerun("After every video's time has changed")
    rerun("The run after that")


def report(paths: list[str], scratch: Path) -> None:
    time_checking(paths, scratch)
    time_resuming(scratch)
